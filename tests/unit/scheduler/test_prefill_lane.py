"""The choice between the prefill lane and mixed steps, and of the lane's partition, on virtual time."""

from dataclasses import replace

import numpy as np
import pytest

from kvrelay.protocol.sampling_params import OutputOptions, SequenceOptions
from kvrelay.scheduler.step import is_for_lane
from tests.unit.scheduler.timed_steps import (
    DENSE,
    MOE,
    PARTITIONS,
    TimedScheduler,
    gaps_of,
    prefill_rate,
    start_streams,
)


def lane_partitions(node):
    return [plan[0].partition.decode_sms for plan in node.steps if is_for_lane(plan)]


def with_streams(device, target, count, context):
    node = TimedScheduler(device, target, partitions=PARTITIONS)
    streams = start_streams(node, count, context, new_tokens=4000)
    node.steps.clear()
    return node, streams


def test_an_moe_model_prefills_much_faster_in_the_lane_within_the_same_target():
    node, streams = with_streams(MOE, 25, 10, 12_000)
    start_streams(mixed := TimedScheduler(MOE, 25), 10, 12_000)
    assert prefill_rate(node, 12_288) > 1.35 * prefill_rate(mixed, 12_288)
    assert np.percentile(gaps_of(streams), 99) <= 25
    assert gaps_of(streams).max() < 30


def test_decode_gets_the_fewest_sms_that_meet_the_target():
    chosen = []
    for streams in 6, 10, 14:
        node, _ = with_streams(MOE, 25, streams, 12_000)
        prefill_rate(node, 12_288)
        chosen.append(lane_partitions(node)[-1])
    assert chosen == [28, 36, 44]


@pytest.mark.parametrize(
    ("device", "streams", "context", "prompt"),
    [(DENSE, 1, 1000, 12_000), (MOE, 24, 12_000, 12_000), (MOE, 10, 12_000, 1500)],
    ids=["mixed steps are faster", "no partition meets the target", "the prompts are short"],
)
def test_the_lane_is_left_idle_if(device, streams, context, prompt):
    node, _ = with_streams(device, 25, streams, context)
    prefill_rate(node, prompt)
    node.steps.clear()
    prefill_rate(node, prompt)
    assert not lane_partitions(node)


def test_a_lane_that_stalls_decode_is_given_up():
    node, streams = with_streams(replace(MOE, decode_factor=3), 25, 10, 12_000)
    for stream in streams:
        stream.times.clear()
    prefill_rate(node, 12_000)
    assert not lane_partitions(node)
    assert node.scheduler.counters.lane_tokens
    assert np.percentile(gaps_of(streams), 99) <= 25


def test_each_phase_gets_the_whole_gpu_back_when_it_is_alone():
    node = TimedScheduler(MOE, 20, partitions=PARTITIONS)
    start_streams(node, 4, 4000, new_tokens=300)
    prefill_rate(node, 12_000, prompts=1)
    assert lane_partitions(node)
    node.steps.clear()
    node.run(until=lambda: len(node.steps) == 10)
    assert not any(plan[0].partition for plan in node.steps[2:])
    node.send(100_000, 1)
    node.run()
    assert lane_partitions(node)
    assert [(len(span.tokens), span.partition) for [span] in node.steps[-3:-1]] == [(8192, None)] * 2


def test_the_lane_leaves_the_last_token_and_never_takes_a_single_one():
    node, _ = with_streams(MOE, 25, 10, 12_000)
    prefill_rate(node, 2 * 4096 + 2, prompts=1)
    assert [len(span.tokens) for plan in node.steps if is_for_lane(plan) for span in plan] == [4096, 4095, 2]


def test_a_prompt_whose_logprobs_are_wanted_goes_through_mixed_steps():
    node, _ = with_streams(MOE, 25, 10, 12_000)
    reply = node.send(9000, 1, options=SequenceOptions(9000, outputs=OutputOptions(prompt_from=1)))
    node.run(until=lambda: reply.times)
    assert not lane_partitions(node)
