"""Answers what routers ask of a decode node, other than sequences."""

from collections import deque
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from kvrelay.decode_node.shelf import Merge, Shelf
from kvrelay.protocol.errands import Census, Held, LeaseStatus, Recall, Revalidate, Share, Shared
from kvrelay.protocol.events import Received, Send
from kvrelay.protocol.leases import Lease

STAY_SECONDS = 3.0  # for which one `ListReplicas.stay` holds
_REMEMBERED_INCARNATIONS = 8


class Desk:
    """Answers the RPCs of routers. It outlives a node's incarnations, and so do the sessions."""

    def __init__(self, lease: Callable[[], Lease] = Lease) -> None:
        """`lease` gives the node's current lease. By default the node is always in the directory."""
        self._store, self._lease = Shelf(), lease
        self._incarnations = deque[str](maxlen=_REMEMBERED_INCARNATIONS)
        self._stay_until = 0.0

    def is_needed(self, now: float) -> bool:
        """Whether a node that drains should wait, as a router has yet to copy its sessions to other nodes."""
        return now < self._stay_until and len(self._store) > 0

    def serve(self, event: Received, routers: Iterable[str], now: float) -> list[Send]:
        """Returns the messages to send. `routers` are those to which an abort is forwarded."""
        self._follow_lease(now)
        match event.message:
            case Recall() as abort:
                return [Send(router, abort) for router in dict.fromkeys(routers) if router != event.sender]
            case Share() as sync:
                return [Send(event.sender, self._sync(sync, now))]
            case Census() as listing:
                return [Send(event.sender, self._list_replicas(listing, now))]
            case Revalidate(clock, evidence):
                self._store.revalidate(clock, evidence, now)
        return []

    def advance(self, now: float) -> None:
        self._follow_lease(now)
        self._store.sweep(now)

    def _follow_lease(self, now: float) -> None:
        lease = self._lease()
        if lease.incarnation != self._store.lease.incarnation:
            self._incarnations.append(lease.incarnation)
        self._store.follow(lease, now)

    def _sync(self, sync: Share, now: float) -> Shared:
        store, name = self._store, sync.id
        if sync.is_use:
            store.renew(name, now)
        merge = store.put(sync, sync.session, now) if sync.session else None
        replica, summary = store.get(name, now), store.summaries([name], now).get(name)
        return Shared(
            sync.call,
            session=replica.tree.session() if replica and not sync.query else None,
            seconds=summary.seconds if summary else 0.0,
            is_full=merge is Merge.FULL or (replica is not None and replica.is_behind),
            summary=summary,
            excerpt=replica.tree.excerpt(sync.query) if replica and sync.query else None,
            is_merged=merge is Merge.DONE,
            room=store.room(name),
            clock=now,
        )

    def _list_replicas(self, listing: Census, now: float) -> Held:
        store = self._store
        if listing.survivor is not None:
            store.tombstones.add(listing.ids, listing.survivor, now, listing.as_of)
        if listing.stay is not None:
            self._stay_until = now + STAY_SECONDS if listing.stay else 0.0
        summaries = store.summaries(listing.ids, now)
        leased_seconds = max(0.0, now - store.lease.since) if now < store.lease.until else None
        status = LeaseStatus(now, leased_seconds, store.greatest_doubt(now), list(self._incarnations))
        reply = Held(
            listing.call, {name: each.opened for name, each in summaries.items()}, [*summaries.values()], status
        )
        if listing.tombstone_seconds is None:
            return reply
        survivors, seconds = store.tombstones.recent(listing.ids or [], listing.tombstone_seconds, now)
        return replace(reply, survivors=survivors, tombstone_seconds=seconds)
