"""The sending side of a hand-off: pages are pushed as they are computed, and the metadata slot is written last."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from kvrelay.kvcache.pool import KvAllocation
from kvrelay.protocol.events import (
    FirstTokens,
    PushPages,
    RoleAction,
    Send,
    TaskOutcome,
    TransferStatus,
    WriteMetadata,
)
from kvrelay.protocol.messages import Prefill, RoomClosed, RoomFailed
from kvrelay.protocol.pages import PageSet
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Sequence

WRITE_TIMEOUT = 60.0  # seconds for which pages that are computed may wait with no write to their peer ending


@dataclass(slots=True)
class OutgoingHandoff:
    """One room that this node writes into.

    It pins its sequence until it succeeds or fails, and stays until no task runs.
    """

    job: Prefill
    sequence: Sequence
    next_page: int  # the first that has not been pushed
    arrived: float
    last_progress: float
    computed_at: float = 0.0
    status: TransferStatus = TransferStatus.BOOTSTRAPPING
    tasks: int = 0  # under way
    # The pages of each push. The sequence itself moves on to any cached pages that have the same tokens.
    sent: list[PageSet] = field(default_factory=list)


class OutgoingHandoffs:
    """The KV transfers of a prefill node, each from its job's arrival until its last write is over."""

    def __init__(self, scheduler: Scheduler, checksum: bool, outbox: list[RoleAction]) -> None:
        self.rooms: dict[tuple[str, int], OutgoingHandoff] = {}  # by decode node and room
        self._scheduler, self._checksum, self._outbox = scheduler, checksum, outbox
        self._never_closed: set[tuple[str, int]] = set()  # rooms with a failed write that may still land

    def pushes(self) -> list[PushPages]:
        """The pages that the step just planned will fill, by peer. A partial page and the state pages go last."""
        pool, loading = self._scheduler.pool, self._scheduler.loading
        parts: defaultdict[str, list[tuple[int, PageSet, PageSet]]] = defaultdict(list)
        for sequence in self._scheduler.running:
            handoff = self.rooms[sequence.client, sequence.room]
            job, start, is_last = handoff.job, handoff.next_page, sequence.num_scheduled == sequence.prompt_length
            end = pool.pages_for(sequence.num_scheduled) if is_last else sequence.num_scheduled // pool.page_size
            if sequence.allocation and end > start and sequence not in loading:  # a failed load takes its pages away
                states = [job.state_pages_of(number) if is_last else {} for number in range(len(pool.state_pools))]
                source = _pages(sequence.allocation, slice(start, end), states)
                destination = PageSet(
                    main=np.array(job.pages[start - job.first_page : end - job.first_page], np.int32),
                    states=tuple(np.array([*pages.values()], np.int32) for pages in states),
                )
                handoff.sent.append(source)
                parts[sequence.client].append((job.room, source, destination))
                handoff.status, handoff.next_page, handoff.tasks = TransferStatus.TRANSFERRING, end, handoff.tasks + 1
        columns = {peer: zip(*each, strict=True) for peer, each in parts.items()}
        return [
            PushPages(peer, list(rooms), PageSet.joined(sources), PageSet.joined(destinations))
            for peer, (rooms, sources, destinations) in columns.items()
        ]

    def finish_task(self, task: PushPages | WriteMetadata, outcome: TaskOutcome, now: float) -> None:
        for room in task.rooms if isinstance(task, PushPages) else [task.room]:
            handoff = self.rooms[task.peer, room]
            handoff.tasks -= outcome.over
            if outcome.error:
                self.fail(handoff, outcome.error)
            if outcome.may_still_land:
                self._never_closed.add((task.peer, room))
            if isinstance(task, WriteMetadata) and handoff.status != TransferStatus.FAILED:
                handoff.status = TransferStatus.SUCCESS
        for handoff in self.rooms.values():
            if handoff.tasks and handoff.sequence.client == task.peer:
                handoff.last_progress = now  # waiting behind other rooms' writes is not a stall

    def poll(self, now: float) -> None:
        """Times out stalled writes, writes the metadata of finished prompts, and closes the rooms that are done."""
        for (peer, room), handoff in list(self.rooms.items()):
            sequence = handoff.sequence
            if not handoff.tasks or not sequence.ended:
                handoff.last_progress = now  # it waits for our own device, if for anything
            elif now > handoff.last_progress + WRITE_TIMEOUT:
                self.fail(handoff, f"no write to the decode node ended in {WRITE_TIMEOUT:.0f} s")
            if handoff.tasks:
                continue
            if handoff.status == TransferStatus.TRANSFERRING and sequence.finish:
                self._write_metadata(handoff)
            elif handoff.status == TransferStatus.FAILED:
                del self.rooms[peer, room]
                self._close(peer, RoomClosed(room, complete=False))
            elif handoff.status == TransferStatus.SUCCESS:
                del self.rooms[peer, room]
                self._scheduler.unpin(sequence)
                start = sequence.reserved_at
                queued, computing = start - handoff.arrived, handoff.computed_at - start
                self._close(peer, RoomClosed(room, complete=True, queued=queued, computing=computing))

    def cancel(self, peer: str, room: int) -> None:
        if handoff := self.rooms.get((peer, room)):
            self.fail(handoff, "it was cancelled")
        else:
            self._close(peer, RoomClosed(room, complete=False))

    def fail(self, handoff: OutgoingHandoff, reason: str, declined: bool = False, is_permanent: bool = False) -> None:
        if handoff.status != TransferStatus.FAILED:
            handoff.status = TransferStatus.FAILED
            self._scheduler.end(handoff.sequence)
            # A stalled write must not keep pages from other peers. Whatever it reads later lands in quarantine.
            self._scheduler.unpin(handoff.sequence)
            failed = RoomFailed(handoff.job.room, reason, declined=declined, is_permanent=is_permanent)
            self._outbox.append(Send(handoff.sequence.client, failed))

    def lose(self, peer: str, reason: str, exited: bool = False) -> None:
        """Fails all hand-offs to a decode node."""
        for handoff in self.rooms.values():
            if handoff.sequence.client == peer:
                self.fail(handoff, reason)
        if exited:
            self._never_closed = {key for key in self._never_closed if key[0] != peer}

    def _write_metadata(self, handoff: OutgoingHandoff) -> None:
        """Fills the decode node's metadata slot. Call it only once every page has landed, from every rank."""
        job, sequence = handoff.job, handoff.sequence
        choices = [sequence, *sequence.forks]
        rows = [choice.aux_outputs.output for choice in choices if choice.aux_outputs.output]
        task = WriteMetadata(
            peer=sequence.client,
            room=job.room,
            token_count=sequence.num_computed,
            cached_tokens=sequence.cached_tokens,
            first_tokens=FirstTokens([choice.tokens[-1] for choice in choices], rows),
            slot=job.slot,
            checksum_pages=PageSet.joined(handoff.sent) if job.checksum or self._checksum else None,
            tests_link=job.tests_link,
        )
        self._outbox.append(task)
        handoff.tasks += 1

    def _close(self, peer: str, closed: RoomClosed) -> None:
        if (peer, closed.room) not in self._never_closed:
            self._outbox.append(Send(peer, closed))


def _pages(allocation: KvAllocation, main: slice, states: list[dict[int, int]]) -> PageSet:
    """A sequence's own pages for a slice of the main pool, and for the keys of `states` in each state pool."""
    pairs = zip(allocation.states, states, strict=True)
    in_states = tuple(np.array([*map(state.page_at, indices)], np.int32) for state, indices in pairs)
    return PageSet(allocation.pages[main], in_states)
