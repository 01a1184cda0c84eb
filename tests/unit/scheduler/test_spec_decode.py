from collections import deque
from dataclasses import replace

import pytest

from kvrelay.protocol.sampling_params import LogitsProcessorParams, SamplingParams, SequenceOptions
from kvrelay.scheduler.draft_length import DraftCosts, draft_lengths
from kvrelay.scheduler.sequence import Sequence, SpecConfig
from kvrelay.scheduler.step import NO_TOKEN, NON_FINITE, VERIFIED_BASE, StepResult, Unverified
from kvrelay.scheduler.suffix_lookup import INDEXED_AT_ONCE
from tests.support.fakes import PAGE, cached, make_scheduler

CHAIN, BLOCK = DraftCosts(token=0.06), DraftCosts(step=0.22)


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
    assert draft_lengths([0.0, 0.5, 0.8, 1.0], CHAIN, 8) == [0, 3, 7, 8]
    assert [draft_lengths([0.7] * streams, BLOCK, 8)[0] for streams in (1, 32, 256)] == [8, 6, 0]


def test_a_draft_is_shorter_if_each_token_needs_other_experts():
    experts = CHAIN._replace(expert_share=0.6, expert_chance=1 / 16)
    assert [draft_lengths([rate], experts, 4)[0] for rate in (0.5, 0.8, 0.95)] == [0, 1, 4]


def test_one_sequence_that_would_gain_does_not_slow_down_many():
    assert not any(draft_lengths([0.9] + [0.0] * 31, BLOCK, 8))


def test_the_lookup_reaches_the_end_of_a_long_prompt_though_it_finds_nothing_before():
    scheduler, length = make_scheduler(pages=20_000, step_tokens=30), 20 * INDEXED_AT_ONCE
    limits = {"vocab_size": 2 * length, "spec_config": SpecConfig(tokens=4, batch=1, proposer="lookup")}
    scheduler.limits = replace(scheduler.limits, **limits)
    scheduler.reserve(sequence := Sequence(1, "", list(range(length)), SamplingParams(99), 1))
    scheduler.adopt(sequence, StepResult([length - 60]))
    for _ in range(23):
        scheduler.process_result(StepResult([sequence.tokens[-1] + 1 + n for n in range(len(scheduler.plan()))]))
    assert sequence.spec_stats.accepted > 0


def stream(spec_config):
    scheduler = make_scheduler(pages=1000, step_tokens=30)
    scheduler.limits = replace(scheduler.limits, spec_config=spec_config, max_tokens=4000)
    scheduler.reserve(sequence := Sequence(1, "", [1] * PAGE, SamplingParams(3000), 1))
    scheduler.adopt(sequence, StepResult([7]))
    return scheduler, sequence


def test_the_next_step_is_planned_before_the_draft_is_verified():
    scheduler, sequence = stream(SpecConfig(tokens=3, batch=1, proposer="model"))
    scheduler.plan()
    first, *_, last = scheduler.plan()
    assert (first.start, first.tokens, last.unverified) == (PAGE + 1, [~VERIFIED_BASE], Unverified(VERIFIED_BASE, 3))
    assert len(last.pages) * PAGE > last.start + 3
    scheduler.process_result(StepResult([10, 11, 12, 13], draft_tokens=[0, 10, 11, 99]))
    assert scheduler.plan()[0].start == PAGE + 4
    scheduler.process_result(StepResult([20, 21, 22, 23], draft_tokens=[0, 20, 99, 22]))
    assert (sequence.tokens[PAGE:], sequence.num_computed) == ([7, 10, 11, 12, 20, 21], PAGE + 5)


def test_the_kv_of_an_accepted_draft_token_is_not_cached_if_its_output_is_not_finite():
    scheduler, sequence = stream(SpecConfig(tokens=PAGE - 1, batch=1, proposer="model"))
    scheduler.plan()
    drafts = list(range(10, 9 + PAGE))  # the last one completes a page
    scheduler.process_result(StepResult([*drafts, NO_TOKEN], errors={PAGE - 1: NON_FINITE}, draft_tokens=[0, *drafts]))
    assert (sequence.error, sequence.tokens[PAGE + 1 :]) == (NON_FINITE, drafts)
    assert cached(scheduler.pool, [*sequence.tokens, 0]) == PAGE


@pytest.mark.parametrize(
    ("proposer", "streams", "drafts"), [("chain", 1, True), ("chain", 8, False), ("lookup", 8, True)]
)
def test_a_pipeline_drafts_only_if_that_repays_the_stages_that_wait_for_the_proposer(proposer, streams, drafts):
    scheduler = make_scheduler(pages=1000, step_tokens=30)
    spec_config = SpecConfig(tokens=2, batch=8, proposer=proposer, costs=CHAIN)
    scheduler.limits = replace(scheduler.limits, spec_config=spec_config, stages=4)
    for age in range(streams):
        scheduler.reserve(sequence := Sequence(age, "", [7] * PAGE, SamplingParams(99), age))
        scheduler.adopt(sequence, StepResult([7]))
    for _ in range(12):
        spans = len(scheduler.plan())
        scheduler.process_result(StepResult([7] * spans, draft_tokens=[7] * spans))
    assert any(each.spec_stats for each in scheduler.running) == drafts


def test_deferred_sampling_waits_for_the_proposed_tokens():
    scheduler, sequence = stream(SpecConfig(tokens=2, batch=1, proposer="model"))
    sequence.options = SequenceOptions(PAGE, LogitsProcessorParams(repetition_penalty=1.2))
    assert scheduler.plan_proposal(scheduler.plan()) and not scheduler.plan_inter_step_ops()
    scheduler.process_result(StepResult([], draft_tokens=[0, 10, 11]))
    [sample] = scheduler.plan_inter_step_ops().samples
    assert [draft.token for draft in sample.drafts] == [10, 11]


def test_drafts_that_fail_cost_little_and_drafting_resumes_once_they_succeed():
    scheduler, _ = stream(SpecConfig(tokens=4, batch=1, proposer="model", costs=BLOCK))
    in_flight = deque([len(scheduler.plan())])

    def run(steps, draft_token):
        """Each step's draft tokens. Every step is planned while another is in flight."""
        planned = []
        for _ in range(steps):
            in_flight.append(len(scheduler.plan()))
            planned.append(in_flight[-1] - 1)
            spans = in_flight.popleft()
            scheduler.process_result(StepResult([7] * spans, draft_tokens=[draft_token] * spans))
        return planned

    assert run(20, draft_token=0)[0] == 4
    failing = run(400, draft_token=0)
    assert set(failing) == {0, 1} and sum(failing) * BLOCK.step < 0.006 * len(failing)
    assert run(100, draft_token=7)[-1] == 4
