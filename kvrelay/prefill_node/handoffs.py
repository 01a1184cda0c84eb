"""The rooms that a prefill node writes into, from a job's arrival until its last write is over."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from kvrelay.kvcache.holding import Holding
from kvrelay.protocol.events import NO_PAGES, Action, Firsts, Outcome, PageSet, Push, Seal, Send
from kvrelay.protocol.messages import Prefill, RoomClosed, RoomFailed
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Sequence
from kvrelay.transfer.status import Status

WRITE_TIMEOUT = 60.0  # seconds for which pages that are computed may wait with no write to their peer ending


@dataclass(slots=True)
class Handoff:
    """One room that this node writes into.

    It pins its sequence until it succeeds or fails, and stays until no task runs.
    """

    job: Prefill
    sequence: Sequence
    next_page: int  # the first that has not been pushed
    arrived: float
    last_progress: float
    computed_at: float = 0.0
    status: Status = Status.BOOTSTRAPPING
    tasks: int = 0  # under way


class Handoffs:
    """The KV transfers of a prefill node, each from its job's arrival until its last write is over."""

    def __init__(self, scheduler: Scheduler, checksum: bool, outbox: list[Action]) -> None:
        self.rooms: dict[tuple[str, int], Handoff] = {}  # by decode node and room
        self._scheduler, self._checksum, self._outbox = scheduler, checksum, outbox
        self._never_closed: set[tuple[str, int]] = set()  # rooms with a failed write that may still land

    def pushes(self) -> list[Push]:
        """The pages that the step just planned will fill, by peer. A partial page and the state pages go last."""
        pool = self._scheduler.pool
        parts: defaultdict[str, list[tuple[int, PageSet, PageSet]]] = defaultdict(list)
        for sequence in self._scheduler.running:
            handoff = self.rooms[sequence.client, sequence.room]
            job, start, is_last = handoff.job, handoff.next_page, sequence.planned == sequence.prompt_length
            end = pool.pages_for(sequence.planned) if is_last else sequence.planned // pool.page_size
            if sequence.holding and end > start:
                tail = job.tail if is_last else {}
                destination = job.pages[start - job.first_page : end - job.first_page], [*tail.values()]
                theirs = PageSet(*(np.array(pages, np.int32) for pages in destination))
                parts[sequence.client].append((job.room, _pages(sequence.holding, slice(start, end), tail), theirs))
                handoff.status, handoff.next_page, handoff.tasks = Status.TRANSFERRING, end, handoff.tasks + 1
        columns = {peer: zip(*each, strict=True) for peer, each in parts.items()}
        return [
            Push(peer, list(rooms), PageSet.joined(sources), PageSet.joined(destinations))
            for peer, (rooms, sources, destinations) in columns.items()
        ]

    def book(self, task: Push | Seal, outcome: Outcome, now: float) -> None:
        for room in task.rooms if isinstance(task, Push) else [task.room]:
            handoff = self.rooms[task.peer, room]
            handoff.tasks -= outcome.over
            if outcome.error:
                self.fail(handoff, outcome.error)
            if outcome.may_still_land:
                self._never_closed.add((task.peer, room))
            if isinstance(task, Seal) and handoff.status != Status.FAILED:
                handoff.status = Status.SUCCESS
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
            if handoff.status == Status.TRANSFERRING and sequence.finish:
                self._seal(handoff)
            elif handoff.status == Status.FAILED:
                del self.rooms[peer, room]
                self._close(peer, RoomClosed(room, complete=False))
            elif handoff.status == Status.SUCCESS:
                del self.rooms[peer, room]
                self._scheduler.unpin(sequence)
                start = sequence.reserved_at
                self._close(peer, RoomClosed(room, True, start - handoff.arrived, handoff.computed_at - start))

    def cancel(self, peer: str, room: int) -> None:
        if handoff := self.rooms.get((peer, room)):
            self.fail(handoff, "it was cancelled")
        else:
            self._close(peer, RoomClosed(room, complete=False))

    def fail(self, handoff: Handoff, reason: str, declined: bool = False, hopeless: bool = False) -> None:
        if handoff.status != Status.FAILED:
            handoff.status = Status.FAILED
            self._scheduler.end(handoff.sequence)
            # A stalled write must not keep pages from other peers. Whatever it reads later lands in quarantine.
            self._scheduler.unpin(handoff.sequence)
            self._outbox.append(Send(handoff.sequence.client, RoomFailed(handoff.job.room, reason, declined, hopeless)))

    def lose(self, peer: str, reason: str, exited: bool = False) -> None:
        """Fails all hand-offs to a decode node."""
        for handoff in self.rooms.values():
            if handoff.sequence.client == peer:
                self.fail(handoff, reason)
        if exited:
            self._never_closed = {key for key in self._never_closed if key[0] != peer}

    def _seal(self, handoff: Handoff) -> None:
        """Fills the decode node's metadata slot. Call it only once every page has landed, from every rank."""
        job, sequence, holding = handoff.job, handoff.sequence, handoff.sequence.holding
        assert holding is not None
        sent = _pages(holding, slice(job.first_page, handoff.next_page), job.tail)
        summed = sent if job.checksum or self._checksum else None
        choices = [sequence, *sequence.forks]
        rows = [choice.details.output for choice in choices if choice.details.output]
        metadata = sequence.landed, sequence.cached_tokens, Firsts([choice.tokens[-1] for choice in choices], rows)
        self._outbox.append(Seal(sequence.client, job.room, *metadata, job.slot, summed, job.tests_link))
        handoff.tasks += 1

    def _close(self, peer: str, closed: RoomClosed) -> None:
        if (peer, closed.room) not in self._never_closed:
            self._outbox.append(Send(peer, closed))


def _pages(holding: Holding, main: slice, tail: dict[int, int]) -> PageSet:
    return PageSet(holding.pages[main], holding.tail.table[[*tail]] if holding.tail else NO_PAGES)
