"""The sequences that need more than plain sampling. A step keeps their logits, and their tokens are drawn after it.

A draw is planned only once the token before it is known. By then the step that it follows has just begun, so the host
has that step's time to count the token, or to find a grammar's next mask, and no other sequence waits.
"""

import msgspec

from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.step import Draw, History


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


def draw_for(sequence: Sequence) -> Draw:
    assert sequence.holding is not None
    extras, tokens, history = sequence.extras, sequence.tokens, None
    if extras and extras.shaping:
        history = History(tokens[sequence.shaped :], extras.output_start, None if sequence.shaped else extras.shaping)
        sequence.shaped = len(tokens)
    others = [msgspec.structs.replace(sequence.sampling, seed=sibling.seed) for sibling in sequence.siblings]
    wanted = extras.wanted if extras and extras.wanted and extras.wanted.logprobs else None
    return Draw(sequence.holding.slot, len(tokens), [sequence.sampling, *others], history, sequence.mask, wanted)
