"""Prefetching from storage into host memory, for the sequences that are next in the queue."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from kvrelay.kvcache.host_cache import HostCache
from kvrelay.kvcache.pool import PagePool
from kvrelay.protocol.events import TierCopy
from kvrelay.protocol.pages import digests, state_keys
from kvrelay.protocol.stats import Counters, StepTimeModel
from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.tier_copies import HostLookup, LocalMatch, OnCopied, PendingCopies, TierConfig

_LOOK_AHEAD = 16  # sequences; and together they may take half of the host's pages
_MIN_FETCH_SECONDS = 1.0  # seconds that a sequence waits for storage, if its prompt takes less


@dataclass(slots=True)
class _Fetch:
    sequence: Sequence
    local: LocalMatch
    name: bytes  # of the first page that it looks for
    deadline: float
    copy: TierCopy | None = None  # the latest


class StoragePrefetcher:
    """A fetch counts the stored KV pages, finds the last stored checkpoint among them, and then gets what it lacks.

    Storage is first asked what it has, so that no host page is evicted for nothing.
    """

    def __init__(
        self,
        config: TierConfig,
        pool: PagePool,
        host: HostCache,
        copies: PendingCopies,
        step_times: StepTimeModel,
        counters: Counters,
    ) -> None:
        self._config, self._pool, self._host, self._copies = config, pool, host, copies
        self._lookup, self._step_times, self._counters = HostLookup(config, pool, host), step_times, counters
        self._fetches: dict[Sequence, _Fetch] = {}

    def ready(self, waiting: Iterable[Sequence], now: float) -> list[Sequence]:
        """Starts prefetches for the first waiting sequences, and returns those that do not wait for storage."""
        self._fetches = {sequence: fetch for sequence, fetch in self._fetches.items() if fetch.copy in self._copies}
        ready, pages_left = [], self._host.pages // 2
        for position, sequence in enumerate(islice(waiting, _LOOK_AHEAD)):
            pages_left -= self._host_pages_for(len(sequence.tokens))
            if position and pages_left < 0:
                break
            sequence.is_looked_up = sequence.is_looked_up or self._look_up(sequence, now)
            fetch = self._fetches.get(sequence)
            sequence.is_fetching = not sequence.is_looked_up or bool(fetch and now < fetch.deadline)
            if not sequence.is_fetching:
                ready.append(sequence)
        return ready

    def _host_pages_for(self, tokens: int) -> int:
        """The host pages of a prefix and of its checkpoint."""
        pools = zip(self._pool.state_pools, self._config.parts[1:], strict=True)
        return self._pool.pages_for(tokens) + sum(len(pool.retention.needed(tokens)) * parts for pool, parts in pools)

    def _look_up(self, sequence: Sequence, now: float) -> bool:
        """Starts a prefetch if one is worthwhile. Returns False while another sequence fetches the same pages."""
        if self._copies.of_kind("clear") or any(now > fetch.deadline for fetch in self._fetches.values()):
            return True
        local = self._lookup.match(sequence)
        names = digests(local.keys[: local.in_pool + self._host.pages])
        if local.resumable == len(names):
            return True
        first = names[min(local.in_host, len(names) - 1)]
        if any(fetch.name == first for fetch in self._fetches.values()):
            return False
        if self._step_times.beats_prefill(self._step_times.storage, self._step_times.host):
            self._host.touch(names[local.in_pool : local.in_host])
            seconds = self._step_times.prefill.time_for((len(names) - local.resumable) * self._pool.page_size)
            fetch = self._fetches[sequence] = _Fetch(sequence, local, first, now + max(_MIN_FETCH_SECONDS, seconds))
            self._start(fetch, TierCopy("count", digests=names[local.in_host :]), partial(self._find, fetch))
        return True

    def _find(self, fetch: _Fetch, stored: int, now: float) -> None:
        """Looks for the last checkpoint of the last cache group. The others are saved at the same positions."""
        local, size = fetch.local, self._pool.page_size
        end = fetch.sequence.shared_pages = local.in_host + stored
        if not self._pool.state_pools or end == local.resumable:
            self._get(fetch, end, now)
            return
        retention = self._pool.state_pools[-1].retention
        first, run = retention.first(local.resumable * size), len(retention.needed(end * size))
        copy = TierCopy("find", digests=digests(state_keys(local.keys[first:end])), run=run)
        self._start(fetch, copy, lambda found, now: self._get(fetch, first + found, now))

    def _get(self, fetch: _Fetch, end: int, began: float) -> None:
        local = fetch.local
        if end <= local.resumable or began >= fetch.deadline or fetch.sequence.ended:
            return
        wanted = np.concatenate([local.keys[local.in_pool : end], self._lookup.checkpoint_keys(local.keys[:end])])
        self._host.touch(names := digests(wanted))
        keys = wanted[~self._host.contains(names)]
        if not len(host := self._host.allocate(len(keys))):
            return

        def on_copied(done: int, now: float) -> None:
            self._host.insert(keys[:done], host[:done])
            self._host.touch(names)
            gained = (end - local.resumable) * (done == len(keys)) if self._pool.state_pools else done
            self._counters.storage_hit_tokens += gained * self._pool.page_size
            self._step_times.storage.add_load(gained * self._pool.page_size, began, now)

        self._start(fetch, TierCopy("get", host, digests=digests(keys[: len(host)])), on_copied)

    def _start(self, fetch: _Fetch, copy: TierCopy, on_copied: OnCopied) -> None:
        fetch.copy = copy
        self._copies.start(copy, on_copied)
