"""Puts a sequence's next tokens into a step."""

from kvrelay.kvcache.pool import PagePool
from kvrelay.scheduler.chores import Todo, is_drawn
from kvrelay.scheduler.limits import Limits
from kvrelay.scheduler.readings import reading
from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.step import Span


def next_span(sequence: Sequence, count: int, index: int, limits: Limits, pool: PagePool, todo: Todo) -> Span:
    """Schedules a sequence's next `count` tokens as the span at `index` in the step, and pins the sequence."""
    assert sequence.holding is not None
    start, end = sequence.planned, sequence.planned + count
    span = Span(sequence.tokens[start:end] or [~sequence.pending], start, sequence.holding.pages, sequence.sampling)
    span.tail = pool.cover(sequence.holding, start, end)
    sequence.planned, sequence.pending = end, index
    sequence.pins += 1
    if sequence.extras:
        row_bytes = 4 * limits.hidden_size
        span.reading, span.adapter = reading(sequence, start, end), sequence.extras.adapter
        span.embeds = sequence.extras.embeds[start * row_bytes : end * row_bytes]
    if (sequence.extras or sequence.siblings) and is_drawn(sequence, end):
        span.keep, todo.undrawn[sequence] = sequence.holding.slot, None
        if sequence.siblings:
            todo.forking.add(sequence)
    return span
