import pytest

from kvrelay.protocol.sampling_params import SamplingParams, SequenceOptions
from kvrelay.scheduler import suffix_lookup
from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.suffix_lookup import INDEXED_AT_ONCE, SuffixLookup


def sequence_of(tokens, **scope):
    return Sequence(1, "", list(tokens), SamplingParams(9), 0, options=SequenceOptions(1, **scope) if scope else None)


def serve(lookup, tokens, **scope):
    lookup.propose(sequence := sequence_of(tokens[:1], **scope), 1)
    sequence.tokens += tokens[1:]
    lookup.release(sequence)


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ([1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5]),
        ([1, 2, 7, 0, 0, 1, 2, 8, 0, 9, 1, 2], [8, 0, 9]),  # the latest
        ([6, 9, 1, 2, 7, 0, 0, 1, 2, 8, 6, 9, 1, 2], [7, 0, 0]),  # the longest
        ([5, 1, 2, 1, 2], [1, 2, 1]),
        ([4, 4, 4], [4, 4, 4]),
        ([1, 2, 3, 2], []),
        ([1], []),
    ],
)
def test_a_lookup_finds_what_followed_the_last_tokens(tokens, drafts):
    lookup, sequence = SuffixLookup(), sequence_of([])
    for token in tokens:
        sequence.tokens.append(token)
        found = lookup.propose(sequence, 3)
    assert found == drafts == SuffixLookup().propose(sequence, 3)


@pytest.mark.parametrize("slots", [1, 2**16], ids=["all collide", "roomy"])
@pytest.mark.parametrize("other", [{"salt": "b"}, {"salt": ""}, {"tenant": "b"}, {"adapter": "b"}], ids=str)
def test_an_earlier_request_is_found_only_from_its_own_scope(other, slots, monkeypatch):
    monkeypatch.setattr(suffix_lookup, "_TABLE_SIZE", slots)
    lookup, own = SuffixLookup(), {"salt": "a", "tenant": "a"}
    serve(lookup, [1, 2, 3], **own)
    assert lookup.propose(sequence_of([1, 2], **own | other), 1) == []
    assert lookup.propose(sequence_of([1, 2], **own), 1) == [3]


def test_the_oldest_requests_are_forgotten(monkeypatch):
    monkeypatch.setattr(suffix_lookup, "KEPT_TOKENS", 25)
    lookup = SuffixLookup()
    for first in (0, 10, 20):
        serve(lookup, list(range(first, first + 10)))
    assert [lookup.propose(sequence_of([first, first + 1]), 1) for first in (0, 10, 20)] == [[], [12], [22]]


@pytest.mark.parametrize(("prompts", "steps"), [(1, 3), (3, 9)])
def test_long_prompts_share_what_a_step_indexes_and_hold_up_no_short_one(prompts, steps):
    lookup, length, found = SuffixLookup(), 3 * INDEXED_AT_ONCE - 2, []
    ends = [length * (1 + number) for number in range(prompts)]
    sequences = [sequence_of([*range(end - length, end), end - 3, end - 2]) for end in ends]
    for _ in range(steps):
        lookup.begin_step()
        found.append([lookup.propose(sequence, 1) for sequence in sequences])
        assert lookup.propose(sequence_of([4, 4, 4]), 1) == [4]
    assert found[-2][-1] == [] and found[-1] == [[end - 1] for end in ends]
