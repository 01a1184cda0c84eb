"""Lets a node pass over steps in which nothing is decided, which is nearly all of them.

While the two steps in flight give the same sequences the same number of tokens, and nothing could join or leave, the
scheduler would plan that step again and again. The device still counts each one's time, but the loop is not turned.
"""

from kvrelay.kvcache.pool import PagePool
from kvrelay.scheduler.limits import Limits
from kvrelay.scheduler.pace import Pace
from kvrelay.scheduler.scheduler import Scheduler

_LONGEST = 64  # their pages are allocated in advance


class _StridingPace(Pace):
    skipped_seconds = 0.0  # the loop counts these into the next step that ends

    def note_step(self, tokens: int, spans: int, seconds: float) -> None:
        super().note_step(tokens, spans, seconds - self.skipped_seconds)
        self.skipped_seconds = 0.0


class StridingScheduler(Scheduler):
    """A scheduler that can skip steps in which nothing is decided, which is nearly all of them.

    While the two steps in flight give the same sequences the same number of tokens, and no sequence can join or leave,
    it would plan that step again and again. The device still counts each one's time, but the loop does not run.
    This holds only for sequences that use plain sampling and end by length.
    """

    pace: _StridingPace

    def __init__(self, pool: PagePool, limits: Limits) -> None:
        super().__init__(pool, limits)
        self.pace = _StridingPace()

    def repeats(self) -> int:
        """How many steps may be skipped from here, unless an event arrives."""
        if len(self._in_flight) != 2 or self.retracted:
            return 0
        first, second = self._in_flight
        if not len(first) == len(second) == len(self.running):
            return 0
        steps, rows = _LONGEST, 0
        for (sequence, end, *_), (other, next_end, *_) in zip(first, second, strict=True):
            length = next_end - end
            if sequence is not other or length != end - sequence.landed:
                return 0
            # A step that brings a first token is never skipped.
            goal = sequence.max_kv_length if len(sequence.tokens) > sequence.prompt_length else 0
            goal = goal if next_end > len(sequence.tokens) else len(sequence.tokens)
            steps, rows = min(steps, (goal - next_end) // length), rows + length
        is_full = rows == self.limits.step_tokens
        none_can_join = is_full or not self.waiting or self.waiting[0].denied_at == self.pool.version
        return steps if steps > 0 and none_can_join and self._has_pages_for(steps) else 0

    def skip(self, steps: int, seconds: float) -> None:
        """Advances as if `steps` had been scheduled and processed. Their tokens are sent with the next step's."""
        self.pace.skipped_seconds += seconds
        first, second = self._in_flight
        for index, (sequence, end, count, is_sampled) in enumerate(first):
            tokens = steps * (end - sequence.landed)
            if sequence.planned > len(sequence.tokens):
                sequence.tokens += [0] * steps
                sequence.landed += steps
            else:
                self.counters.prompt_tokens_computed += max(0, min(tokens, sequence.prompt_length - sequence.landed))
                self._land(sequence, sequence.landed + tokens)
            sequence.planned += tokens
            first[index] = sequence, end + tokens, count, is_sampled
            second[index] = sequence, sequence.planned, count, is_sampled

    def _has_pages_for(self, steps: int) -> bool:
        pool = self.pool
        return all(
            sequence.planned + steps <= len(holding.pages) * pool.page_size
            or sequence.planned <= len(sequence.tokens)
            or pool.grow(holding, sequence.planned + steps)
            for sequence in self.running
            if (holding := sequence.holding)
        )
