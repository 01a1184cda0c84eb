"""A decode node's queue: each sequence waits there until its pages can be preallocated for a hand-off."""

from bisect import insort
from dataclasses import dataclass

from kvrelay.handoff.config import HandoffConfig
from kvrelay.handoff.handoffs import Handoffs
from kvrelay.handoff.quarantine import Refusal
from kvrelay.protocol.events import ComputeMask, GrammarHandle, MaskReady
from kvrelay.protocol.messages import RefusalStatus, Sibling
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Sequence, matchable_tokens, queue_order

_PARKING_SECONDS = 1.0


@dataclass(frozen=True, slots=True, kw_only=True)
class DecodeConfig(HandoffConfig):
    """A decode node's settings."""

    capacity: int  # sequences, running and waiting
    local_prefill_below: int | None  # uncached tokens; None leaves it to the costs that the router has worked out
    move_after: float = float("inf")  # for tests: tokens after which a sequence is handed back


@dataclass(eq=False, slots=True)
class DecodeJob:
    """What a decode node knows of a sequence beyond what the scheduler does."""

    sequence: Sequence
    prefill: str | None
    arrived: float
    deadline: float  # for the prefill node to show up in the directory
    reported: int  # how many of the sequence's tokens the router has
    local_below: int = 0  # uncached tokens, by the router's costs
    judged_at: int = -1  # the pool's version when it was last found worth a hand-off
    loader: Sequence | None = None  # an ended copy, which has loaded its prefix from host memory, or is doing so
    grammar_handle: GrammarHandle | None = None
    grammar_position: int = 0  # how many of the sequence's tokens its grammar has consumed
    awaited_mask: ComputeMask | None = None  # one at a time
    is_compiled: bool = False  # its grammar has given a mask

    def forked(self, fork: Sequence) -> "DecodeJob":
        return DecodeJob(fork, self.prefill, self.arrived, self.deadline, fork.prompt_length)

    def mask_order(self, now: float) -> ComputeMask | None:
        """Asks for the next grammar mask, and for those after each draft token, once these are known.

        A new handle first consumes the output so far, so a grammar survives a move.
        """
        sequence, options, draft = self.sequence, self.sequence.options, self.sequence.draft
        if (
            not (options and options.grammar and sequence.lacks_mask)
            or self.awaited_mask
            or (draft and not draft.is_known)
        ):
            return None
        if self.grammar_handle is None:
            self.grammar_handle = GrammarHandle(
                options.grammar, sequence.sampling.stop_ids, sequence.request, sequence.priority
            )
        seen = max(self.grammar_position, options.output_start)
        self.grammar_position, sequence.mask, sequence.mask_asked_at = len(sequence.tokens), None, now
        ahead = tuple(draft.tokens) if draft else ()
        self.awaited_mask = ComputeMask(sequence.room, self.grammar_handle, sequence.tokens[seen:], ahead)
        return self.awaited_mask

    def take_masks(self, ready: MaskReady) -> None:
        order, self.awaited_mask = self.awaited_mask, None
        self.sequence.mask, self.is_compiled = ready.mask, True
        if order and (draft := self.sequence.draft) and tuple(draft.tokens) == order.draft:
            draft.masks = list(ready.draft_masks)


class PreallocQueue:
    """The sequences that hold no memory yet. Each in its turn gets a hand-off, or is prefilled on this node."""

    def __init__(self, scheduler: Scheduler, handoffs: Handoffs, local_prefill_below: int | None) -> None:
        self.jobs: list[DecodeJob] = []  # by `queue_order`
        self.parked: list[DecodeJob] = []  # they wait for a quarantine to end, and hold nobody up
        self._peers, self._incoming = handoffs.peers, handoffs.incoming
        self._scheduler, self._handoffs, self._local_prefill_below = scheduler, handoffs, local_prefill_below

    @property
    def sequences(self) -> list[Sequence]:
        return [job.sequence for job in self.jobs + self.parked]

    @property
    def waiting(self) -> list[Sequence]:
        """This queue's sequences, and those that wait in the scheduler for a local prefill."""
        return [*self._scheduler.waiting, *self.sequences]

    def add(self, job: DecodeJob) -> None:
        self._scheduler.fair_share.note_queued(job.sequence)
        insort(self.jobs, job, key=_order)

    def remove(self, job: DecodeJob) -> None:
        for jobs in (self.jobs, self.parked):
            if job in jobs:
                jobs.remove(job)

    def review(self, jobs: dict[int, DecodeJob], now: float) -> list[Refusal]:
        """Returns the sequences to refuse.

        A sequence that needs quarantined pages is parked for a moment, and then refused, as another node may be free.
        """
        while self.parked:
            self.add(self.parked.pop())
        refusals = []
        for refusal in self._handoffs.quarantine.review(self.waiting, now):
            job = None if refusal.sequence.is_for_peer else jobs[refusal.sequence.room]
            if job and refusal.status == RefusalStatus.QUARANTINED and now <= job.arrived + _PARKING_SECONDS:
                self._park(job)
            else:
                refusals.append(refusal)
        return refusals

    def advance(self, now: float) -> None:
        """Starts the jobs that can start.

        A job that waits for pages holds up all behind it. One that waits for its prefill node holds up only that node's
        jobs, and one that waits for its grammar or for host memory holds up none.
        """
        scheduler, awaited, started = self._scheduler, set[str | None](), []
        queued = (job.sequence for job in self.jobs)
        if scheduler.fair_share.is_due(now) and scheduler.share_fairly(self._incoming.awaiting, queued):
            self.jobs.sort(key=_order)
        for job in self.jobs:
            sequence, writer = job.sequence, job.prefill
            if writer in awaited or sequence.lacks_mask:
                continue
            if writer is None or not self._worth_a_handoff(job):
                scheduler.enqueue(sequence)
            elif self._is_unusable(writer, job, now):
                scheduler.counters.fallbacks += 1
                job.prefill = None
                scheduler.enqueue(sequence)
            elif writer not in self._peers or not self._incoming.may_entrust(writer, sequence):
                awaited.add(writer)
                continue
            elif not self._is_next(sequence):
                break
            elif self._awaits_host_cache(job, now):
                continue
            elif not self._handoffs.request_prompt(sequence, writer, now):
                break
            started.append(job)
        for job in started:
            self.jobs.remove(job)

    def _park(self, job: DecodeJob) -> None:
        self.remove(job)
        if job.sequence in self._scheduler.waiting:
            self._scheduler.waiting.remove(job.sequence)
        self.parked.append(job)

    def _worth_a_handoff(self, job: DecodeJob) -> bool:
        pool, tokens = self._scheduler.pool, job.sequence.tokens
        below = job.local_below if self._local_prefill_below is None else self._local_prefill_below
        if below and job.judged_at != pool.version:
            cached = self._scheduler.cached_tokens(job.sequence)
            if len(tokens) - cached < below:
                return False
            job.judged_at = pool.version
        return True

    def _awaits_host_cache(self, job: DecodeJob, now: float) -> bool:
        """Loads a prompt's prefix from host memory into the prefix cache, from where a prefill node can fetch it.

        Only a fixed rule needs this. By the costs, such a prompt stays here if that is quicker than computing it again.
        """
        scheduler, sequence, pool = self._scheduler, job.sequence, self._scheduler.pool
        may_load = scheduler.tiers and self._handoffs.config.fetches and self._local_prefill_below is not None
        if may_load and not job.loader and sequence.denied_at != pool.version:
            in_pool = pool.cached_tokens(sequence.chain(pool.page_size), matchable_tokens(sequence))
            if scheduler.cached_tokens(sequence) > in_pool:
                loader = sequence.fork(Sibling(sequence.room, seed=0))
                loader.prompt_length = 0  # so that it counts as no lookup
                if scheduler.reserve(loader, now):
                    job.loader = loader
                    scheduler.end(loader)  # the load pins it
        return bool(job.loader and job.loader.pins)

    def _is_unusable(self, writer: str, job: DecodeJob, now: float) -> bool:
        if writer not in self._peers:
            return now >= job.deadline
        if len(job.sequence.tokens) >= self._peers[writer].max_tokens:
            return True
        return self._incoming.is_stalled(writer, now) and not self._incoming.may_entrust(writer, job.sequence)

    def _is_next(self, sequence: Sequence) -> bool:
        first = next((other for other in self._scheduler.waiting if not other.is_fetching), None)
        return first is None or queue_order(sequence) < queue_order(first)


def _order(job: DecodeJob) -> tuple[float, ...]:
    return queue_order(job.sequence)
