"""The sequences that need more than plain sampling. A step keeps their logits, and their tokens are drawn after it.

A draw is planned only once the token before it is known. By then the step that it follows has just begun, so the host
has that step's time to count the token, or to find a grammar's next mask, and no other sequence waits.
"""

from math import inf

import msgspec

from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.step import Chores, Draw, History

# A sequence's part in a launch: how far its KV then reaches, how many tokens of the result are its, and whether they
# are to be accepted.
Part = tuple[Sequence, int, int, bool]


class Todo:
    def __init__(self, slots: int) -> None:
        self.undrawn: dict[Sequence, None] = {}  # running sequences whose logits are kept
        self.copying: list[Sequence] = []  # whose pages the copies read or write
        self._copies: list[tuple[int, int]] = []
        self._slots = slots

    def last_mask_asked_at(self) -> float:
        """Of the masks that a draw is waiting for."""
        return max((sequence.mask_asked_at for sequence in self.undrawn if lacks_mask(sequence)), default=-inf)

    def copy_page(self, index: int, source: Sequence, destination: Sequence) -> None:
        assert source.holding and destination.holding
        self._copies.append((int(source.holding.pages[index]), int(destination.holding.pages[index])))
        for sequence in (source, destination):
            self.copying.append(sequence)
            sequence.pins += 1

    def take(self) -> tuple[Chores, list[Part]] | None:
        """A sequence whose mask is not there yet stays, and sits the next step out."""
        ready = [s for s in self.undrawn if s.planned == len(s.tokens) and not lacks_mask(s)]
        if not (ready or self._copies):
            return None
        chores = Chores([_draw(sequence) for sequence in ready], self._copies)
        parts: list[Part] = [(sequence, 0, 0, False) for sequence in self.copying]
        self._copies, self.copying = [], []
        for sequence, draw in zip(ready, chores.draws, strict=True):
            del self.undrawn[sequence]
            sequence.pending = self._slots + draw.slot
            sequence.pins += 1
            parts.append((sequence, draw.position, len(draw.samplings), True))
        return chores, parts


def is_drawn(sequence: Sequence, position: int) -> bool:
    """Whether the token at this position is."""
    if position < len(sequence.tokens) or not sequence.sampling.max_new_tokens:
        return False
    if sequence.mask or (sequence.siblings and position == sequence.prompt_length):
        return True
    extras = sequence.extras
    return bool(extras and (extras.shaping or extras.grammar or (extras.wanted and extras.wanted.logprobs)))


def lacks_mask(sequence: Sequence) -> bool:
    return bool(sequence.extras and sequence.extras.grammar and not sequence.mask)


def _draw(sequence: Sequence) -> Draw:
    assert sequence.holding is not None
    extras, tokens, history = sequence.extras, sequence.tokens, None
    if extras and extras.shaping:
        history = History(tokens[sequence.shaped :], extras.output_start, None if sequence.shaped else extras.shaping)
        sequence.shaped = len(tokens)
    others = [msgspec.structs.replace(sequence.sampling, seed=sibling.seed) for sibling in sequence.siblings]
    wanted = extras.wanted if extras and extras.wanted and extras.wanted.logprobs else None
    return Draw(sequence.holding.slot, len(tokens), [sequence.sampling, *others], history, sequence.mask, wanted)
