import pytest

from kvrelay.protocol.messages import Sampling
from kvrelay.scheduler.guessing import look_up
from kvrelay.scheduler.sequence import Sequence


@pytest.mark.parametrize(
    ("tokens", "guesses"),
    [
        ([1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5]),
        ([1, 2, 7, 0, 0, 1, 2, 8, 0, 9, 1, 2], [8, 0, 9]),  # the latest
        ([9, 1, 2, 7, 0, 0, 1, 2, 8, 9, 1, 2], [7, 0, 0]),  # the longest
        ([5, 1, 2, 1, 2], [1, 2, 1]),
        ([4, 4, 4], [4, 4, 4]),
        ([1, 2, 3, 2], []),
        ([256, 512, 0, 7, 1, 2], []),  # the bytes of 1, 2 are in there, but across other tokens
        ([1], []),
    ],
)
def test_a_lookup_finds_what_followed_the_last_tokens(tokens, guesses):
    sequence = Sequence(1, "", tokens[:1], Sampling(9), 0)
    look_up(sequence, 3)
    sequence.tokens += tokens[1:]
    assert look_up(sequence, 3) == guesses
