"""Which rows of a sequence are read, for the prompt's logprobs or for hidden states. Row `p` scores token `p + 1`."""

from kvrelay.protocol.keys import Keys
from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.step import Reading

_NEVER = 2**62


def matchable(sequence: Sequence) -> int:
    """How many tokens to look up in the prefix cache, which has no logits or hidden states for the rows before them.

    The last of these tokens is computed in any case.
    """
    if not (sequence.extras and sequence.extras.wanted):
        return len(sequence.tokens)
    scored, first_state = _unreported_rows(sequence)
    return min(len(sequence.tokens), (scored.start if scored else _NEVER) + 1, first_state + 1)


def wanted_keys(sequence: Sequence, page_size: int) -> Keys:
    return sequence.chain(page_size).keys((matchable(sequence) - 1) // page_size)


def reading(sequence: Sequence, start: int, end: int) -> Reading | None:
    """Which rows of a span yield prompt logprobs or hidden states. Row `p` scores token `p + 1`."""
    if not (sequence.extras and sequence.extras.wanted):
        return None
    scored, first_state = _unreported_rows(sequence)
    first_scored, first_state = max(start, scored.start), min(max(start, first_state), end)
    targets = sequence.tokens[first_scored + 1 : min(end, scored.stop) + 1]
    if not targets and first_state == end:
        return None
    return Reading(sequence.extras.wanted, first_scored - start, targets, first_state - start)


def scored_tokens(sequence: Sequence) -> int:
    """How many prompt logprobs the next prefill must produce."""
    return len(_unreported_rows(sequence)[0]) if sequence.extras and sequence.extras.wanted else 0


def _unreported_rows(sequence: Sequence) -> tuple[range, int]:
    """The rows still to score, and the first hidden state still to read. Those before a sent token went with it."""
    assert sequence.extras and sequence.extras.wanted
    wanted, output_start = sequence.extras.wanted, sequence.extras.output_start
    first_state = _NEVER if wanted.states_from is None else wanted.states_from
    if len(sequence.tokens) > output_start:
        return range(0), max(first_state, len(sequence.tokens) - 1)
    return range((wanted.prompt_from or output_start) - 1, output_start - 1), first_state
