"""Speculative decoding: proposing draft tokens, by n-gram lookup or a draft model, and draft token acceptance.

A step computes each draft token as a span of its own, which is sampled like any other. A draft token is accepted if it
equals the token that was sampled before it, and then its own sample stands too. Sampling is keyed by seed and position,
so speculation changes how many steps an answer takes, and nothing else.
"""

import sys
from itertools import cycle, islice, takewhile

from kvrelay.kvcache.pool import PagePool
from kvrelay.protocol.figures import Guesses
from kvrelay.scheduler.limits import Limits
from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.step import DRAFTED, Span

_NGRAM_SIZES = (4, 3, 2)  # that a lookup tries, in this order


def guess_spans(sequence: Sequence, last: Span, index: int, most: int, pool: PagePool, limits: Limits) -> list[Span]:
    """Spans for at most `most` draft tokens, to follow `last`: the span of the newest token, at `index` in the step."""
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
    """Proposes the tokens that followed the most recent earlier occurrence of the sequence's last n-gram."""
    tokens = sequence.tokens
    # Unlike bytes, characters cannot match in the middle of a token. If two ids share one, a draft is merely wrong.
    sequence.spelt += "".join([chr(token % sys.maxunicode) for token in tokens[len(sequence.spelt) :]])
    for length in _NGRAM_SIZES:
        if (at := sequence.spelt.rfind(sequence.spelt[-length:], 0, -1)) >= 0:
            return list(islice(cycle(tokens[at + length : at + length + count]), count))
    return []
