"""Tracks which decode nodes may hold session replicas now, and which recently did. Session fencing relies on both."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from math import inf
from typing import NamedTuple

from kvrelay.bootstrap.store import LEASE_SECONDS
from kvrelay.protocol.directory import LeaseHolder, LeaseHolders
from kvrelay.router.routing.roster import NodeRegistry

ReadMembers = Callable[[], Awaitable[LeaseHolders | None]]  # None while the bootstrap server is away

_PAUSE_SECONDS = 4.0  # a router that has not run for longer may have missed a node that came and died


class MembershipSnapshot(NamedTuple):
    listed: set[str]  # incarnations
    is_complete: bool
    departed: list[tuple[str, float]]  # with the latest time at which each may have left, on the router's clock
    history_since: float  # from when `departed` is complete


class SessionMembership:
    def __init__(
        self, registry: NodeRegistry, tokenizer: str, read: ReadMembers | None, clock: Callable[[], float]
    ) -> None:
        """Without `read` there is no bootstrap server, and the node registry serves as the directory."""
        self._registry, self._tokenizer, self._read, self._clock = (
            registry,
            tokenizer,
            read or self._read_registry,
            clock,
        )
        self._lock, self._reads_begun, self._last_read = asyncio.Lock(), 0, 0
        self._snapshot: MembershipSnapshot | None = None
        self._watched: set[str] = set()
        # The nodes that are known to have run without a bootstrap server, each with the time since which
        # it has not been the only holder of any tombstone.
        self.in_outage: dict[str, float] = {}
        self._outage_noted_at = -inf
        self._watched_at = self._in_touch_since = clock()

    async def snapshot(self) -> MembershipSnapshot | None:
        """Reads the directory as the server has it after this call began. Concurrent callers share one request."""
        begun_before = self._reads_begun
        async with self._lock:
            if self._last_read <= begun_before:
                self._reads_begun += 1
                members = await self._read()
                self._snapshot = self._of_our_model(members, self._clock()) if members else None
                self._last_read = self._reads_begun
                if self._snapshot:
                    self._end_outage([*self._snapshot.listed, *dict(self._snapshot.departed)])
            return self._snapshot

    def watch(self) -> float:
        """Returns the time since which this router cannot have missed the close of a session.

        That is since its last pause, or since it lost a decode node that may have been the only one to see a close.
        Call it at least once a second.
        """
        now, nodes = self._clock(), [node for node in self._registry.members if node.record.role == "decode"]
        names = {node.name for node in nodes}
        if now - self._watched_at > _PAUSE_SECONDS:
            self._in_touch_since = now
        for name in (self._watched - names).union(node.name for node in nodes if node.lost):
            self._in_touch_since = max(self._in_touch_since, self.in_outage.get(name, now))
        self._end_outage(self.in_outage.keys() - names)
        self._watched, self._watched_at = names, now
        return self._in_touch_since

    def note_outage(self, since: float) -> None:
        """Records that no node has a bootstrap server. A close then succeeds only if it reaches every node."""
        names = (node.name for node in self._registry.members if node.record.role == "decode")
        self.in_outage = dict.fromkeys(names, since) | self.in_outage
        self._outage_noted_at = self._clock()

    def note_leases(self, names: Iterable[str]) -> None:
        """Ends the outage of the nodes that hold a lease. A lease that outlives the outage's start was renewed."""
        if self._clock() > self._outage_noted_at + LEASE_SECONDS:
            self._end_outage(names)

    def _end_outage(self, names: Iterable[str]) -> None:
        for name in names:
            self.in_outage.pop(name, None)

    def _of_our_model(self, members: LeaseHolders, now: float) -> MembershipSnapshot:
        def is_ours(member: LeaseHolder) -> bool:
            node = self._registry.nodes.get(member.incarnation)
            is_known_other = node is not None and bool(node.other_model)
            return member.role == "decode" and member.fingerprint.tokenizer == self._tokenizer and not is_known_other

        listed = {member.incarnation for member in members.nodes if is_ours(member)}
        departed = [(member.incarnation, now - seconds) for member, seconds in members.departed if is_ours(member)]
        return MembershipSnapshot(
            listed, members.complete, departed, now - members.history_seconds if members.complete else inf
        )

    async def _read_registry(self) -> LeaseHolders:
        records = [node.record for node in self._registry.members if node.listed]
        return LeaseHolders(
            [LeaseHolder(each.incarnation, each.role, each.fingerprint) for each in records], complete=True
        )
