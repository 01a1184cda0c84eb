"""The sending side of a hand-off: pages are pushed, the metadata slot is written last, and the room is closed."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from kvrelay.handoff.backoff import WriterBackoff
from kvrelay.handoff.config import HandoffConfig
from kvrelay.handoff.direction import Direction
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.events import (
    FirstTokens,
    PushPages,
    RoleAction,
    Send,
    TaskOutcome,
    TransferStatus,
    WriteMetadata,
)
from kvrelay.protocol.liveness import SilenceDetector
from kvrelay.protocol.messages import Fetch, Prefill, RoomClosed, RoomFailed
from kvrelay.protocol.pages import PageSet
from kvrelay.scheduler.scheduler import Scheduler

WRITE_TIMEOUT = 60.0  # seconds for which pages that are computed may wait with no write to their peer ending

_SURVIVAL_SECONDS = 2.0  # a peer that is heard this long after a failed write has not failed it by dying


class Metadata(NamedTuple):
    token_count: int
    cached_tokens: int = 0
    first_tokens: FirstTokens = FirstTokens([])


@dataclass(eq=False, kw_only=True)
class OutgoingHandoff(ABC):
    """One room that this node writes into. It stays until it has succeeded or failed, and no task runs."""

    direction: ClassVar[Direction]

    peer: str
    order: Prefill | Fetch  # which names the peer's pages and slot
    last_progress: float
    status: TransferStatus = TransferStatus.BOOTSTRAPPING
    tasks: int = 0  # under way
    sent: list[PageSet] = field(default_factory=list)  # the source pages of each push

    @property
    def is_computing(self) -> bool:
        """Whether its writes may still be waiting for this node's own device."""
        return False

    @abstractmethod
    def metadata(self) -> Metadata | None:
        """The contents of the peer's slot, or None if pages are still to come. Called when all pushes have landed."""

    @abstractmethod
    def release(self) -> None:
        """Lets go of the source pages. Called once, on success or failure."""

    def completion(self) -> RoomClosed:
        return RoomClosed(self.order.room, complete=True)


class Push(NamedTuple):
    """Some of a hand-off's pages: its `source`, for the peer's pages at these indices of the sequence."""

    handoff: OutgoingHandoff
    source: PageSet
    main: range
    states: list[dict[int, int]]  # for each state pool, the peer's pages by index

    @property
    def destination(self) -> PageSet:
        order = self.handoff.order
        main = order.pages[self.main.start - order.first_page : self.main.stop - order.first_page]
        return PageSet(np.array(main, np.int32), tuple(np.array([*pages.values()], np.int32) for pages in self.states))


class OutgoingHandoffs:
    """The KV transfers out of a node, each from its order's arrival until its last write is over."""

    def __init__(self, scheduler: Scheduler, config: HandoffConfig, outbox: list[RoleAction]) -> None:
        self.receivers: dict[str, NodeRecord] = {}  # the peers whose pools the ranks are connected to
        self.rooms: dict[tuple[str, int], OutgoingHandoff] = {}  # by peer and room
        self.backoff = WriterBackoff()
        self._scheduler, self._outbox = scheduler, outbox
        self._checksum, self._silences = config.checksum, SilenceDetector(config.silence_seconds)
        # The rooms with a failed write that may still land, and since when.
        self._never_closed: dict[tuple[str, int], float] = {}

    def open(self, handoff: OutgoingHandoff) -> bool:
        """Returns False for a repeat, which is ignored: an answer would be taken for that of the live room."""
        return self.rooms.setdefault((handoff.peer, handoff.order.room), handoff) is handoff

    def invalid_destination(self, handoff: OutgoingHandoff, token_count: int) -> str | None:
        """Why the pages that the order names cannot be those for this many tokens, or None."""
        order, pool = handoff.order, self._scheduler.pool
        wanted = pool.pages_for(token_count) - order.first_page
        if not (order.pages or order.state_pages) or len(order.pages) != wanted or not token_count:
            return f"the job names {len(order.pages)} pages where {wanted} are to be sent"
        states = self.state_pages(order)
        needed = (set(each.retention.needed(token_count)) for each in pool.state_pools)
        named = sum(len(pages.keys() & indices) for pages, indices in zip(states, needed, strict=True))
        if named < len(order.state_pages):
            return "the job names pages of a state pool that its next token does not need"
        by_group = dict(enumerate([order.pages, *([*pages.values()] for pages in states)]))
        for store in (store for rank in self.receivers[handoff.peer].ranks for store in rank.stores):
            highest = max(by_group.get(store.group, ()), default=0)
            if highest >= store.bands[0][0].pages or order.slot >= store.slots[0].pages:
                return handoff.direction.explain("the job names a page or a slot outside {receiver}'s pool")
        return None

    def state_pages(self, order: Prefill | Fetch) -> list[dict[int, int]]:
        """For each state pool, the peer's pages to write, by their index in the sequence."""
        length = order.first_page + len(order.pages)
        return [
            {index % length: page for index, page in order.state_pages.items() if index // length == pool}
            for pool in range(len(self._scheduler.pool.state_pools))
        ]

    def push(self, pushes: list[Push]) -> PushPages:
        """The task that writes these pages, which are all for one peer."""
        for handoff, source, _, _ in pushes:
            handoff.sent.append(source)
            handoff.status, handoff.tasks = TransferStatus.TRANSFERRING, handoff.tasks + 1
        return PushPages(
            peer=pushes[0].handoff.peer,
            rooms=[push.handoff.order.room for push in pushes],
            source=PageSet.joined([push.source for push in pushes]),
            destination=PageSet.joined([push.destination for push in pushes]),
        )

    def finish_task(self, task: PushPages | WriteMetadata, outcome: TaskOutcome, now: float) -> None:
        for room in task.rooms if isinstance(task, PushPages) else [task.room]:
            handoff = self.rooms[task.peer, room]
            handoff.tasks -= outcome.over
            if outcome.error:
                self.fail(handoff, outcome.error)
            if outcome.may_still_land:
                self._never_closed.setdefault((task.peer, room), now)
            if isinstance(task, WriteMetadata) and handoff.status != TransferStatus.FAILED:
                handoff.status = TransferStatus.SUCCESS
        if isinstance(task, PushPages) and not outcome.error and task.peer in self.receivers:
            size, counters = task.source.size_on(self.receivers[task.peer]), self._scheduler.counters
            if self.rooms[task.peer, task.rooms[0]].direction == Direction.PROMPT:
                counters.kv_bytes_sent += size
            else:
                counters.kv_bytes_sent_back += size
        for handoff in self.rooms.values():
            if handoff.tasks and handoff.peer == task.peer:
                handoff.last_progress = now  # waiting behind other rooms' writes is not a stall

    def heard(self, peer: str) -> None:
        self._silences.heard(peer)

    def poll(self, now: float) -> None:
        """Gives up silent peers and stalled writes, writes the metadata that is due, and closes finished rooms."""
        self.backoff.advance(now)
        waiting = (handoff.peer for handoff in self.rooms.values() if handoff.status != TransferStatus.FAILED)
        for peer, is_silent in self._silences.poll(now, waiting).items():
            if is_silent:  # it probes us for as long as it waits, and its rooms keep pages from other peers
                self.lose(peer, "{writer} does not hear from {receiver}")
        for (peer, room), handoff in list(self.rooms.items()):
            if not handoff.tasks or handoff.is_computing:
                handoff.last_progress = now
            elif now > handoff.last_progress + WRITE_TIMEOUT:
                self.fail(
                    handoff, handoff.direction.explain(f"no write to {{receiver}} ended in {WRITE_TIMEOUT:.0f} s")
                )
            if handoff.tasks:
                continue
            if handoff.status == TransferStatus.TRANSFERRING and (metadata := handoff.metadata()):
                self._write_metadata(handoff, metadata)
            elif handoff.status == TransferStatus.FAILED:
                del self.rooms[peer, room]
                self._close(peer, RoomClosed(room, complete=False))
            elif handoff.status == TransferStatus.SUCCESS:
                del self.rooms[peer, room]
                handoff.release()
                self._close(peer, handoff.completion())

    def cancel(self, peer: str, room: int, now: float) -> None:
        if now > self._never_closed.get((peer, room), now) + _SURVIVAL_SECONDS:
            self.backoff.note_stranded(peer, self.receivers)
        if handoff := self.rooms.get((peer, room)):
            self.fail(handoff, "it was cancelled")
        else:
            self._close(peer, RoomClosed(room, complete=False))

    def fail(self, handoff: OutgoingHandoff, reason: str, declined: bool = False, is_permanent: bool = False) -> None:
        if handoff.status != TransferStatus.FAILED:
            handoff.status = TransferStatus.FAILED
            # A stalled write must not keep pages from other peers. Whatever it reads later lands in quarantine.
            handoff.release()
            failed = RoomFailed(handoff.order.room, reason, declined=declined, is_permanent=is_permanent)
            self._outbox.append(Send(handoff.peer, failed))

    def lose(self, peer: str, reason: str, exited: bool = False) -> None:
        """Fails all hand-offs to a peer. The reason is for `Direction.explain`."""
        for handoff in self.rooms.values():
            if handoff.peer == peer:
                self.fail(handoff, handoff.direction.explain(reason))
        if exited:
            self._never_closed = {key: since for key, since in self._never_closed.items() if key[0] != peer}

    def _write_metadata(self, handoff: OutgoingHandoff, metadata: Metadata) -> None:
        """Fills the peer's metadata slot. Call it only once every page has landed, from every rank."""
        order = handoff.order
        task = WriteMetadata(
            peer=handoff.peer,
            room=order.room,
            token_count=metadata.token_count,
            cached_tokens=metadata.cached_tokens,
            first_tokens=metadata.first_tokens,
            slot=order.slot,
            checksum_pages=PageSet.joined(handoff.sent) if order.checksum or self._checksum else None,
            tests_link=order.tests_link,
        )
        self._outbox.append(task)
        handoff.tasks += 1

    def _close(self, peer: str, closed: RoomClosed) -> None:
        if (peer, closed.room) not in self._never_closed:
            self._outbox.append(Send(peer, closed))
