"""Brings the pages of the sequences that are next in the queue from storage into host memory."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice

from kvrelay.kvcache.host import HostCache
from kvrelay.kvcache.pool import PagePool
from kvrelay.protocol.events import NO_PAGES, Copy
from kvrelay.protocol.figures import Counters
from kvrelay.protocol.keys import Keys, digests
from kvrelay.scheduler.copies import Copies
from kvrelay.scheduler.pace import Pace
from kvrelay.scheduler.readings import matchable, wanted_keys
from kvrelay.scheduler.sequence import Sequence

_LOOK_AHEAD = 16  # sequences; and together they may take half of the host's pages
_MIN_FETCH_SECONDS = 1.0  # seconds that a sequence waits for storage, if its prompt takes less


@dataclass(slots=True)
class _Fetch:
    copy: Copy
    deadline: float


class Fetches:
    """Prefetches the pages of the sequences that are next in the queue from storage into host memory."""

    def __init__(self, pool: PagePool, host: HostCache, copies: Copies, pace: Pace, counters: Counters) -> None:
        self._pool, self._host, self._copies, self._pace, self._counters = pool, host, copies, pace, counters
        self._fetches: dict[Sequence, _Fetch] = {}

    def ready(self, waiting: Iterable[Sequence], now: float) -> list[Sequence]:
        """Starts prefetches for the first waiting sequences, and returns those that do not wait for storage."""
        self._fetches = {sequence: fetch for sequence, fetch in self._fetches.items() if fetch.copy in self._copies}
        ready, pages_left = [], self._host.pages // 2
        for position, sequence in enumerate(islice(waiting, _LOOK_AHEAD)):
            pages_left -= self._pool.pages_for(len(sequence.tokens))
            if position and pages_left < 0:
                break
            sequence.is_looked_up = sequence.is_looked_up or self._look_up(sequence, now)
            fetch = self._fetches.get(sequence)
            sequence.is_fetching = not sequence.is_looked_up or bool(fetch and now < fetch.deadline)
            if not sequence.is_fetching:
                ready.append(sequence)
        return ready

    def _look_up(self, sequence: Sequence, now: float) -> bool:
        """Starts a prefetch if one is worthwhile. Returns False while another sequence fetches the same pages.

        Storage is first asked what it has, so that no host page is evicted for nothing.
        """
        if self._copies.of_kind("clear") or any(now > fetch.deadline for fetch in self._fetches.values()):
            return True
        size = self._pool.page_size
        depth = self._pool.cached_tokens(sequence.chain(size), matchable(sequence)) // size
        keys = wanted_keys(sequence, size)[depth : depth + self._host.pages]
        names = digests(keys)
        in_host = len(self._host.match(names))
        if in_host == len(names):
            return True
        if any(fetch.copy.digests[0] == names[in_host] for fetch in self._fetches.values()):
            return False
        if self._pace.beats_prefill(self._pace.storage, self._pace.host):
            self._host.touch(names[:in_host])
            timeout = max(_MIN_FETCH_SECONDS, self._pace.prefill.time_for((len(names) - in_host) * size))
            fetch = self._fetches[sequence] = _Fetch(Copy("count", NO_PAGES, NO_PAGES, names[in_host:]), now + timeout)
            self._copies.start(fetch.copy, partial(self._get, sequence, fetch, keys[in_host:], names))
        return True

    def _get(self, sequence: Sequence, fetch: _Fetch, keys: Keys, names: list[bytes], found: int, began: float) -> None:
        if not len(host := self._host.allocate(found if began < fetch.deadline and not sequence.ended else 0)):
            return

        def on_copied(done: int, now: float) -> None:
            self._host.insert(keys[:done], host[:done])
            self._host.touch(names)
            self._counters.storage_hit_tokens += done * self._pool.page_size
            self._pace.storage.add_load(done * self._pool.page_size, began, now)

        fetch.copy = Copy("get", host, NO_PAGES, fetch.copy.digests[: len(host)])
        self._copies.start(fetch.copy, on_copied)
