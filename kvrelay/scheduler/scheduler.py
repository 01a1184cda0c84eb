"""Continuous batching: each step spends one token budget on the running sequences, then on new ones."""

from bisect import insort
from collections import deque

from kvrelay.kvcache.pool import PagePool
from kvrelay.protocol.events import Outcome
from kvrelay.protocol.extras import Details
from kvrelay.protocol.figures import Counters, Transfers
from kvrelay.scheduler.chores import Part, Todo
from kvrelay.scheduler.limits import Limits
from kvrelay.scheduler.pace import Pace
from kvrelay.scheduler.readings import matchable
from kvrelay.scheduler.sequence import Sequence, precedence
from kvrelay.scheduler.spans import next_span
from kvrelay.scheduler.step import Chores, StepPlan, StepResult
from kvrelay.scheduler.tiers import TierPlan, Tiers


class Scheduler:
    def __init__(self, pool: PagePool, limits: Limits, tiers: TierPlan | None = None) -> None:
        self.pool = pool
        self.limits = limits
        self.counters, self.transfers, self.pace = Counters(), Transfers(), Pace()
        self.tiers = Tiers(tiers, pool, self.pace, self.counters) if tiers else None
        self.waiting: deque[Sequence] = deque()  # to be computed here; they hold nothing yet
        self.running: list[Sequence] = []  # by precedence
        self.retracted: list[Sequence] = []  # for the role to take back and start again
        self.todo = Todo(pool.slots)
        self._in_flight: deque[list[Part]] = deque()

    @property
    def in_flight(self) -> list[Sequence]:
        return [part[0] for launch in self._in_flight for part in launch] + self.todo.copying + self._loading

    @property
    def _loading(self) -> list[Sequence]:
        return list(self.tiers.loading.values()) if self.tiers else []

    def cached_tokens(self, sequence: Sequence) -> int:
        """Of those that it needs, in the pool or in host memory."""
        size = self.pool.page_size
        tokens = self.pool.cached_tokens(sequence.chain(size), matchable(sequence))
        return tokens + len(self.tiers.host_pages(sequence, tokens // size)) * size if self.tiers else tokens

    def flush(self) -> None:
        self.pool.flush()
        if self.tiers:
            self.tiers.flush()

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
        insort(self.waiting, sequence, key=precedence)

    def reservation(self, sequence: Sequence) -> int:
        """In tokens, with room to grow."""
        return min(len(sequence.tokens) + self.limits.reserved_tokens, sequence.max_kv_length)

    def reserve(self, sequence: Sequence, now: float = 0.0, computed_here: bool = True) -> bool:
        """Gives a sequence its cached prefix, pages for the rest and room to grow, or nothing."""
        if sequence.denied_at != self.pool.version:  # matching a long prompt at every step would cost milliseconds
            matched = matchable(sequence) if computed_here else len(sequence.tokens)
            pool, chain, length = self.pool, sequence.chain(self.pool.page_size), self.reservation(sequence)
            if self.tiers and not self.tiers.may_evict(pool.pages_for(length - pool.cached_tokens(chain, matched))):
                return False
            sequence.holding = pool.reserve(chain, matched, length)
        if sequence.holding is None:
            sequence.denied_at = self.pool.version
            return False
        sequence.landed = sequence.planned = sequence.holding.prefix.depth * self.pool.page_size
        sequence.reserved_at = now
        if len(sequence.tokens) == sequence.prompt_length:  # after a retraction it would find its own work
            self.counters.cache_query_tokens += sequence.prompt_length
            self.counters.cache_hit_tokens += sequence.landed
        return True

    def adopt(self, sequence: Sequence, firsts: StepResult) -> None:
        """Runs a reserved sequence whose KV, and next token, were computed elsewhere."""
        sequence.planned = len(sequence.tokens)
        insort(self.running, sequence, key=precedence)
        self._land(sequence, sequence.planned)
        self._accept(sequence, firsts, 0)

    def end(self, sequence: Sequence) -> None:
        """Stops a sequence wherever it is. Its pages come back once nothing pins them."""
        sequence.ended = True
        self.todo.undrawn.pop(sequence, None)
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

    def chores(self) -> Chores | None:
        """What is to be done before the next step."""
        if not (taken := self.todo.take()):
            return None
        self._in_flight.append(taken[1])
        return taken[0]

    def plan(self, now: float = 0.0) -> StepPlan:
        """The next step, which may be empty. The step before it may still be in flight. `chores` come first."""
        if not self._make_room():
            return []
        # Single tokens go first, so that no prompt can crowd a stream out of the step.
        absent = {*self.todo.undrawn, *self._loading}
        running = [s for s in self.running if s not in absent] if absent else self.running
        decoding = [s for s in running if len(s.tokens) - 1 <= s.planned < s.max_kv_length]
        prefilling = deque(s for s in running if s.planned < len(s.tokens) - 1)
        work = [(sequence, 1) for sequence in decoding[: self.limits.step_tokens]]
        budget = self.limits.step_tokens - len(work)
        while budget and (sequence := prefilling.popleft() if prefilling else self._admit(now)):
            work.append((sequence, min(budget, len(sequence.tokens) - sequence.planned)))
            budget -= work[-1][1]
        plan = [
            next_span(sequence, count, index, self.limits, self.todo) for index, (sequence, count) in enumerate(work)
        ]
        if plan:
            self._in_flight.append([(s, s.planned, 1, s not in self.todo.undrawn) for s, _ in work])
        return plan

    def digest(self, result: StepResult) -> list[Sequence]:
        """Books the oldest launch in flight, and returns the sequences that it advanced."""
        advanced, index = [], 0
        for sequence, end, tokens, is_sampled in self._in_flight.popleft():
            if tokens and not sequence.ended:
                self.counters.prompt_tokens_computed += max(0, min(end, sequence.prompt_length) - sequence.landed)
                self._land(sequence, end)
                if is_sampled and end == len(sequence.tokens):
                    self._accept(sequence, result, index)
                elif index in result.details:
                    sequence.details.extend(result.details[index])
                advanced.append(sequence)
            index += tokens
            self.unpin(sequence)
        return advanced

    def _make_room(self) -> bool:
        """Finds a page for each sequence's next token, retracting the youngest when the pool is full."""
        for sequence in self.running:  # retraction shortens the list, but only behind this sequence
            length = min(sequence.planned + 1, sequence.max_kv_length)
            while (holding := sequence.holding) and length > len(holding.pages) * self.pool.page_size:
                if self.pool.grow(holding, length):
                    break
                if self._in_flight or self._loading:
                    return False  # those pin every candidate, and may free pages by themselves
                self._retract(self.running.pop())
        return True

    def _retract(self, sequence: Sequence) -> None:
        self._release(sequence)
        sequence.is_looked_up = False
        self.todo.undrawn.pop(sequence, None)
        sequence.details, sequence.shaped = Details(), 0
        self.retracted.append(sequence)
        self.counters.retractions += 1

    def _admit(self, now: float) -> Sequence | None:
        """The next sequence that can be computed at once. Others pass one whose pages are on their way."""
        tiers = self.tiers
        while not self.retracted:
            sequence = tiers.first_ready(self.waiting, now) if tiers else next(iter(self.waiting), None)
            if sequence is None or not self.reserve(sequence, now):
                break
            self.waiting.remove(sequence)
            sequence.note_cached(sequence.landed)
            insort(self.running, sequence, key=precedence)
            if not (tiers and tiers.load(sequence, now)):
                return sequence
            sequence.pins += 1
        return None

    def _land(self, sequence: Sequence, end: int) -> None:
        assert sequence.holding is not None
        if end - sequence.landed > 1:  # a decoded token's page is shared later, with all the others
            self.pool.share(sequence.holding, end)
        sequence.landed = end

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

    def _fork(self, lead: Sequence, result: StepResult, index: int) -> None:
        """Each sibling shares the prompt's whole pages through the cache, and gets a copy of the last, partial one."""
        assert lead.holding is not None
        self.pool.share(lead.holding, lead.landed)
        lead.forks, lead.siblings = [lead.fork(sibling) for sibling in lead.siblings], []
        for number, fork in enumerate(lead.forks, 1):
            self._accept(fork, result, index + number if lead.sampling.max_new_tokens else index)
            if fork.ended:
                continue
            if not self.reserve(fork, lead.reserved_at):
                self.retracted.append(fork)
                continue
            assert fork.holding is not None
            insort(self.running, fork, key=precedence)
            if 0 < lead.landed - fork.landed < self.pool.page_size:  # after a flush, it may have found less
                self.todo.copy_page(fork.holding.prefix.depth, lead, fork)
                fork.landed = fork.planned = lead.landed

    def _release(self, sequence: Sequence) -> None:
        if sequence.holding is not None:
            self.pool.share(sequence.holding, sequence.landed)
            if self.tiers:
                self.tiers.released(sequence.holding, is_retracted=not sequence.ended)
            self.pool.release(sequence.holding)
            sequence.holding = None
            sequence.landed = sequence.planned = 0
