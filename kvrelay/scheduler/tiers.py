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
    """Decides which pages are saved to host memory and storage, and when a sequence waits for pages from them."""

    def __init__(self, plan: TierPlan, pool: PagePool, pace: Pace, counters: Counters) -> None:
        self.loading: dict[int, Sequence] = {}  # by its copy's id
        self._config, self._pool, self._pace = plan, pool, pace
        self._host = HostCache(plan.host_pages, pool)
        self.copies = Copies(self._host)
        self._fetches = Fetches(pool, self._host, self.copies, pace, counters) if plan.storage else None
        self._saving: set[bytes] = set()
        self._scanned_at = -1
        self.clear_has_failed = False  # the latest flush has left pages in storage

    def can_hold(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) <= self._host.pages * self._pool.page_size

    def host_pages(self, sequence: Sequence, depth: int) -> Pages:
        """The host pages that continue the first `depth` pages of the sequence."""
        return self._host.match(digests(wanted_keys(sequence, self._pool.page_size)[depth:]))

    def advance(self, waiting: Iterable[Sequence], now: float) -> None:
        self.first_ready(waiting, now)
        if self._config.policy == "write_back" and self._scanned_at != self._pool.version:
            self._scanned_at = self._pool.version
            self._write_back(int(self._pool.pages * _WRITE_BACK_SHARE))

    def first_ready(self, waiting: Iterable[Sequence], now: float) -> Sequence | None:
        """The first waiting sequence whose pages are not on their way from storage."""
        return next(iter(self._fetches.ready(waiting, now) if self._fetches else waiting), None)

    def may_evict(self, pages: int) -> bool:
        """Whether allocating that many pages would spare all that are being saved. A save takes milliseconds."""
        if self._config.policy == "write_back":
            self._write_back(pages)
        saves = [copy.pages for copy in self.copies.of_kind("save")]
        evicted = [node.pages for node in self._pool.next_to_go(pages)] if saves else []
        return not (evicted and np.isin(np.concatenate(saves), np.concatenate(evicted)).any())

    def load(self, sequence: Sequence, now: float) -> bool:
        """Starts loading host pages into a new allocation. Returns False if computing them would be faster."""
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
        """Saves a released sequence's pages by the write policy, as the pool may now evict them."""
        if not self._pool.is_findable(holding):
            return
        depth = holding.prefix.depth
        saved = {"write_through": depth, "selective": holding.found, "write_back": 0}[self._config.policy]
        keys = holding.chain.keys(depth)
        self._save(keys, holding.prefix.prefix_pages()[: depth if is_retracted else saved])

    def finish(self, outcome: Outcome, now: float) -> tuple[Sequence, int] | None:
        """Completes a copy. For a load, returns its sequence and the tokens that it has gained."""
        self.copies.finish(outcome, now)
        if isinstance(outcome.task, Copy) and outcome.task.kind == "clear":
            self.clear_has_failed = not outcome.pages
        if outcome.dropped and self._config.storage:
            dropped = keys_named(outcome.dropped, self._pool.page_size)
            self._pool.changes.append(CacheChange("removed", self._config.storage, dropped))
        sequence = self.loading.pop(id(outcome.task), None)
        return (sequence, outcome.pages * self._pool.page_size) if sequence else None

    def flush(self, clears_storage: bool) -> None:
        self.copies.void()
        self._saving.clear()
        self._host.clear()
        if self._config.storage and clears_storage:
            self.copies.start(Copy("clear", NO_PAGES, NO_PAGES))

    def audit(self) -> None:
        self._host.audit(self.copies.pinned_pages)

    def _write_back(self, pages: int) -> None:
        for node in self._pool.next_to_go(pages):
            if not node.is_offered:
                node.is_offered = True
                self._save(node.prefix_keys(), node.prefix_pages())

    def _save(self, keys: Keys, pages: Pages) -> None:
        """Copies `pages`, which have the first of `keys`, to the host.

        They are not pinned; any evicted are discarded.
        """
        names = digests(keys[: self._host.pages])
        self._host.touch(names)
        lacking = [
            at for at, name in enumerate(names[: len(pages)]) if not (name in self._host or name in self._saving)
        ]
        if not len(host := self._host.allocate(len(lacking))):
            self._put(keys, names)
            return
        lacking = lacking[: len(host)]
        new, pages, evictions = keys[lacking], pages[lacking], self._pool.tenancy[pages[lacking]]
        self._saving.update(digests(new))

        def on_copied(done: int, _now: float) -> None:
            self._saving.difference_update(digests(new))
            intact = np.flatnonzero(self._pool.tenancy[pages] == evictions) if done else NO_PAGES
            self._host.insert(new[intact], host[intact])
            self._host.touch(names)
            self._put(keys, names)

        self.copies.start(Copy("save", host, pages), on_copied)

    def _put(self, keys: Keys, names: list[bytes]) -> None:
        """Writes a whole prefix to storage, which may have lost its start.

        Pages that it has are only marked as used.
        """
        behind = sum(len(copy.host) for copy in self.copies.of_kind("put"))
        if (
            (tier := self._config.storage)
            and behind <= self._host.pages * _PUT_SHARE
            and len(host := self._host.match(names))
        ):

            def on_copied(done: int, _now: float) -> None:
                self._pool.changes += [CacheChange("stored", tier, keys[:done])] if done else []

            self._host.pin(host)
            self.copies.start(Copy("put", host, NO_PAGES, names[: len(host)]), on_copied)
