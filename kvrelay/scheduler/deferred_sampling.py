"""Deferred sampling, for sequences with penalties, a grammar, logprobs or several choices.

The forward pass only saves their logits. They are sampled just before the next step, once the host knows the previous
token. By then the step that saves the logits has just begun, so the host has that step's time to count the token for
penalties, or to compute a grammar's next mask, and no other sequence waits. Draft tokens are proposed before that
step, so the host has the same time to prepare the samples after each of them.
"""

from itertools import repeat
from math import inf

import msgspec

from kvrelay.scheduler.sequence import Draft, Sequence
from kvrelay.scheduler.step import DEFERRED_BASE, DeferredDraft, DeferredSample, InterStepOps, TokenHistory

# A sequence's entry in a launch: how far its KV then reaches, how many tokens of the result are its own, and whether
# they are to be accepted.
LaunchEntry = tuple[Sequence, int, int, bool]


class DeferredSamplingQueue:
    """The samples and page copies that are due before the next step."""

    def __init__(self, slots: int) -> None:
        self.awaiting_sample: dict[Sequence, None] = {}  # running sequences whose logits are saved
        self.copying: list[Sequence] = []  # whose pages the copies read or write
        self.forking: set[Sequence] = set()  # not scheduled until their siblings have a copy of their recurrent state
        self._next, self._slots = InterStepOps([], []), slots

    def forget(self, sequence: Sequence) -> None:
        self.awaiting_sample.pop(sequence, None)
        self.forking.discard(sequence)

    def mask_deadline(self, step_seconds: float, running: int) -> float:
        """Until when the next launch waits for grammar masks, while a step runs.

        Waiting for half a step costs nothing. A longer wait may leave the device idle, but a sequence without its mask
        skips a whole step. So the wait grows with the share of the `running` sequences whose masks are late.
        """
        asked_at = [sequence.mask_asked_at for sequence in self.awaiting_sample if sequence.lacks_mask]
        return max(asked_at) + step_seconds * (1 / 2 + len(asked_at) / max(running, 1)) if asked_at else -inf

    def copy_pages(self, indices: range, source: Sequence, destination: Sequence) -> None:
        """Queues copies of the KV pages at `indices`, and of the state pages that `destination` awaits."""
        old, new = source.allocation, destination.allocation
        assert old and new
        self._next.copies += [(0, int(old.pages[index]), int(new.pages[index])) for index in indices]
        for group, (theirs, own) in enumerate(zip(old.states, new.states, strict=True), 1):
            self._next.copies += [(group, theirs.page_at(index), page) for index, page in own.awaited.items()]
        for sequence in (source, destination):
            self.copying.append(sequence)
            sequence.pins += 1

    def take(self) -> tuple[InterStepOps, list[LaunchEntry]] | None:
        """Takes all that is ready. A sequence whose grammar mask has not arrived stays, and skips the next step."""
        ready = list(filter(_is_ready, self.awaiting_sample))
        if not (ready or self.copying):
            return None
        ops, self._next = self._next, InterStepOps([], [])
        ops.samples = [_deferred_sample(sequence, self._slots) for sequence in ready]
        entries: list[LaunchEntry] = [(sequence, 0, 0, False) for sequence in self.copying]
        self.copying = []
        for sequence, sample in zip(ready, ops.samples, strict=True):
            del self.awaiting_sample[sequence]
            sequence.pending = DEFERRED_BASE + sample.slot
            sequence.pins += 1
            entries.append((sequence, sample.position, len(sample.samplings) + len(sample.drafts), True))
        return ops, entries


def needs_deferred_sampling(sequence: Sequence, position: int) -> bool:
    """Whether the token at this position needs more than the sampler inside the step."""
    if position < len(sequence.tokens) or not sequence.sampling.max_new_tokens:
        return False
    if sequence.mask or (sequence.siblings and position == sequence.prompt_length):
        return True
    options = sequence.options
    return bool(
        options and (options.logits_params or options.grammar or (options.outputs and options.outputs.logprobs))
    )


def _is_ready(sequence: Sequence) -> bool:
    """Whether the host knows the previous token, any draft tokens, and any masks."""
    if sequence.num_scheduled != len(sequence.tokens) or sequence.lacks_mask:
        return False
    return sequence.draft is None or sequence.draft.is_known


def _deferred_sample(sequence: Sequence, slots: int) -> DeferredSample:
    assert sequence.allocation is not None
    options, tokens, history = sequence.options, sequence.tokens, None
    if options and options.logits_params:
        history = TokenHistory(
            tokens[sequence.num_history_sent :],
            options.output_start,
            None if sequence.num_history_sent else options.logits_params,
        )
        sequence.num_history_sent = len(tokens)
    others = [msgspec.structs.replace(sequence.sampling, seed=sibling.seed) for sibling in sequence.siblings]
    wanted = options.outputs if options and options.outputs and options.outputs.logprobs else None
    slot = sequence.allocation.slot
    return DeferredSample(
        slot=slot,
        logits_row=slot,
        position=len(tokens),
        samplings=[sequence.sampling, *others],
        history=history,
        mask=sequence.mask,
        outputs=wanted,
        drafts=_deferred_drafts(sequence.draft, slot, slots) if sequence.draft else (),
    )


def _deferred_drafts(draft: Draft, slot: int, slots: int) -> tuple[DeferredDraft, ...]:
    """A token that a grammar does not allow cannot be accepted, so it is left out with those after it."""
    masks = repeat(None) if draft.masks is None else draft.masks
    return tuple(
        DeferredDraft(token, slot + (1 + number) * slots, mask, draft.outcome(number))
        for number, (token, mask) in enumerate(zip(draft.tokens, masks, strict=False))
    )
