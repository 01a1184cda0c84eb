"""What both lower cache tiers build on: their settings, the copies under way, and a sequence's pages in host memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from kvrelay.kvcache.groups import resumable
from kvrelay.kvcache.host_cache import HostCache
from kvrelay.kvcache.pool import PagePool
from kvrelay.protocol.events import TaskOutcome, TierCopy
from kvrelay.protocol.pages import PageKeys, Tier, digests, state_keys
from kvrelay.scheduler.sequence import Sequence, matchable_keys, matchable_tokens

WritePolicy = Literal["write_through", "selective", "write_back"]

OnCopied = Callable[[int, float], None]  # is called with the number of pages that were copied, and the time


@dataclass(frozen=True, slots=True)
class TierConfig:
    host_pages: int
    policy: WritePolicy = "write_through"
    storage: Tier | None = None
    parts: tuple[int, ...] = (1,)  # by cache group: the host pages that one of its pages takes
    grows: bool = False  # the host cache starts empty, and takes memory as the pools fill up

    def host_keys(self, group: int, keys: PageKeys) -> PageKeys:
        """The keys of the host pages that hold a cache group's pages with these keys."""
        return state_keys(keys, len(self.parts) - 1 - group, self.parts[group]) if group else keys


@dataclass(slots=True)
class _Pending:
    copy: TierCopy
    on_copied: OnCopied | None


class PendingCopies:
    """The copies between cache tiers that are under way."""

    def __init__(self, host: HostCache) -> None:
        self.outbox: list[TierCopy] = []
        self._host = host
        self._pending: dict[int, _Pending] = {}  # by the copy's id

    def __len__(self) -> int:
        return len(self._pending)

    def __contains__(self, copy: TierCopy | None) -> bool:
        return id(copy) in self._pending

    @property
    def pinned_pages(self) -> int:
        return sum(len(pending.copy.host) for pending in self._pending.values())

    def of_kind(self, kind: str) -> list[TierCopy]:
        return [pending.copy for pending in self._pending.values() if pending.copy.kind == kind]

    def start(self, copy: TierCopy, on_copied: OnCopied | None = None) -> None:
        """Queues a copy, which takes over the caller's pin on its host pages."""
        self._pending[id(copy)] = _Pending(copy, on_copied)
        self.outbox.append(copy)

    def finish(self, outcome: TaskOutcome, now: float) -> None:
        pending = self._pending.pop(id(outcome.task))
        if pending.on_copied:
            pending.on_copied(outcome.pages, now)
        self._host.unpin(pending.copy.host)

    def void(self) -> None:
        """Drops the callbacks of all pending copies, so that their results are ignored."""
        for pending in self._pending.values():
            pending.on_copied = None


class LocalMatch(NamedTuple):
    """How many of a sequence's pages a node has without asking storage."""

    keys: PageKeys  # of all that it could reuse
    in_pool: int  # of the main pool
    in_host: int  # the same, with those that follow in host memory
    resumable: int  # the most of those after which every cache group can go on


class HostLookup:
    """Finds what a sequence needs, for all cache groups, in the pools and in host memory."""

    def __init__(self, config: TierConfig, pool: PagePool, host: HostCache) -> None:
        self._config, self._pool, self._host = config, pool, host

    def match(self, sequence: Sequence) -> LocalMatch:
        size = self._pool.page_size
        keys = matchable_keys(sequence, size)
        in_pool = self._pool.shared_pages(sequence.chain(size), matchable_tokens(sequence))
        in_host = in_pool + len(self._host.match(digests(keys[in_pool:])))
        groups = [
            (pool.retention, self._finder(group, keys[:in_host]))
            for group, pool in enumerate(self._pool.state_pools, 1)
        ]
        return LocalMatch(keys, in_pool, in_host, resumable(groups, in_host))

    def checkpoint_keys(self, keys: PageKeys) -> PageKeys:
        """The host keys of the state pages that are needed after all of `keys`, but for those in the pools."""
        found = [keys[:0]]
        for group, pool in enumerate(self._pool.state_pools, 1):
            needed = keys[pool.retention.first(len(keys) * self._pool.page_size) :]
            lacking = [at for at, name in enumerate(digests(needed)) if pool.find(name) is None]
            found.append(self._config.host_keys(group, needed[lacking]))
        return np.concatenate(found)

    def _finder(self, group: int, keys: PageKeys) -> Callable[[int], bool]:
        """A test of whether a state pool or host memory has the group's page at an index."""
        in_pool, host = self._pool.state_pools[group - 1].finder(digests(keys)), self._host
        first_parts = digests(state_keys(keys, len(self._config.parts) - 1 - group))

        def is_cached(index: int) -> bool:
            if in_pool(index) or first_parts[index] not in host:
                return in_pool(index)
            return all(name in host for name in digests(self._config.host_keys(group, keys[index : index + 1])))

        return is_cached
