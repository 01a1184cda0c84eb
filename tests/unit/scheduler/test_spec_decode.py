import sys
from dataclasses import replace

import pytest

from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.sequence import Sequence, SpecConfig
from kvrelay.scheduler.spec_decode import ngram_propose
from kvrelay.scheduler.step import StepResult
from tests.support.fakes import PAGE, make_scheduler


@pytest.mark.parametrize(
    ("tokens", "drafts"),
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
def test_a_lookup_finds_what_followed_the_last_tokens(tokens, drafts):
    sequence = Sequence(1, "", tokens[:1], SamplingParams(9), 0)
    ngram_propose(sequence, 3)
    sequence.tokens += tokens[1:]
    assert ngram_propose(sequence, 3) == drafts


def test_no_more_than_a_batch_gets_drafts_when_retracted_sequences_come_back():
    """With their own work in the cache they need only one token, like a stream. The engine has no rows for more."""
    scheduler = make_scheduler(step_tokens=30)
    scheduler.limits = replace(scheduler.limits, spec_config=SpecConfig(tokens=4, batch=1, uses_draft_model=True))
    stream, retracted = (Sequence(age, "", [age] * PAGE, SamplingParams(20), age) for age in (1, 2))
    for sequence in (stream, retracted):
        scheduler.reserve(sequence)
        scheduler.adopt(sequence, StepResult([7]))
    scheduler._retract(retracted)
    scheduler.enqueue(scheduler.retracted.pop())
    assert [span.draft_round for span in scheduler.plan()] == [0, 1, 2, 3, 4, 0]


@pytest.mark.parametrize("token", [300, 256], ids=["unlike", "alike across tokens"])
def test_a_lookup_takes_a_few_calls_whatever_the_bytes_of_earlier_tokens(token):
    sequence, calls = Sequence(1, "", [token] * 10_000 + [7, 1, 1], SamplingParams(9), 0), []
    ngram_propose(sequence, 4)
    sys.setprofile(lambda _frame, event, _: calls.append(event.endswith("call")))
    try:
        ngram_propose(sequence, 4)
    finally:
        sys.setprofile(None)
    assert sum(calls) < 100
