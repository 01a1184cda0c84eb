"""Continuous batching: each step spends one token budget on the running sequences, then on new ones."""

from collections import deque

from kvrelay.kvcache.pool import PagePool
from kvrelay.protocol.figures import Counters
from kvrelay.scheduler.chores import Part
from kvrelay.scheduler.features import encoding_cost
from kvrelay.scheduler.guessing import guess_spans
from kvrelay.scheduler.limits import Limits
from kvrelay.scheduler.residents import Residents
from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.spans import next_span
from kvrelay.scheduler.step import Chores, StepPlan, StepResult
from kvrelay.scheduler.tiers import TierPlan


class Scheduler(Residents):
    def __init__(
        self, pool: PagePool, limits: Limits, tiers: TierPlan | None = None, counters: Counters | None = None
    ) -> None:
        super().__init__(pool, limits, tiers, counters)
        self._in_flight: deque[list[Part]] = deque()

    @property
    def in_flight(self) -> list[Sequence]:
        return [part[0] for launch in self._in_flight for part in launch] + self.todo.copying + self._loading

    def adopt(self, sequence: Sequence, firsts: StepResult) -> None:
        """Runs a reserved sequence whose KV, and next token, were computed elsewhere."""
        sequence.planned = len(sequence.tokens)
        self._run(sequence)
        self._land(sequence, sequence.planned)
        self._accept(sequence, firsts, 0)

    def chores(self) -> Chores | None:
        """The deferred samples and page copies to launch before the next step, if there are any."""
        if not (taken := self.todo.take()):
            return None
        self._in_flight.append(taken[1])
        return taken[0]

    def plan(self, now: float = 0.0) -> StepPlan:
        """Schedules the next step, which may be empty, while the step before it may still be in flight.

        Call `plan_inter_step_ops` first.
        """
        if (self._in_flight and self._waits_for_speculation()) or not self._make_room():
            return []
        # Decodes go first, so that no prompt can crowd them out. Prompts get the rest of the budget, in chunks.
        self._sitting_out, self._to_preempt = self._to_preempt, set()
        absent = {*self.todo.undrawn, *self._loading, *self.todo.forking, *self._sitting_out}
        running = [s for s in self.running if s not in absent] if absent else self.running
        decoding = [s for s in running if len(s.tokens) - 1 <= s.planned < s.max_kv_length]
        prefilling = deque(s for s in running if s.planned < len(s.tokens) - 1)
        work = [(sequence, 1) for sequence in decoding[: self.limits.step_tokens]]
        budget = self.limits.step_tokens - len(work)
        while budget and (sequence := prefilling.popleft() if prefilling else self._admit(now)):
            work.append((sequence, min(budget, len(sequence.tokens) - sequence.planned)))
            budget = max(0, budget - work[-1][1] - encoding_cost(*work[-1]))
        # Only the decodes that were counted: one just admitted may need a single token too, but the engine has no rows.
        speculating = decoding if not self._in_flight and self._should_speculate(len(decoding)) else []
        return self._launch(work, set(speculating), budget)

    def digest(self, result: StepResult) -> list[Sequence]:
        """Applies the result of the oldest launch in flight, and returns the sequences that it advanced."""
        advanced, index = [], 0
        for sequence, end, tokens, is_sampled in self._in_flight.popleft():
            if tokens and not sequence.ended and index in result.errors:  # its new KV is not to be cached
                self._accept(sequence, result, index)
                advanced.append(sequence)
            elif tokens and not sequence.ended:
                self.counters.prompt_tokens_computed += max(0, min(end, sequence.prompt_length) - sequence.landed)
                self._land(sequence, end)
                if sequence.guesses and result.drafted:
                    sequence.guesses = result.drafted[index + 1 : index + tokens]
                if is_sampled and end == len(sequence.tokens):
                    self._accept(sequence, result, index)
                    if sequence.guesses:
                        self._accept_drafts(sequence, result, range(index + 1, index + tokens))
                elif index in result.details:
                    sequence.details.extend(result.details[index])
                advanced.append(sequence)
            index += tokens
            self.unpin(sequence)
        return advanced

    def _should_speculate(self, streams: int) -> bool:
        return self.limits.guessing is not None and 0 < streams <= self.limits.guessing.batch

    def _waits_for_speculation(self) -> bool:
        """Whether steps must not overlap: a draft needs the tokens before it, and the next step which were accepted."""
        if self.limits.guessing is None:
            return False
        streams = sum(len(s.tokens) - 1 <= s.planned < s.max_kv_length for s in self.running)
        return self._should_speculate(streams) or any(part[0].guesses for parts in self._in_flight for part in parts)

    def _launch(self, work: list[tuple[Sequence, int]], speculating: set[Sequence], draft_budget: int) -> StepPlan:
        plan, entries = StepPlan(), list[Part]()
        for sequence, count in work:
            index = len(plan)
            plan.append(next_span(sequence, count, index, self.limits, self.pool, self.todo))
            if sequence.extras and sequence.extras.media:
                plan[-1].media = self.features.excerpts(sequence.extras, plan[-1].start, sequence.planned)
            if draft_budget and sequence in speculating:
                plan += guess_spans(sequence, plan[-1], index, draft_budget, self.pool, self.limits)
                draft_budget -= len(sequence.guesses)
            entries.append((sequence, sequence.planned, len(plan) - index, sequence not in self.todo.undrawn))
        if plan:
            self._in_flight.append(entries)
        return plan

    def _make_room(self) -> bool:
        """Finds a page for each sequence's next token, preempting sequences when the pool is full."""
        for sequence in list(self.running):
            length = min(sequence.planned + 1, sequence.max_kv_length)
            while (holding := sequence.holding) and length > len(holding.pages) * self.pool.page_size:
                if self.pool.grow(holding, length):
                    break
                if self._in_flight or self._loading:
                    return False  # those pin every candidate, and may free pages by themselves
                self._retract(self.fair_share.first_to_retract(self.running))
        return True

    def _accept(self, sequence: Sequence, result: StepResult, index: int) -> None:
        if index in result.errors:
            sequence.error = result.errors[index]
            self.end(sequence)
            return
        if sequence.siblings:
            self._fork(sequence, result, index)
        if index in result.details:
            sequence.details.extend(result.details[index])
        sequence.accept(result.tokens[index])
        if sequence.finish:
            self.end(sequence)

    def _accept_drafts(self, sequence: Sequence, result: StepResult, samples: range) -> None:
        """Takes the samples behind accepted draft tokens.

        Without `samples` the logits were saved for deferred sampling.
        """
        indices = iter(samples)
        while sequence.confirm_guess():
            self._land(sequence, sequence.planned)
            if (index := next(indices, None)) is None:
                self.todo.undrawn[sequence] = None
                return
            self._accept(sequence, result, index)

    def _fork(self, lead: Sequence, result: StepResult, index: int) -> None:
        """Splits off the other choices. Each shares the prompt's whole pages through the cache, and copies the rest."""
        assert lead.holding is not None
        self.pool.share(lead.holding, lead.landed)
        self.todo.forking.discard(lead)
        lead.forks, lead.siblings = [lead.fork(sibling) for sibling in lead.siblings], []
        for number, fork in enumerate(lead.forks, 1):
            self._accept(fork, result, index + number if lead.sampling.max_new_tokens else index)
            if fork.ended:
                continue
            if not self.reserve(fork, lead.reserved_at, given=lead.landed):
                self.retracted.append(fork)
                continue
            self._run(fork)
            self.todo.copy_pages(
                range(fork.landed // self.pool.page_size, self.pool.pages_for(lead.landed)), lead, fork
            )
            fork.landed = fork.planned = lead.landed
