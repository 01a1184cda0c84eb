"""Deferred sampling, for sequences with penalties, a grammar, logprobs or several choices.

The forward pass only saves their logits. They are sampled just before the next step, once the host knows the previous
token. By then the step that saves the logits has just begun, so the host has that step's time to count the token for
penalties, or to compute a grammar's next mask, and no other sequence waits.
"""

from math import inf

import msgspec

from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.step import DRAWN, Chores, Draw, History

# A sequence's entry in a launch: how far its KV then reaches, how many tokens of the result are its own, and whether
# they are to be accepted.
Part = tuple[Sequence, int, int, bool]


class Todo:
    """The samples and page copies that are due before the next step."""

    def __init__(self, slots: int) -> None:
        self.undrawn: dict[Sequence, None] = {}  # running sequences whose logits are saved
        self.copying: list[Sequence] = []  # whose pages the copies read or write
        self.forking: set[Sequence] = set()  # not scheduled until their siblings have a copy of their recurrent state
        self._next, self._slots = Chores([], []), slots

    def forget(self, sequence: Sequence) -> None:
        self.undrawn.pop(sequence, None)
        self.forking.discard(sequence)

    def last_mask_asked_at(self) -> float:
        """When the newest of the grammar masks that sampling waits for was requested."""
        return max((sequence.mask_asked_at for sequence in self.undrawn if lacks_mask(sequence)), default=-inf)

    def copy_pages(self, indices: range, source: Sequence, destination: Sequence) -> None:
        """Queues copies of the KV pages at `indices`, and of the state pages that `destination` awaits."""
        old, new = source.holding, destination.holding
        assert old and new
        self._next.copies += [(int(old.pages[index]), int(new.pages[index])) for index in indices]
        if old.tail and new.tail:
            self._next.tail_copies += [(int(old.tail.table[n]), int(new.tail.table[n])) for n in new.tail.awaited]
        for sequence in (source, destination):
            self.copying.append(sequence)
            sequence.pins += 1

    def take(self) -> tuple[Chores, list[Part]] | None:
        """Takes all that is ready. A sequence whose grammar mask has not arrived stays, and skips the next step."""
        ready = [s for s in self.undrawn if s.planned == len(s.tokens) and not lacks_mask(s)]
        if not (ready or self.copying):
            return None
        ops, self._next = self._next, Chores([], [])
        ops.draws = [_draw(sequence, self._slots) for sequence in ready]
        entries: list[Part] = [(sequence, 0, 0, False) for sequence in self.copying]
        self.copying = []
        for sequence, sample in zip(ready, ops.draws, strict=True):
            del self.undrawn[sequence]
            sequence.pending = DRAWN + sample.slot
            sequence.pins += 1
            entries.append((sequence, sample.position, len(sample.samplings), True))
        return ops, entries


def is_drawn(sequence: Sequence, position: int) -> bool:
    """Whether the token at this position needs more than the sampler inside the step."""
    if position < len(sequence.tokens) or not sequence.sampling.max_new_tokens:
        return False
    if sequence.mask or (sequence.siblings and position == sequence.prompt_length):
        return True
    extras = sequence.extras
    return bool(extras and (extras.shaping or extras.grammar or (extras.wanted and extras.wanted.logprobs)))


def lacks_mask(sequence: Sequence) -> bool:
    return bool(sequence.extras and sequence.extras.grammar and not sequence.mask)


def _draw(sequence: Sequence, slots: int) -> Draw:
    assert sequence.holding is not None
    extras, tokens, history = sequence.extras, sequence.tokens, None
    if extras and extras.shaping:
        history = History(tokens[sequence.shaped :], extras.output_start, None if sequence.shaped else extras.shaping)
        sequence.shaped = len(tokens)
    others = [msgspec.structs.replace(sequence.sampling, seed=sibling.seed) for sibling in sequence.siblings]
    wanted = extras.wanted if extras and extras.wanted and extras.wanted.logprobs else None
    slot = sequence.holding.slot
    return Draw(
        slot,
        slot + sequence.confirmed * slots,
        len(tokens),
        [sequence.sampling, *others],
        history,
        sequence.mask,
        wanted,
    )
