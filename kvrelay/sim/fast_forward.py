"""Fast-forwarding: the simulator times the steps in which nothing is decided, without scheduling each of them."""

from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.step import StepPlan

_MAX_SKIPPED_STEPS = 64  # their pages are allocated in advance


class FastForwardScheduler(Scheduler):
    """A scheduler that can skip steps in which nothing is decided, which is nearly all of them.

    While the two steps in flight give the same sequences the same number of tokens, and no sequence can join or leave,
    it would plan that step again and again. The device still counts each one's time, but the loop does not run.
    This holds only for sequences that use plain sampling and end by length.
    """

    _skipped_seconds = 0.0  # the loop counts these into the next step that ends

    def note_step(self, plan: StepPlan, seconds: float) -> None:
        super().note_step(plan, seconds - self._skipped_seconds)
        self._skipped_seconds = 0.0

    def skippable_steps(self) -> int:
        """How many steps may be skipped from here, unless an event arrives."""
        if len(self._in_flight) != 2 or self.retracted:
            return 0
        first, second = self._in_flight
        if not len(first) == len(second) == len(self.running):
            return 0
        steps, rows = _MAX_SKIPPED_STEPS, 0
        limits = self.limits
        chunks_vary = self.itl_target or (limits.spread_steps > 1 and limits.step_tokens > limits.spare_rows)
        for (sequence, end, *_), (other, next_end, *_) in zip(first, second, strict=True):
            length = next_end - end
            if sequence is not other or length != end - sequence.num_computed:
                return 0
            if chunks_vary and len(sequence.tokens) > next_end:
                return 0
            # A step that brings a first token is never skipped.
            goal = sequence.max_kv_length if len(sequence.tokens) > sequence.prompt_length else 0
            goal = goal if next_end > len(sequence.tokens) else len(sequence.tokens)
            steps, rows = min(steps, (goal - next_end) // length), rows + length
        is_full = rows == self.limits.step_tokens
        none_can_join = is_full or not self.waiting or self.waiting[0].denied_at == self.pool.version
        return steps if steps > 0 and none_can_join and self._has_pages_for(steps) else 0

    def skip(self, sampled: range, seconds: float) -> None:
        """Advances as if a step had been run for each of the `sampled` tokens. They are sent with the next step's."""
        steps = len(sampled)
        self._skipped_seconds += seconds
        self._spreader.step += steps
        first, second = self._in_flight
        for index, (sequence, end, count, is_sampled) in enumerate(first):
            tokens = steps * (end - sequence.num_computed)
            if sequence.num_scheduled > len(sequence.tokens):
                sequence.tokens += sampled
                sequence.num_computed += steps
            else:
                self.counters.prompt_tokens_computed += max(
                    0, min(tokens, sequence.prompt_length - sequence.num_computed)
                )
                self._mark_computed(sequence, sequence.num_computed + tokens)
            sequence.num_scheduled += tokens
            first[index] = sequence, end + tokens, count, is_sampled
            second[index] = sequence, sequence.num_scheduled, count, is_sampled

    def _has_pages_for(self, steps: int) -> bool:
        pool = self.pool
        return all(
            sequence.num_scheduled + steps <= len(allocation.pages) * pool.page_size
            or sequence.num_scheduled <= len(sequence.tokens)
            or pool.grow(allocation, sequence.num_scheduled + steps)
            for sequence in self.running
            if (allocation := sequence.allocation)
        )
