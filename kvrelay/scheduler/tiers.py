"""The caches under the pool: which pages are saved to them, and when a sequence waits for pages from them.

The ranks make each copy as a task, beside the steps. Whatever goes wrong with one, its pages are just not there.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Literal

import numpy as np

from kvrelay.kvcache.allocator import NO_PAGES
from kvrelay.kvcache.host import HostCache
from kvrelay.kvcache.pool import Holding, PagePool
from kvrelay.protocol.events import CacheChange, Copy, Outcome, Pages, Tier
from kvrelay.protocol.keys import Keys, digests, keys_named
from kvrelay.protocol.messages import Counters
from kvrelay.scheduler.pace import Pace
from kvrelay.scheduler.readings import matchable
from kvrelay.scheduler.sequence import Sequence

WritePolicy = Literal["write_through", "selective", "write_back"]

_WRITE_BACK_SHARE = 1 / 8  # of the pool, that is kept free or saved, so that few evictions wait for a copy
_PUT_SHARE = 1 / 2  # of the host's pages, that may wait for storage. Beyond that, pages are not stored.
_LOOK_AHEAD = 16  # waiting sequences, whose pages are fetched while others are computed
_LEAST_PATIENCE = 1.0  # seconds that a sequence waits for storage, if its prompt takes less


@dataclass(frozen=True, slots=True)
class TierPlan:
    host_pages: int
    policy: WritePolicy = "write_through"
    storage: Tier | None = None


@dataclass(slots=True)
class _Pending:
    copy: Copy
    then: Callable[[int, float], None]  # hears how many pages it did, and the time; unless there has been a flush
    waiter: Sequence | None  # for storage
    is_void: bool = False

    def holds_storage_up(self, now: float) -> bool:
        return self.copy.kind == "clear" or bool(self.waiter and now > (self.waiter.fetch_deadline or 0))


class Tiers:
    def __init__(self, plan: TierPlan, pool: PagePool, pace: Pace, counters: Counters) -> None:
        self.outbox: list[Copy] = []
        self.loading: dict[int, tuple[Sequence, float]] = {}  # by its copy's id, with the time at which that began
        self._plan, self._pool, self._pace, self._counters = plan, pool, pace, counters
        self._host = HostCache(plan.host_pages, pool)
        self._pending: dict[int, _Pending] = {}
        self._saving: set[bytes] = set()
        self._scanned_at = -1

    @property
    def is_busy(self) -> bool:
        return bool(self._pending)

    def can_hold(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) <= self._host.pages * self._pool.page_size

    def host_pages(self, sequence: Sequence, depth: int) -> Pages:
        """That continue the first `depth` pages of its prompt."""
        return self._host.match(digests(self._wanted(sequence)[depth:]))

    def advance(self, waiting: Iterable[Sequence], now: float) -> None:
        if self._plan.storage:
            for sequence in islice(waiting, _LOOK_AHEAD):
                self._look_up(sequence, now)
        if self._plan.policy == "write_back" and self._scanned_at != self._pool.version:
            self._scanned_at = self._pool.version
            self._write_back(int(self._pool.pages * _WRITE_BACK_SHARE))

    def may_evict(self, pages: int) -> bool:
        """For an allocation of that many. It waits for pages that are being saved, which takes milliseconds."""
        if self._plan.policy == "write_back":
            self._write_back(pages)
        saves = [pending.copy.pages for pending in self._pending.values() if pending.copy.kind == "save"]
        going = [branch.pages for branch in self._pool.next_to_go(pages)] if saves else []
        return not (going and np.isin(np.concatenate(saves), np.concatenate(going)).any())

    def is_fetching(self, sequence: Sequence, now: float) -> bool:
        self._look_up(sequence, now)
        return now < (sequence.fetch_deadline or 0)

    def load(self, sequence: Sequence, now: float) -> bool:
        """Starts to fill the pages that it has just reserved, if that is sooner done than computing them."""
        assert sequence.holding is not None
        depth = sequence.holding.prefix.depth
        host = self.host_pages(sequence, depth)
        if not len(host) or not self._pace.beats_prefill(self._pace.host):
            return False
        self._host.touch(digests(self._wanted(sequence)))
        self._host.pin(host)
        copy = self._start(Copy("load", host, sequence.holding.pages[depth : depth + len(host)]), lambda *_: None)
        self.loading[id(copy)] = sequence, now
        return True

    def released(self, holding: Holding, is_retracted: bool) -> None:
        """Its pages are in the pool's cache now, and may be evicted."""
        if not self._pool.is_findable(holding):
            return
        depth = holding.prefix.depth
        saved = {"write_through": depth, "selective": holding.found, "write_back": 0}[self._plan.policy]
        keys = holding.chain.keys(depth)
        self._save(keys, holding.prefix.prefix_pages()[: depth if is_retracted else saved])

    def finish(self, outcome: Outcome, now: float) -> tuple[Sequence, int] | None:
        """For a load, returns its sequence and the tokens that it has gained."""
        pending, tokens = self._pending.pop(id(outcome.task)), outcome.pages * self._pool.page_size
        if not pending.is_void:
            pending.then(outcome.pages, now)
        if pending.waiter and not any(other.waiter is pending.waiter for other in self._pending.values()):
            pending.waiter.fetch_deadline = 0.0
        self._host.unpin(pending.copy.host)
        if outcome.dropped and self._plan.storage:
            dropped = keys_named(outcome.dropped, self._pool.page_size)
            self._pool.changes.append(CacheChange("removed", self._plan.storage, dropped))
        if id(outcome.task) not in self.loading:
            return None
        sequence, began = self.loading.pop(id(outcome.task))
        self._pace.note_load(self._pace.host, tokens, now - began)
        return sequence, tokens

    def flush(self) -> None:
        for pending in self._pending.values():
            pending.is_void = True
        self._saving.clear()
        self._host.clear()
        if self._plan.storage:
            self._start(Copy("clear", NO_PAGES, NO_PAGES), lambda *_: None)

    def audit(self) -> None:
        self._host.audit(sum(len(pending.copy.host) for pending in self._pending.values()))

    def _wanted(self, sequence: Sequence) -> Keys:
        size = self._pool.page_size
        return sequence.chain(size).keys((matchable(sequence) - 1) // size)

    def _start(self, copy: Copy, then: Callable[[int, float], None], waiter: Sequence | None = None) -> Copy:
        """It takes over a pin on its host pages."""
        self._pending[id(copy)] = _Pending(copy, then, waiter)
        self.outbox.append(copy)
        return copy

    def _write_back(self, pages: int) -> None:
        for branch in self._pool.next_to_go(pages):
            if not branch.is_offered:
                branch.is_offered = True
                self._save(branch.keys, branch.pages)

    def _save(self, keys: Keys, pages: Pages) -> None:
        """Saves the first keys' `pages`. They are not pinned: those that are evicted meanwhile are not believed."""
        names = digests(keys[: self._host.pages])
        self._host.touch(names)
        lacking = [
            at for at, name in enumerate(names[: len(pages)]) if not (name in self._host or name in self._saving)
        ]
        if not len(host := self._host.allocate(len(lacking))):
            return
        lacking = lacking[: len(host)]
        keys, pages, tenancy = keys[lacking], pages[lacking], self._pool.tenancy[pages[lacking]]
        self._saving.update(digests(keys))

        def then(done: int, _now: float) -> None:
            self._saving.difference_update(digests(keys))
            good = np.flatnonzero(self._pool.tenancy[pages] == tenancy) if done else NO_PAGES
            self._host.insert(keys[good], host[good])
            self._host.touch(names)
            self._put(keys[good], host[good], names[: lacking[0]])

        self._start(Copy("save", host, pages), then)

    def _put(self, keys: Keys, host: Pages, earlier: list[bytes]) -> None:
        behind = sum(len(pending.copy.host) for pending in self._pending.values() if pending.copy.kind == "put")
        if (tier := self._plan.storage) and len(keys) and behind <= self._host.pages * _PUT_SHARE:

            def then(done: int, _now: float) -> None:
                self._pool.changes += [CacheChange("stored", tier, keys[:done])] if done else []

            self._host.pin(host)
            self._start(Copy("put", host, NO_PAGES, digests(keys), earlier), then)

    def _look_up(self, sequence: Sequence, now: float) -> None:
        """Once. Storage is first asked what it has, so that no host page is given up for nothing."""
        if sequence.fetch_deadline is not None or not self._plan.storage:
            return
        sequence.fetch_deadline, size = 0.0, self._pool.page_size
        if any(pending.holds_storage_up(now) for pending in self._pending.values()):
            return
        depth = self._pool.cached_tokens(sequence.chain(size), matchable(sequence)) // size
        in_host = self._wanted(sequence)[depth : depth + len(self.host_pages(sequence, depth))]
        keys = self._wanted(sequence)[depth + len(in_host) : depth + self._host.pages]
        if len(keys) and self._pace.beats_prefill(self._pace.storage, self._pace.host):
            self._host.touch(digests(in_host))
            sequence.fetch_deadline = now + max(_LEAST_PATIENCE, self._pace.prefill.time_for(len(keys) * size))
            then = partial(self._fetch, sequence, keys)
            self._start(Copy("count", NO_PAGES, NO_PAGES, digests(keys)), then, sequence)

    def _fetch(self, sequence: Sequence, keys: Keys, found: int, began: float) -> None:
        is_awaited = not sequence.ended and began < (sequence.fetch_deadline or 0)
        if not len(host := self._host.allocate(found if is_awaited else 0)):
            return

        def then(done: int, now: float) -> None:
            self._host.insert(keys[:done], host[:done])
            self._host.touch(digests(self._wanted(sequence)))
            self._counters.storage_hit_tokens += done * self._pool.page_size
            self._pace.note_load(self._pace.storage, done * self._pool.page_size, now - began)

        self._start(Copy("get", host, NO_PAGES, digests(keys[: len(host)])), then, sequence)
