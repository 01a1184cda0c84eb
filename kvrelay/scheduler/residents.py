"""Where a node's sequences are, and what they hold: from the queue, through a reservation, to the release."""

from bisect import insort
from collections import deque
from collections.abc import Iterable

from kvrelay.kvcache.pool import PagePool
from kvrelay.protocol.events import Outcome
from kvrelay.protocol.extras import Details
from kvrelay.protocol.figures import Counters, Transfers
from kvrelay.scheduler.adapters import Adapters
from kvrelay.scheduler.chores import Todo
from kvrelay.scheduler.duty import Duty
from kvrelay.scheduler.fair_share import FairShare
from kvrelay.scheduler.features import Features
from kvrelay.scheduler.limits import Limits
from kvrelay.scheduler.pace import Pace
from kvrelay.scheduler.readings import matchable
from kvrelay.scheduler.sequence import Sequence, precedence, queue_order
from kvrelay.scheduler.tiers import TierPlan, Tiers


class Residents:
    def __init__(
        self, pool: PagePool, limits: Limits, tiers: TierPlan | None, counters: Counters | None = None
    ) -> None:
        self.pool = pool
        self.limits = limits
        self.counters, self.transfers, self.pace = counters or Counters(), Transfers(), Pace()
        self.tiers = Tiers(tiers, pool, self.pace, self.counters) if tiers else None
        self.waiting: deque[Sequence] = deque()  # to be computed here; they hold nothing yet
        self.running: list[Sequence] = []  # by precedence
        self.retracted: list[Sequence] = []  # for the role to take back and start again
        self.todo, self.features = Todo(pool.slots), Features(limits.media_encoder)
        self.adapters, self.duty = Adapters(), Duty()  # unless the node sets its own
        self.fair_share = FairShare(pool, self.reservation)
        # A sequence can be preempted only once no step uses it, so it is first left out of the next steps.
        self._to_preempt: set[Sequence] = set()  # since the last plan
        self._sitting_out: set[Sequence] = set()  # of the last plan

    @property
    def _loading(self) -> list[Sequence]:
        return list(self.tiers.loading.values()) if self.tiers else []

    def cached_tokens(self, sequence: Sequence) -> int:
        """How many of the sequence's tokens are cached, in the pool or in host memory."""
        size = self.pool.page_size
        tokens = self.pool.cached_tokens(sequence.chain(size), matchable(sequence))
        return tokens + len(self.tiers.host_pages(sequence, tokens // size)) * size if self.tiers else tokens

    def flush(self, clears_storage: bool = True) -> None:
        self.pool.flush()
        self.features.flush()
        if self.tiers:
            self.tiers.flush(clears_storage)

    def copied(self, outcome: Outcome, now: float) -> None:
        assert self.tiers is not None
        if loaded := self.tiers.finish(outcome, now):
            sequence, tokens = loaded
            self.counters.host_hit_tokens += tokens
            self.counters.cache_hit_tokens += tokens * (len(sequence.tokens) == sequence.prompt_length)
            sequence.planned += tokens
            self._land(sequence, sequence.planned)
            sequence.note_cached(sequence.landed)
            self.unpin(sequence)

    def enqueue(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=queue_order)

    def share_fairly(self, allocated: Iterable[Sequence] = (), waiting: Iterable[Sequence] = ()) -> bool:
        """Reorders the queue, given the role's own sequences. Returns whether the role must sort its queue too."""
        is_reordered = self.fair_share.reorder([*self.running, *allocated], [*self.waiting, *waiting])
        if is_reordered:
            self.waiting = deque(sorted(self.waiting, key=queue_order))
        return is_reordered

    def reservation(self, sequence: Sequence) -> int:
        """How many tokens a sequence reserves on admission, with room to grow."""
        return min(len(sequence.tokens) + self.limits.reserved_tokens, sequence.max_kv_length)

    def reserve(self, sequence: Sequence, now: float = 0.0, given: int = 0) -> bool:
        """Allocates a sequence's cached prefix, pages for the rest and room to grow: all, or nothing.

        The KV of the first `given` tokens will not be computed here, but written by a hand-off or a fork.
        """
        while sequence.holding is None:
            if sequence.denied_at != self.pool.version:  # matching a long prompt at every step would cost milliseconds
                matched = len(sequence.tokens) if given else matchable(sequence)
                pool, chain, length = self.pool, sequence.chain(self.pool.page_size), self.reservation(sequence)
                if self.tiers and not self.tiers.may_evict(pool.pages_for(length - pool.cached_tokens(chain, matched))):
                    return False
                sequence.holding = pool.reserve(chain, matched, length, given)
            if sequence.holding is None:
                sequence.denied_at = self.pool.version
                if not self._preempt_for(sequence):
                    return False
        sequence.claim = None
        sequence.landed = sequence.planned = sequence.holding.prefix.depth * self.pool.page_size
        sequence.reserved_at = now
        if len(sequence.tokens) == sequence.prompt_length:  # after a retraction it would find its own work
            self.counters.cache_query_tokens += sequence.prompt_length
            self.counters.cache_hit_tokens += sequence.landed
        return True

    def end(self, sequence: Sequence) -> None:
        """Stops a sequence wherever it is. Its pages come back once nothing pins them."""
        sequence.ended = True
        self.todo.forget(sequence)
        for queue in (self.running, self.waiting, self.retracted):
            if sequence in queue:
                queue.remove(sequence)
                break
        if not sequence.pins:
            self._release(sequence)

    def unpin(self, sequence: Sequence) -> None:
        sequence.pins -= 1
        if sequence.ended and not sequence.pins:
            self._release(sequence)

    def _admit(self, now: float) -> Sequence | None:
        """Admits the next sequence that can be computed at once. One whose pages are still loading is passed over."""
        tiers = self.tiers
        while sequence := tiers.first_ready(self.waiting, now) if tiers else next(iter(self.waiting), None):
            is_preempting = sequence.claim is not None and self._sitting_out
            # Retracted sequences are about to join the queue, and may come before this one.
            if (self.retracted and not is_preempting) or not self.reserve(sequence, now):
                break
            self.waiting.remove(sequence)
            sequence.note_cached(sequence.landed)
            self._run(sequence)
            if not (tiers and tiers.load(sequence, now)):
                return sequence
            sequence.pins += 1
        return None

    def _preempt_for(self, claimant: Sequence) -> bool:
        """Preempts one sequence of a request that has more than its share, if one can go at once."""
        victims = self.fair_share.victims(self.running, claimant)
        if victims and victims[0] in self._sitting_out and not victims[0].pins:
            self._retract(victims[0])
            return True
        self._to_preempt.update(victims)
        return False

    def _run(self, sequence: Sequence) -> None:
        insort(self.running, sequence, key=precedence)

    def _land(self, sequence: Sequence, end: int) -> None:
        assert sequence.holding is not None
        # A decoded token's page is cached later, with all the others.
        self.pool.land(sequence.holding, end, cache=end - sequence.landed > 1)
        sequence.landed = end

    def _retract(self, sequence: Sequence) -> None:
        """Preempts a running sequence: frees its pages, and leaves it for the role to queue again."""
        self.running.remove(sequence)
        self._to_preempt.discard(sequence)
        self._sitting_out.discard(sequence)
        self._release(sequence)
        sequence.is_looked_up, sequence.guesses, sequence.confirmed = False, [], 0
        self.todo.forget(sequence)
        sequence.details, sequence.shaped = Details(), 0
        self.retracted.append(sequence)
        self.counters.retractions += 1

    def _release(self, sequence: Sequence) -> None:
        if sequence.holding is not None:
            self.pool.share(sequence.holding, sequence.landed)
            if self.tiers:
                self.tiers.released(sequence.holding, is_retracted=not sequence.ended)
            self.pool.release(sequence.holding)
            sequence.holding = None
            sequence.landed = sequence.planned = 0
