"""The sequences that hold nothing yet, and where each one's prompt is computed when its turn comes."""

from bisect import insort

from kvrelay.decode_node.handoffs import Handoffs
from kvrelay.decode_node.job import Job
from kvrelay.protocol.directory import NodeRecord
from kvrelay.scheduler.chores import lacks_mask
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Sequence, queue_order


class Queue:
    """The sequences that hold no memory yet. Each in its turn gets a hand-off, or is prefilled on this node."""

    def __init__(self, scheduler: Scheduler, handoffs: Handoffs, local_prefill_below: int | None) -> None:
        self.jobs: list[Job] = []  # by `queue_order`
        self.parked: list[Job] = []  # they wait for a quarantine to end, and hold nobody up
        self.peers: dict[str, NodeRecord] = {}
        self._scheduler, self._handoffs, self._local_prefill_below = scheduler, handoffs, local_prefill_below

    @property
    def sequences(self) -> list[Sequence]:
        return [job.sequence for job in self.jobs + self.parked]

    @property
    def waiting(self) -> list[Sequence]:
        """This queue's sequences, and those that wait in the scheduler for a local prefill."""
        return [*self._scheduler.waiting, *self.sequences]

    def add(self, job: Job) -> None:
        insort(self.jobs, job, key=_order)

    def remove(self, job: Job) -> None:
        for jobs in (self.jobs, self.parked):
            if job in jobs:
                jobs.remove(job)

    def park(self, job: Job) -> None:
        self.remove(job)
        if job.sequence in self._scheduler.waiting:
            self._scheduler.waiting.remove(job.sequence)
        self.parked.append(job)

    def unpark(self) -> None:
        while self.parked:
            self.add(self.parked.pop())

    def advance(self, now: float) -> None:
        """Starts the jobs that can start.

        A job that waits for pages holds up all behind it. One that waits for its prefill node holds up only that node's
        jobs, and one that waits for its grammar holds up none.
        """
        scheduler, awaited, started = self._scheduler, set[str | None](), []
        if scheduler.fair_share.is_due(now):
            in_transfer = (sequence for sequence in self._handoffs.sequences if not sequence.ended)
            if scheduler.share_fairly(in_transfer, (job.sequence for job in self.jobs)):
                self.jobs.sort(key=_order)
        for job in self.jobs:
            sequence, writer = job.sequence, job.prefill
            if writer in awaited or lacks_mask(sequence):
                continue
            if writer is None or not self._worth_a_handoff(job):
                scheduler.enqueue(sequence)
            elif self._is_unusable(writer, job, now):
                scheduler.counters.fallbacks += 1
                job.prefill = None
                scheduler.enqueue(sequence)
            elif writer not in self.peers or not self._handoffs.may_entrust(writer, sequence):
                awaited.add(writer)
                continue
            elif not (self._is_next(sequence) and self._handoffs.open(sequence, writer, now)):
                break
            started.append(job)
        for job in started:
            self.jobs.remove(job)

    def _worth_a_handoff(self, job: Job) -> bool:
        pool, tokens = self._scheduler.pool, job.sequence.tokens
        below = job.local_below if self._local_prefill_below is None else self._local_prefill_below
        if below and job.judged_at != pool.version:
            cached = self._scheduler.cached_tokens(job.sequence)
            if len(tokens) - cached < below:
                return False
            job.judged_at = pool.version
        return True

    def _is_unusable(self, writer: str, job: Job, now: float) -> bool:
        if writer not in self.peers:
            return now >= job.deadline
        if len(job.sequence.tokens) >= self.peers[writer].max_tokens:
            return True
        return self._handoffs.is_stalled(writer, now) and not self._handoffs.may_entrust(writer, job.sequence)

    def _is_next(self, sequence: Sequence) -> bool:
        first = next((other for other in self._scheduler.waiting if not other.is_fetching), None)
        return first is None or queue_order(sequence) < queue_order(first)


def _order(job: Job) -> tuple[float, ...]:
    return queue_order(job.sequence)
