"""The caches under the pool: which pages are saved to them, and when a sequence waits for pages from them.

The ranks make each copy as a task, beside the steps. Whatever goes wrong with one, its pages are just not there.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from kvrelay.kvcache.holding import Holding
from kvrelay.kvcache.host import HostCache
from kvrelay.kvcache.pool import PagePool
from kvrelay.protocol.events import NO_PAGES, CacheChange, Copy, Outcome, Pages, Tier
from kvrelay.protocol.figures import Counters
from kvrelay.protocol.keys import Keys, digests, keys_named
from kvrelay.scheduler.copies import Copies
from kvrelay.scheduler.fetches import Fetches
from kvrelay.scheduler.pace import Pace
from kvrelay.scheduler.readings import wanted_keys
from kvrelay.scheduler.sequence import Sequence

WritePolicy = Literal["write_through", "selective", "write_back"]

_WRITE_BACK_SHARE = 1 / 8  # of the pool, that is kept free or saved, so that few evictions wait for a copy
_PUT_SHARE = 1 / 2  # of the host's pages, that may wait for storage. Beyond that, pages are not stored.


@dataclass(frozen=True, slots=True)
class TierPlan:
    host_pages: int
    policy: WritePolicy = "write_through"
    storage: Tier | None = None


class Tiers:
    def __init__(self, plan: TierPlan, pool: PagePool, pace: Pace, counters: Counters) -> None:
        self.loading: dict[int, Sequence] = {}  # by its copy's id
        self._plan, self._pool, self._pace = plan, pool, pace
        self._host = HostCache(plan.host_pages, pool)
        self.copies = Copies(self._host)
        self._fetches = Fetches(pool, self._host, self.copies, pace, counters) if plan.storage else None
        self._saving: set[bytes] = set()
        self._scanned_at = -1
        self.clear_has_failed = False  # the latest flush has left pages in storage

    def can_hold(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) <= self._host.pages * self._pool.page_size

    def host_pages(self, sequence: Sequence, depth: int) -> Pages:
        """That continue the first `depth` pages of its prompt."""
        return self._host.match(digests(wanted_keys(sequence, self._pool.page_size)[depth:]))

    def advance(self, waiting: Iterable[Sequence], now: float) -> None:
        self.first_ready(waiting, now)
        if self._plan.policy == "write_back" and self._scanned_at != self._pool.version:
            self._scanned_at = self._pool.version
            self._write_back(int(self._pool.pages * _WRITE_BACK_SHARE))

    def first_ready(self, waiting: Iterable[Sequence], now: float) -> Sequence | None:
        """Others pass a sequence whose pages are on their way from storage."""
        return next(iter(self._fetches.ready(waiting, now) if self._fetches else waiting), None)

    def may_evict(self, pages: int) -> bool:
        """For an allocation of that many. It waits for pages that are being saved, which takes milliseconds."""
        if self._plan.policy == "write_back":
            self._write_back(pages)
        saves = [copy.pages for copy in self.copies.of_kind("save")]
        going = [branch.pages for branch in self._pool.next_to_go(pages)] if saves else []
        return not (going and np.isin(np.concatenate(saves), np.concatenate(going)).any())

    def load(self, sequence: Sequence, now: float) -> bool:
        """Starts to fill the pages that it has just reserved, if that is sooner done than computing them."""
        assert sequence.holding is not None
        depth = sequence.holding.prefix.depth
        host = self.host_pages(sequence, depth)
        if not len(host) or not self._pace.beats_prefill(self._pace.host):
            return False
        self._host.touch(digests(wanted_keys(sequence, self._pool.page_size)))
        self._host.pin(host)
        copy, size = Copy("load", host, sequence.holding.pages[depth : depth + len(host)]), self._pool.page_size
        self.copies.start(copy, lambda done, ended: self._pace.host.add_load(done * size, now, ended))
        self.loading[id(copy)] = sequence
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
        self.copies.finish(outcome, now)
        if isinstance(outcome.task, Copy) and outcome.task.kind == "clear":
            self.clear_has_failed = not outcome.pages
        if outcome.dropped and self._plan.storage:
            dropped = keys_named(outcome.dropped, self._pool.page_size)
            self._pool.changes.append(CacheChange("removed", self._plan.storage, dropped))
        sequence = self.loading.pop(id(outcome.task), None)
        return (sequence, outcome.pages * self._pool.page_size) if sequence else None

    def flush(self, clears_storage: bool) -> None:
        self.copies.void()
        self._saving.clear()
        self._host.clear()
        if self._plan.storage and clears_storage:
            self.copies.start(Copy("clear", NO_PAGES, NO_PAGES))

    def audit(self) -> None:
        self._host.audit(self.copies.pinned_pages)

    def _write_back(self, pages: int) -> None:
        for branch in self._pool.next_to_go(pages):
            if not branch.is_offered:
                branch.is_offered = True
                self._save(branch.prefix_keys(), branch.prefix_pages())

    def _save(self, keys: Keys, pages: Pages) -> None:
        """Saves the first keys' `pages`. They are not pinned: those that are evicted meanwhile are not believed."""
        names = digests(keys[: self._host.pages])
        self._host.touch(names)
        lacking = [
            at for at, name in enumerate(names[: len(pages)]) if not (name in self._host or name in self._saving)
        ]
        if not len(host := self._host.allocate(len(lacking))):
            self._put(keys, names)
            return
        lacking = lacking[: len(host)]
        new, pages, tenancy = keys[lacking], pages[lacking], self._pool.tenancy[pages[lacking]]
        self._saving.update(digests(new))

        def then(done: int, _now: float) -> None:
            self._saving.difference_update(digests(new))
            good = np.flatnonzero(self._pool.tenancy[pages] == tenancy) if done else NO_PAGES
            self._host.insert(new[good], host[good])
            self._host.touch(names)
            self._put(keys, names)

        self.copies.start(Copy("save", host, pages), then)

    def _put(self, keys: Keys, names: list[bytes]) -> None:
        """All of a prefix, as storage may have lost its start. What it has, it only marks as used."""
        behind = sum(len(copy.host) for copy in self.copies.of_kind("put"))
        if (
            (tier := self._plan.storage)
            and behind <= self._host.pages * _PUT_SHARE
            and len(host := self._host.match(names))
        ):

            def then(done: int, _now: float) -> None:
                self._pool.changes += [CacheChange("stored", tier, keys[:done])] if done else []

            self._host.pin(host)
            self.copies.start(Copy("put", host, NO_PAGES, names[: len(host)]), then)
