"""Speculative decoding in the scheduler: which sequences get draft tokens, their spans, and draft token acceptance.

A step computes each draft token as a span of its own, which is sampled like any other. A draft token is accepted if it
equals the token that was sampled before it, and then its own sample stands too. Sampling is keyed by seed and position,
so speculation changes how many steps an answer takes, and nothing else.

The next step is planned before that is known, as if no draft token were accepted, but with pages for all of them. The
device counts the accepted ones, and moves that step's spans by as many positions.
"""

from itertools import takewhile
from random import Random

from kvrelay.kvcache.pool import PagePool
from kvrelay.protocol.stats import SpecStats
from kvrelay.scheduler.draft_length import NODE_DECAY, SEQUENCE_DECAY, AcceptanceEstimate, draft_lengths
from kvrelay.scheduler.sequence import Draft, SchedulerLimits, Sequence, SpecConfig
from kvrelay.scheduler.step import DRAFT_BASE, VERIFIED_BASE, Span, Unverified
from kvrelay.scheduler.suffix_lookup import SuffixLookup

PROBE_SHARE = 1 / 200  # of the time, spent on trying sequences that get no draft tokens with one


class Speculator:
    """A scheduler's draft tokens. Those of a lookup are found here; the engine's `Proposer` fills in any others."""

    def __init__(self, pool: PagePool) -> None:
        self._pool, self._acceptance = pool, AcceptanceEstimate()
        self._lookup: SuffixLookup | None = None
        self._steps_since_probe, self._dice = 0, Random(0)

    def lengths(self, decoding: list[Sequence], running: int, limits: SchedulerLimits) -> dict[Sequence, int]:
        """Those of the next step's sequences that are to get draft tokens, and how many at most."""
        config = limits.spec_config
        if not config or len(decoding) > config.batch or not (able := list(filter(_may_draft, decoding))):
            return {}
        if self._lookup:
            self._lookup.begin_step()
        if not config.is_adaptive:
            return dict.fromkeys(able, config.tokens)
        costs = config.costs
        if config.proposer != "lookup":
            costs = costs._replace(stalled_steps=min(limits.stages, running) - 1)
        rates = [(sequence.acceptance or self._acceptance).rate for sequence in able]
        lengths = draft_lengths(rates + [0.0] * (len(decoding) - len(able)), costs, config.tokens)
        # All sequences are probed in the same step, in which they share the proposer's pass.
        probe_cost = costs.slowdown(len(decoding), len(able), longest=1) - 1
        if self._is_probe_due(probe_cost) or (self._lookup and self._lookup.is_behind(able)):
            lengths = [max(1, length) for length in lengths]
        return {sequence: length for sequence, length in zip(able, lengths, strict=False) if length}

    def draft_spans(
        self, sequence: Sequence, last: Span, pending: int, most: int, limits: SchedulerLimits
    ) -> list[Span]:
        """Spans for up to `most` draft tokens, to follow `last`, which has just been scheduled.

        Every span of a node that speculates comes here, and is given what a proposer must know of it. `pending` is
        what `sequence.pending` was before.
        """
        allocation, config = sequence.allocation, limits.spec_config
        start, index = sequence.num_scheduled, sequence.pending
        assert allocation is not None and config is not None
        last.slot, last.next_token = allocation.slot, sequence.tokens[start] if start < len(sequence.tokens) else None
        last.unverified = Unverified(pending, len(sequence.drafts[0].tokens)) if sequence.drafts else None
        latest_start = start + (last.unverified.tokens if last.unverified else 0)
        tokens = self._draft_tokens(sequence, most, latest_start, limits) if most else []
        last.pages = allocation.pages
        last.window_pages = allocation.schedule_windows(last.start, latest_start + len(tokens))
        if not tokens:
            return []
        draft = Draft(tokens, end=start, index=index, imposed=self._imposed_acceptance(config))
        sequence.drafts.append(draft)
        sequence.pending = VERIFIED_BASE + index
        states = allocation.recurrent.schedule_drafts(len(tokens)) if allocation.recurrent else None
        return [
            Span(
                tokens=[token],
                start=last.start + number,
                pages=last.pages,
                sampling=last.sampling,
                logits_row=None if last.logits_row is None else last.logits_row + number * self._pool.slots,
                rope_shift=last.rope_shift,
                window_pages=last.window_pages,
                states=states[number - 1] if states else None,
                adapter=last.adapter,
                draft_round=number,
                slot=last.slot,
                unverified=last.unverified,
                is_accepted=draft.outcome(number - 1),
            )
            for number, token in enumerate(tokens, 1)
        ]

    def accepts(self, sequence: Sequence, number: int) -> bool:
        """Draft token acceptance: whether that token of the oldest draft equals the token that was just sampled."""
        draft = sequence.drafts[0]
        outcome = draft.outcome(number)
        return not sequence.ended and (draft.tokens[number] == sequence.tokens[-1] if outcome is None else outcome)

    def finish_draft(self, sequence: Sequence, accepted: int) -> None:
        """Counts the oldest draft's verification, and moves the step that is queued behind it, as the device does."""
        draft = sequence.drafts.pop(0)
        if made := min(len(draft.tokens), sequence.max_kv_length - draft.end):  # a move may take some past the end
            sequence.spec_stats = sequence.spec_stats or SpecStats()
            sequence.spec_stats.add(SpecStats(steps=1, made=made, accepted=accepted))
            self._note_verified(sequence, accepted, was_rejected=accepted < made and not sequence.ended)
        sequence.moved_by = accepted if sequence.num_scheduled > draft.end else 0
        sequence.num_scheduled += accepted
        for later in sequence.drafts:
            later.end += accepted
        assert sequence.allocation is not None  # the launch still pins it
        if not sequence.ended:  # after a stop token, the queued step may read a state that only the device accepted
            self._pool.reject_drafts(sequence.allocation)

    def release(self, sequence: Sequence) -> None:
        sequence.drafts, sequence.moved_by = [], 0
        if self._lookup:
            self._lookup.release(sequence)

    def flush(self) -> None:
        self._lookup = None

    def _is_probe_due(self, cost: float) -> bool:
        """Counts a step, and returns whether it is time for a probe that takes `cost` steps' time."""
        self._steps_since_probe += 1
        if self._steps_since_probe * PROBE_SHARE < cost:
            return False
        self._steps_since_probe = 0
        return True

    def _draft_tokens(self, sequence: Sequence, most: int, latest_start: int, limits: SchedulerLimits) -> list[int]:
        """As many as there is room for, if they begin at `latest_start`. A proposer's are placeholders."""
        allocation, config, start = sequence.allocation, limits.spec_config, sequence.num_scheduled
        assert allocation is not None and config is not None
        # A chain starts from the target's state at the position before, which only a decode step here leaves behind.
        if start < (sequence.reserved_length + 2 if config.proposer == "chain" else sequence.prompt_length + 1):
            return []
        most = min(most, sequence.max_kv_length - start)
        # The step after this one must find a place for its first token too, whatever is accepted.
        end = min(latest_start + max(most + 1, config.block - 1), limits.max_tokens)
        if end > len(allocation.pages) * self._pool.page_size:
            self._pool.grow(allocation, end)
        room = min(end, len(allocation.pages) * self._pool.page_size) - latest_start
        most = min(most, room - 1)
        if allocation.recurrent:  # which takes a state page for that token too
            most = min(most, allocation.recurrent.pool.obtainable - 1)
        if most <= 0 or room < config.block - 1:
            return []
        if config.proposer != "lookup":
            return [~(DRAFT_BASE + sequence.pending + number) for number in range(1, most + 1)]
        if not (tokens := self._look_up(sequence, most, limits.vocab_size)):
            self._note_verified(sequence, accepted=0, was_rejected=True)
        return tokens

    def _look_up(self, sequence: Sequence, most: int, vocab_size: int) -> list[int]:
        """The lookup also has to predict the tokens that the step in flight will give, which it then skips."""
        self._lookup = self._lookup or SuffixLookup()
        unverified = sequence.drafts[0].tokens if sequence.drafts else []
        unknown = sequence.num_scheduled - len(sequence.tokens)
        found = self._lookup.propose(sequence, len(unverified) + unknown + most)
        agreeing = takewhile(lambda pair: pair[0] == pair[1], zip(unverified, found, strict=False))
        skipped = len(list(agreeing)) + unknown
        # Ids beyond the vocabulary stand for input embeddings.
        return list(takewhile(vocab_size.__gt__, found[skipped : skipped + most]))

    def _imposed_acceptance(self, config: SpecConfig) -> int | None:
        """One of the two nearest whole numbers, as in vLLM, so that even a short run has the imposed mean."""
        return None if config.imposed_tokens is None else int(config.imposed_tokens - 1 + self._dice.random())

    def _note_verified(self, sequence: Sequence, accepted: int, was_rejected: bool) -> None:
        sequence.acceptance = sequence.acceptance or self._acceptance.as_prior()
        sequence.acceptance.note(accepted, was_rejected, SEQUENCE_DECAY)
        self._acceptance.note(accepted, was_rejected, NODE_DECAY)


def _may_draft(sequence: Sequence) -> bool:
    """Not if it returns hidden states, or has a custom logit processor, which expects one call for each token."""
    if not (options := sequence.options):
        return True
    returns_states = options.outputs and options.outputs.states_from is not None
    return not (returns_states or (options.logits_params and options.logits_params.processor is not None))
