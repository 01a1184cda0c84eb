"""Speculative decoding in the scheduler: which sequences get draft tokens, their spans, and draft token acceptance.

A step computes each draft token as a span of its own, which is sampled like any other. A draft token is accepted if it
equals the token that was sampled before it, and then its own sample stands too. Sampling is keyed by seed and position,
so speculation changes how many steps an answer takes, and nothing else.
"""

from itertools import takewhile
from random import Random

from kvrelay.kvcache.pool import PagePool
from kvrelay.protocol.stats import SpecStats
from kvrelay.scheduler.draft_length import (
    NODE_DECAY,
    SEQUENCE_DECAY,
    AcceptanceEstimate,
    draft_lengths,
    rate_that_gives,
)
from kvrelay.scheduler.sequence import SchedulerLimits, Sequence, SpecConfig
from kvrelay.scheduler.step import DRAFT_BASE, Span
from kvrelay.scheduler.suffix_lookup import SuffixLookup

PROBE_STEPS = 16  # after this many steps, a sequence that gets no draft tokens is tried with one


class Speculator:
    """A scheduler's draft tokens. Those of a lookup are found here; the engine's `Proposer` fills in any others."""

    def __init__(self, pool: PagePool) -> None:
        self._pool, self._acceptance = pool, AcceptanceEstimate()
        self._lookup: SuffixLookup | None = None
        self._steps, self._dice = 0, Random(0)

    def lengths(self, decoding: list[Sequence], config: SpecConfig) -> dict[Sequence, int]:
        """The sequences that are to get draft tokens in the next step, and how many at most."""
        if not 0 < len(decoding) <= config.batch or not (able := list(filter(_may_draft, decoding))):
            return {}
        if not config.is_adaptive:
            return dict.fromkeys(able, config.tokens)
        rates = [(sequence.acceptance or self._acceptance).rate for sequence in able]
        lengths = draft_lengths(rates + [0.0] * (len(decoding) - len(able)), config.proposer, config.tokens)
        # All sequences are probed in the same step, as each step with draft tokens waits for the host.
        least = int(self._steps % PROBE_STEPS == 0 or (self._lookup is not None and self._lookup.is_behind(able)))
        return {each: max(least, length) for each, length in zip(able, lengths, strict=False) if length or least}

    def note_step(self) -> None:
        self._steps += 1

    def draft_spans(self, sequence: Sequence, last: Span, index: int, most: int, limits: SchedulerLimits) -> list[Span]:
        """Spans for up to `most` draft tokens, to follow `last`: the sequence's span at `index` in the step.

        Every span of a node that speculates comes here, and is given what a proposer must know of it.
        """
        allocation, config, start = sequence.allocation, limits.spec_config, sequence.num_scheduled
        assert allocation is not None and config is not None
        last.slot, last.next_token = allocation.slot, sequence.tokens[start] if start < len(sequence.tokens) else None
        # A chain starts from the target's state at the position before, which only a decode step here leaves behind.
        first_start = sequence.reserved_length + 2 if config.proposer == "chain" else sequence.prompt_length + 1
        if not most or start != len(sequence.tokens) or start < first_start:
            return []
        room = self._make_room(sequence, max(most, config.block - 1))
        most = min(most, room, allocation.recurrent.pool.obtainable if allocation.recurrent else most)
        if config.proposer != "lookup":
            tokens = [~(DRAFT_BASE + index + number) for number in range(1, most + 1)]
        elif not (tokens := self._look_up(sequence, most, limits.vocab_size)):
            self._note_verified(sequence, accepted=0, was_rejected=True)
        if not tokens:
            return []
        sequence.draft_tokens, sequence.spec_stats = tokens, sequence.spec_stats or SpecStats()
        sequence.spec_stats.add(SpecStats(steps=1, made=len(tokens)))
        window_pages, spans = allocation.schedule_windows(start, start + len(tokens)), []
        states = allocation.recurrent.schedule_drafts(len(tokens)) if allocation.recurrent else None
        for number, token in enumerate(tokens, 1):
            span = Span([token], last.start + number, allocation.pages, last.sampling, slot=last.slot)
            span.block = min(config.block, 1 + room)
            span.window_pages, span.adapter, span.rope_shift = window_pages, last.adapter, last.rope_shift
            span.states = states[number - 1] if states else None
            span.logits_row = None if last.logits_row is None else last.logits_row + number * self._pool.slots
            span.draft_round = number * (config.proposer != "lookup")
            spans.append(span)
        return spans

    def accept_draft_token(self, sequence: Sequence, config: SpecConfig | None) -> bool:
        """Draft token acceptance: accepts the next draft if it equals the token just sampled, whose KV is computed.

        The first mismatch rejects all the remaining drafts.
        """
        assert config is not None
        accepted = sequence.num_accepted_drafts
        is_left = accepted < len(sequence.draft_tokens) and not sequence.ended
        if config.imposed_tokens is None:
            is_accepted = is_left and sequence.draft_tokens[accepted] == sequence.tokens[-1]
        else:
            is_accepted = is_left and self._dice.random() < rate_that_gives(config.imposed_tokens, config.tokens)
        if not is_accepted:
            self._note_verified(sequence, accepted, was_rejected=is_left)
            sequence.draft_tokens, sequence.num_accepted_drafts = [], 0
            return False
        sequence.num_accepted_drafts += 1
        sequence.num_scheduled += 1
        sequence.spec_stats = sequence.spec_stats or SpecStats()
        sequence.spec_stats.accepted += 1
        return True

    def release(self, sequence: Sequence) -> None:
        if self._lookup:
            self._lookup.release(sequence)

    def flush(self) -> None:
        self._lookup = None

    def _make_room(self, sequence: Sequence, wanted: int) -> int:
        """Finds pages for up to that many positions after the scheduled ones, and returns for how many it has."""
        allocation, start, size = sequence.allocation, sequence.num_scheduled, self._pool.page_size
        assert allocation is not None
        end = min(start + wanted, sequence.max_kv_length)
        if end > len(allocation.pages) * size:
            self._pool.grow(allocation, end)
        return min(end, len(allocation.pages) * size) - start

    def _look_up(self, sequence: Sequence, most: int, vocab_size: int) -> list[int]:
        self._lookup = self._lookup or SuffixLookup()
        # Ids beyond the vocabulary stand for input embeddings.
        return list(takewhile(vocab_size.__gt__, self._lookup.propose(sequence, most)))

    def _note_verified(self, sequence: Sequence, accepted: int, was_rejected: bool) -> None:
        sequence.acceptance = sequence.acceptance or self._acceptance.as_prior()
        sequence.acceptance.note(accepted, was_rejected, SEQUENCE_DECAY)
        self._acceptance.note(accepted, was_rejected, NODE_DECAY)


def _may_draft(sequence: Sequence) -> bool:
    """A sequence that returns hidden states gets no draft tokens."""
    outputs = sequence.options and sequence.options.outputs
    return not (outputs and outputs.states_from is not None)
