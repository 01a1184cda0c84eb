"""Speculative decoding: proposing draft tokens, by n-gram lookup or a draft model, and draft token acceptance.

A step computes each draft token as a span of its own, which is sampled like any other. A draft token is accepted if it
equals the token that was sampled before it, and then its own sample stands too. Sampling is keyed by seed and position,
so speculation changes how many steps an answer takes, and nothing else.
"""

import sys
from itertools import cycle, islice, takewhile

from kvrelay.kvcache.pool import PagePool
from kvrelay.protocol.stats import SpecStats
from kvrelay.scheduler.sequence import SchedulerLimits, Sequence
from kvrelay.scheduler.step import DRAFT_BASE, Span

_NGRAM_SIZES = (4, 3, 2)  # that a lookup tries, in this order


def draft_spans(
    sequence: Sequence, last: Span, index: int, most: int, pool: PagePool, limits: SchedulerLimits
) -> list[Span]:
    """Spans for at most `most` draft tokens, to follow `last`: the span of the newest token, at `index` in the step."""
    allocation, spec_config, start = sequence.allocation, limits.spec_config, sequence.num_scheduled
    assert allocation is not None and spec_config is not None
    outputs = sequence.options and sequence.options.outputs
    reports_states = outputs and outputs.states_from is not None
    if start != len(sequence.tokens) or start == sequence.prompt_length or reports_states:
        return []
    most = min(most, spec_config.tokens, sequence.max_kv_length - start)
    if start + most > len(allocation.pages) * pool.page_size and not pool.grow(allocation, start + most):
        most = len(allocation.pages) * pool.page_size - start
    if recurrent := allocation.recurrent:
        most = min(most, recurrent.pool.obtainable)
    if spec_config.uses_draft_model:
        tokens = [~(DRAFT_BASE + index + number) for number in range(1, most + 1)]
    else:  # ids beyond the vocabulary stand for input embeddings
        tokens = list(takewhile(limits.vocab_size.__gt__, ngram_propose(sequence, most)))
    if not tokens:
        return []
    sequence.draft_tokens, sequence.spec_stats = tokens, sequence.spec_stats or SpecStats()
    sequence.spec_stats.add(SpecStats(steps=1, made=len(tokens)))
    window_pages, spans = allocation.schedule_windows(start, start + len(tokens)), []
    states = recurrent.schedule_drafts(len(tokens)) if recurrent else None
    for number, token in enumerate(tokens, 1):
        span = Span([token], last.start + number, allocation.pages, last.sampling)
        span.window_pages, span.adapter, span.rope_shift = window_pages, last.adapter, last.rope_shift
        span.states = states[number - 1] if states else None
        span.logits_row = None if last.logits_row is None else last.logits_row + number * pool.slots
        span.draft_round = number * spec_config.uses_draft_model
        spans.append(span)
    return spans


def accept_draft_token(sequence: Sequence) -> bool:
    """Draft token acceptance: accepts the next draft if it equals the token just sampled, whose KV is then computed.

    The first mismatch rejects all the remaining drafts.
    """
    if sequence.ended or sequence.draft_tokens[sequence.num_accepted_drafts :][:1] != sequence.tokens[-1:]:
        sequence.draft_tokens, sequence.num_accepted_drafts = [], 0
        return False
    sequence.num_accepted_drafts += 1
    sequence.num_scheduled += 1
    sequence.spec_stats = sequence.spec_stats or SpecStats()
    sequence.spec_stats.accepted += 1
    return True


def ngram_propose(sequence: Sequence, count: int) -> list[int]:
    """Proposes the tokens that followed the most recent earlier occurrence of the sequence's last n-gram."""
    tokens = sequence.tokens
    # Unlike bytes, characters cannot match in the middle of a token. If two ids share one, a draft is merely wrong.
    sequence.ngram_text += "".join([chr(token % sys.maxunicode) for token in tokens[len(sequence.ngram_text) :]])
    for length in _NGRAM_SIZES:
        if (at := sequence.ngram_text.rfind(sequence.ngram_text[-length:], 0, -1)) >= 0:
            return list(islice(cycle(tokens[at + length : at + length + count]), count))
    return []
