"""Continuous batching: each step spends one token budget on the running sequences, then on new ones."""

from bisect import insort
from collections import deque
from dataclasses import dataclass

from kvrelay.kvcache.pool import PagePool
from kvrelay.protocol.messages import Counters, Transfers
from kvrelay.scheduler.sequence import Sequence, precedence
from kvrelay.scheduler.step import Span, StepPlan, StepResult


@dataclass(frozen=True, slots=True)
class Limits:
    vocab_size: int
    max_tokens: int  # of one sequence, prompt and output together
    step_tokens: int
    reserved_tokens: int  # room to grow, taken with each reservation


class Scheduler:
    def __init__(self, pool: PagePool, limits: Limits) -> None:
        self.pool = pool
        self.limits = limits
        self.counters, self.transfers = Counters(), Transfers()
        self.waiting: deque[Sequence] = deque()  # to be computed here; they hold nothing yet
        self.running: list[Sequence] = []  # by precedence
        self.retracted: list[Sequence] = []  # for the role to take back and start again
        self._in_flight: deque[list[tuple[Sequence, int]]] = deque()  # per step: each sequence and its span's end

    @property
    def in_flight(self) -> list[Sequence]:
        return [sequence for step in self._in_flight for sequence, _ in step]

    def objection(self, tokens: list[int], new_tokens: int) -> str | None:
        """Why a sequence could never run here."""
        if len(tokens) + new_tokens > self.limits.max_tokens:
            return f"{len(tokens)} + {new_tokens} tokens exceed the node's limit of {self.limits.max_tokens}"
        if max(tokens) >= self.limits.vocab_size:
            return f"token id {max(tokens)} is outside the vocabulary of {self.limits.vocab_size}"
        return None

    def enqueue(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=precedence)

    def reservation(self, sequence: Sequence) -> int:
        """In tokens, with room to grow."""
        return min(len(sequence.tokens) + self.limits.reserved_tokens, sequence.max_kv_length)

    def reserve(self, sequence: Sequence, now: float = 0.0) -> bool:
        """Gives a sequence its cached prefix, pages for the rest and room to grow, or nothing."""
        if sequence.denied_at != self.pool.version:  # matching a long prompt at every step would cost milliseconds
            sequence.holding = self.pool.reserve(sequence.tokens, self.reservation(sequence))
        if sequence.holding is None:
            sequence.denied_at = self.pool.version
            return False
        sequence.landed = sequence.planned = sequence.holding.prefix.depth * self.pool.page_size
        sequence.reserved_at = now
        if len(sequence.tokens) == sequence.prompt_length:  # after a retraction it would find its own work
            self.counters.cache_query_tokens += sequence.prompt_length
            self.counters.cache_hit_tokens += sequence.landed
        return True

    def adopt(self, sequence: Sequence, token: int) -> None:
        """Runs a reserved sequence whose KV, and next token, were computed elsewhere."""
        sequence.planned = len(sequence.tokens)
        insort(self.running, sequence, key=precedence)
        self._land(sequence, sequence.planned, token)

    def end(self, sequence: Sequence) -> None:
        """Stops a sequence wherever it is. Its pages come back once nothing pins them."""
        sequence.ended = True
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

    def plan(self, now: float = 0.0) -> StepPlan:
        """The next step, which may be empty. The step before it may still be in flight."""
        if not self._make_room():
            return []
        # Single tokens go first, so that no prompt can crowd a stream out of the step.
        decoding = [s for s in self.running if len(s.tokens) - 1 <= s.planned < s.max_kv_length]
        prefilling = deque(s for s in self.running if s.planned < len(s.tokens) - 1)
        work = [(sequence, 1) for sequence in decoding[: self.limits.step_tokens]]
        budget = self.limits.step_tokens - len(work)
        while budget and (sequence := prefilling.popleft() if prefilling else self._admit(now)):
            work.append((sequence, min(budget, len(sequence.tokens) - sequence.planned)))
            budget -= work[-1][1]
        plan = [self._span(sequence, count, index) for index, (sequence, count) in enumerate(work)]
        if plan:
            self._in_flight.append([(sequence, sequence.planned) for sequence, _ in work])
        return plan

    def digest(self, result: StepResult) -> list[Sequence]:
        """Books the oldest step in flight, and returns the sequences that it advanced."""
        advanced = []
        for (sequence, end), token in zip(self._in_flight.popleft(), result, strict=True):
            if not sequence.ended:
                self.counters.prompt_tokens_computed += max(0, min(end, sequence.prompt_length) - sequence.landed)
                self._land(sequence, end, token)
                advanced.append(sequence)
            self.unpin(sequence)
        return advanced

    def _make_room(self) -> bool:
        """Finds a page for each sequence's next token, retracting the youngest when the pool is full."""
        for sequence in self.running:  # retraction shortens the list, but only behind this sequence
            length = min(sequence.planned + 1, sequence.max_kv_length)
            while (holding := sequence.holding) and length > len(holding.pages) * self.pool.page_size:
                if self.pool.grow(holding, length):
                    break
                if self._in_flight:
                    return False  # those steps pin every candidate, and may free pages by themselves
                youngest = self.running.pop()
                self._release(youngest)
                self.retracted.append(youngest)
                self.counters.retractions += 1
        return True

    def _admit(self, now: float) -> Sequence | None:
        if self.retracted or not self.waiting or not self.reserve(self.waiting[0], now):
            return None
        sequence = self.waiting.popleft()
        sequence.note_cached(sequence.landed)
        insort(self.running, sequence, key=precedence)
        return sequence

    def _span(self, sequence: Sequence, count: int, index: int) -> Span:
        assert sequence.holding is not None
        start = sequence.planned
        tokens = sequence.tokens[start : start + count] or [~sequence.span_index]
        sequence.planned += count
        sequence.span_index = index
        sequence.pins += 1
        return Span(tokens, start, sequence.holding.pages, sequence.sampling)

    def _land(self, sequence: Sequence, end: int, token: int) -> None:
        assert sequence.holding is not None
        if end - sequence.landed > 1:  # a decoded token's page is shared later, with all the others
            self.pool.share(sequence.holding, sequence.tokens, end)
        sequence.landed = end
        if end == len(sequence.tokens):
            sequence.accept(token)
            if sequence.finish:
                self.end(sequence)

    def _release(self, sequence: Sequence) -> None:
        if sequence.holding is not None:
            self.pool.share(sequence.holding, sequence.tokens, sequence.landed)
            self.pool.release(sequence.holding)
            sequence.holding = None
            sequence.landed = sequence.planned = 0
