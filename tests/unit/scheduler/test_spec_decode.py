from collections import deque
from dataclasses import replace

from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.draft_length import draft_lengths
from kvrelay.scheduler.sequence import Sequence, SpecConfig
from kvrelay.scheduler.spec_decode import PROBE_STEPS
from kvrelay.scheduler.step import StepResult
from kvrelay.scheduler.suffix_lookup import INDEXED_AT_ONCE
from tests.support.fakes import PAGE, make_scheduler


def test_no_more_than_a_batch_gets_drafts_when_retracted_sequences_come_back():
    """With their own work in the cache they need only one token, like a stream. The engine has no rows for more."""
    scheduler = make_scheduler(step_tokens=30)
    scheduler.limits = replace(scheduler.limits, spec_config=SpecConfig(tokens=4, batch=1, proposer="model"))
    stream, retracted = (Sequence(age, "", [age] * PAGE, SamplingParams(20), age) for age in (1, 2))
    for sequence in (stream, retracted):
        scheduler.reserve(sequence)
        scheduler.adopt(sequence, StepResult([7]))
    scheduler._retract(retracted)
    scheduler.enqueue(scheduler.retracted.pop())
    assert [span.draft_round for span in scheduler.plan()] == [0, 1, 2, 3, 4, 0]


def test_a_draft_is_longer_with_a_higher_acceptance_and_shorter_under_load():
    assert draft_lengths([0.0, 0.5, 0.8, 1.0], "chain", 8) == [0, 3, 7, 8]
    assert [draft_lengths([0.7] * streams, "block", 8)[0] for streams in (1, 32, 128)] == [8, 4, 0]


def test_one_sequence_that_would_gain_does_not_slow_down_many():
    assert not any(draft_lengths([0.9] + [0.0] * 31, "block", 8))


def test_the_lookup_reaches_the_end_of_a_long_prompt_though_it_finds_nothing_before():
    scheduler, length = make_scheduler(pages=20_000, step_tokens=30), 20 * INDEXED_AT_ONCE
    limits = {"vocab_size": 2 * length, "spec_config": SpecConfig(tokens=4, batch=1, proposer="lookup")}
    scheduler.limits = replace(scheduler.limits, **limits)
    scheduler.reserve(sequence := Sequence(1, "", list(range(length)), SamplingParams(99), 1))
    scheduler.adopt(sequence, StepResult([length - 60]))
    for _ in range(23):
        scheduler.process_result(StepResult([sequence.tokens[-1] + 1 + n for n in range(len(scheduler.plan()))]))
    assert sequence.spec_stats.accepted > 0


def test_steps_overlap_while_drafts_fail_and_drafting_resumes_once_they_succeed():
    scheduler = make_scheduler(pages=1000, step_tokens=30)
    scheduler.limits = replace(scheduler.limits, spec_config=SpecConfig(tokens=4, batch=1, proposer="model"))
    scheduler.reserve(sequence := Sequence(1, "", [1] * PAGE, SamplingParams(2000), 1))
    scheduler.adopt(sequence, StepResult([7]))
    in_flight = deque()

    def run(steps, draft_token):
        """Each step's draft tokens, and whether it was planned while another was in flight."""
        planned = []
        while len(planned) < steps:
            if len(in_flight) < 2 and (plan := scheduler.plan()):
                planned.append((len(plan) - 1, bool(in_flight)))
                in_flight.append(len(plan))
            else:
                spans = in_flight.popleft()
                scheduler.process_result(StepResult([7] * spans, draft_tokens=[draft_token] * spans))
        return planned

    assert run(20, draft_token=0)[0] == (4, False)
    failing = run(4 * PROBE_STEPS, draft_token=0)
    assert (failing.count((1, False)), failing.count((0, True))) == (4, 4 * (PROBE_STEPS - 2))
    assert run(4 * PROBE_STEPS, draft_token=7)[-1] == (4, False)
