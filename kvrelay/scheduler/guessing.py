"""Speculation: a step also computes guesses at a sequence's next tokens, each as a span of its own.

Each of those spans is sampled as any other is. Where a guess turns out to be the very token that was sampled before
it, its own sample stands too. So guesses change how many steps an answer takes, and nothing else.
"""

import sys
from itertools import cycle, islice, takewhile

from kvrelay.kvcache.pool import PagePool
from kvrelay.protocol.figures import Guesses
from kvrelay.scheduler.limits import Limits
from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.step import DRAFTED, Span

_MATCHED_TOKENS = (4, 3, 2)  # that a lookup tries, in turn


def guess_spans(sequence: Sequence, last: Span, index: int, most: int, pool: PagePool, limits: Limits) -> list[Span]:
    """At most `most`, behind the span of its last token, which is at `index` in the step."""
    holding, start, wanted = sequence.holding, sequence.planned, sequence.extras and sequence.extras.wanted
    assert holding is not None and limits.guessing is not None
    guessing = limits.guessing
    if start != len(sequence.tokens) or start == sequence.prompt_length or (wanted and wanted.states_from is not None):
        return []
    most = min(most, guessing.tokens, sequence.max_kv_length - start)
    if start + most > len(holding.pages) * pool.page_size and not pool.grow(holding, start + most):
        most = len(holding.pages) * pool.page_size - start
    if guessing.is_drafted:
        tokens = [~(DRAFTED + index + number) for number in range(1, most + 1)]
    else:
        tokens = list(takewhile(limits.vocab_size.__gt__, look_up(sequence, most)))  # the others stand for embeddings
    if not tokens:
        return []
    sequence.guesses, sequence.guess_counts = tokens, sequence.guess_counts or Guesses()
    sequence.guess_counts.add(Guesses(1, len(tokens)))
    tail, spans = pool.cover(holding, start, start + len(tokens)), []
    for number, token in enumerate(tokens, 1):
        span = Span([token], last.start + number, holding.pages, last.sampling, tail=tail, adapter=last.adapter)
        span.keep = None if last.keep is None else last.keep + number * pool.slots
        span.round = number * guessing.is_drafted
        spans.append(span)
    return spans


def look_up(sequence: Sequence, count: int) -> list[int]:
    """What followed when its last few tokens last came up."""
    tokens = sequence.tokens
    # Unlike bytes, characters cannot match in the middle of a token. If two ids share one, a guess is merely wrong.
    sequence.spelt += "".join([chr(token % sys.maxunicode) for token in tokens[len(sequence.spelt) :]])
    for length in _MATCHED_TOKENS:
        if (at := sequence.spelt.rfind(sequence.spelt[-length:], 0, -1)) >= 0:
            return list(islice(cycle(tokens[at + length : at + length + count]), count))
    return []
