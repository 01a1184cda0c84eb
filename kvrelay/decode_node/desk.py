"""Answers what routers ask of a decode node, other than sequences."""

from collections import deque
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from kvrelay.decode_node.shelf import Merge, Shelf
from kvrelay.protocol.errands import Census, Held, LeaseStatus, Recall, Revalidate, Share, Shared
from kvrelay.protocol.events import Received, Send
from kvrelay.protocol.leases import Lease

STAY_SECONDS = 3.0  # for which one `Census.stay` holds
_REMEMBERED_INCARNATIONS = 8


class Desk:
    def __init__(self, lease: Callable[[], Lease] = Lease) -> None:
        """`lease` gives the node's current lease. By default the node is always in the directory."""
        self._shelf, self._lease = Shelf(), lease
        self._incarnations = deque[str](maxlen=_REMEMBERED_INCARNATIONS)
        self._stay_until = 0.0

    def is_needed(self, now: float) -> bool:
        """Whether a node that drains should wait, as a router has yet to copy its sessions to other nodes."""
        return now < self._stay_until and len(self._shelf) > 0

    def serve(self, event: Received, routers: Iterable[str], now: float) -> list[Send]:
        """`routers` has the router of each sequence on this node."""
        self._follow_lease(now)
        match event.message:
            case Recall() as recall:
                return [Send(router, recall) for router in dict.fromkeys(routers) if router != event.sender]
            case Share() as share:
                return [Send(event.sender, self._share(share, now))]
            case Census() as census:
                return [Send(event.sender, self._census(census, now))]
            case Revalidate(clock, evidence):
                self._shelf.revalidate(clock, evidence, now)
        return []

    def advance(self, now: float) -> None:
        self._follow_lease(now)
        self._shelf.sweep(now)

    def _follow_lease(self, now: float) -> None:
        lease = self._lease()
        if lease.incarnation != self._shelf.lease.incarnation:
            self._incarnations.append(lease.incarnation)
        self._shelf.follow(lease, now)

    def _share(self, share: Share, now: float) -> Shared:
        shelf, name = self._shelf, share.id
        if share.is_use:
            shelf.renew(name, now)
        merge = shelf.put(share, share.session, now) if share.session else None
        copy, summary = shelf.get(name, now), shelf.summaries([name], now).get(name)
        return Shared(
            share.call,
            session=copy.tree.session() if copy and not share.query else None,
            seconds=summary.seconds if summary else 0.0,
            is_full=merge is Merge.FULL or (copy is not None and copy.is_behind),
            summary=summary,
            excerpt=copy.tree.excerpt(share.query) if copy and share.query else None,
            is_merged=merge is Merge.DONE,
            room=shelf.room(name),
            clock=now,
        )

    def _census(self, census: Census, now: float) -> Held:
        shelf = self._shelf
        if census.survivor is not None:
            shelf.tombstones.add(census.ids, census.survivor, now, census.as_of)
        if census.stay is not None:
            self._stay_until = now + STAY_SECONDS if census.stay else 0.0
        summaries = shelf.summaries(census.ids, now)
        leased_seconds = max(0.0, now - shelf.lease.since) if now < shelf.lease.until else None
        status = LeaseStatus(now, leased_seconds, shelf.greatest_doubt(now), list(self._incarnations))
        held = Held(census.call, {name: each.opened for name, each in summaries.items()}, [*summaries.values()], status)
        if census.tombstone_seconds is None:
            return held
        survivors, seconds = shelf.tombstones.recent(census.ids or [], census.tombstone_seconds, now)
        return replace(held, survivors=survivors, tombstone_seconds=seconds)
