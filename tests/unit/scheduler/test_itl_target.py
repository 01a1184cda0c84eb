"""A shared node's policy on virtual time, on devices whose step times it has to learn."""

from dataclasses import replace
from random import Random
from statistics import median

import numpy as np
import pytest

from kvrelay.protocol.messages import Sibling
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.step_cost import StepCostModel, StepWork
from kvrelay.scheduler.utilization import measure_utilization
from tests.unit.scheduler.timed_steps import (
    CPU,
    DENSE,
    MOE,
    Device,
    TimedScheduler,
    gaps_of,
    prefill_rate,
    start_streams,
)


@pytest.mark.parametrize(
    ("device", "target", "context", "best_fixed_rows"),
    [(DENSE, 20, 12_000, 256), (MOE, 25, 12_000, 512), (CPU, 250, 400, 48)],
)
def test_a_new_node_keeps_the_target_and_prefills_faster_than_any_fixed_chunk_that_does(
    device, target, context, best_fixed_rows
):
    rates = []
    for node in TimedScheduler(device, target), TimedScheduler(device, None, step_tokens=best_fixed_rows):
        streams = start_streams(node, 10, context)
        rates.append(prefill_rate(node, context, prompts=6))
        gaps = gaps_of(streams[:1])
        assert len(gaps) > 150 and sum(gaps > target) <= 5, "only the first steps of a size may miss it"
        assert gaps.max() < 1.5 * target
    assert rates[0] > 1.05 * rates[1]


def test_a_prompt_that_is_alone_gets_whole_steps():
    node = TimedScheduler(DENSE, 20)
    node.send(20_000, 3)
    node.run()
    assert [len(span.tokens) for [span] in node.steps] == [8192, 8192, 3616, 1, 1]


def test_short_prompts_share_a_step_within_the_target():
    node = TimedScheduler(DENSE, 20)
    streams = start_streams(node, 4, 2000)
    node.steps.clear()
    prefill_rate(node, 100, prompts=15)
    assert max(sum(len(span.tokens) > 1 for span in step) for step in node.steps) > 4
    assert gaps_of(streams).max() <= 20


def test_documents_keep_the_target_at_no_less_than_the_colocated_throughput():
    rng = Random(0)
    requests = [(rng.randint(4000, 20_000), rng.randint(100, 600)) for _ in range(32)]
    shared, colocated = TimedScheduler(DENSE, 20), TimedScheduler(DENSE, None)
    even, stalled = (node.closed_loop(12, requests) for node in (shared, colocated))
    assert shared.run() < colocated.run()
    assert np.percentile(gaps_of(even), 99) <= 20 < 200 < np.percentile(gaps_of(stalled), 99)
    assert gaps_of(even).max() < 30


def test_short_and_cached_prompts_pass_a_long_one():
    node, history = TimedScheduler(DENSE, 20), list(range(30_000))
    node.send(history, 1)
    start_streams(node, 2, 1000)
    long, short, next_turn = node.send(10_000, 1), node.send(3000, 1), node.send(history + [0] * 700, 1)
    node.run(until=lambda: long.times)
    assert next_turn.times < short.times < long.times


def test_only_so_many_prompts_pass_a_long_one():
    node = TimedScheduler(DENSE, 20)
    start_streams(node, 2, 1000)
    long = node.send(10_240, 1)
    short = node.closed_loop(8, [(400, 1)] * 60)
    node.run(until=lambda: long.times)
    assert sum(bool(reply.times) and reply.times < long.times for reply in short) == 19


def test_prompts_get_a_quarter_of_the_time_if_decoding_alone_misses_the_target():
    node = TimedScheduler(DENSE, 20)
    [stream, *_] = start_streams(node, 14, 30_000, new_tokens=4000)
    alone = median(stream.gaps_ms[-20:])
    prefill_rate(node, 8000)
    assert alone > 24
    assert 1.15 * alone < median(stream.gaps_ms[-20:]) < 1.35 * alone


def test_the_target_is_not_given_up_on_a_guess_at_the_time_of_decoding():
    """On this device, chunks are far slower than a GPU's, but decode steps are not. The node never has one alone."""
    node = TimedScheduler(Device({1: 2, 16: 3, 17: 30, 512: 60}, 10, 10, graph_rows=()), 40, 512)
    streams = [node.send(4000, 2000) for _ in range(6)]
    node.run(until=lambda: streams[-1].times)
    assert np.percentile(streams[0].gaps_ms, 95) <= 40


def test_a_target_that_no_chunk_meets_does_not_starve_prompts():
    node = TimedScheduler(replace(MOE, curve={1: 3, 16: 3, 17: 11, 1024: 15, 8192: 66}, graph_rows=()), 5)
    start_streams(node, 14, 100)
    assert prefill_rate(node, 4000) > 20_000


def test_a_burst_ends_as_soon_as_on_a_colocated_node():
    ends = []
    for node in TimedScheduler(DENSE, 20), TimedScheduler(DENSE, None):
        first = node.send(100, 300)
        node.run(until=lambda first=first: len(first.times) > 3)  # the others are still on their way
        for _ in range(31):
            node.send(2000, 300)
        ends.append(node.run())
    assert ends[0] < 1.01 * ends[1]


def test_each_choice_of_a_request_counts_towards_a_burst():
    node = TimedScheduler(DENSE, 20)
    node.send(100, 300)
    node.send(20_000, 1, siblings=[Sibling(100 + number, number) for number in range(15)])
    node.run(until=lambda: len(node.steps) == 2)
    assert [sum(len(span.tokens) for span in step) for step in node.steps] == [8192, 8192]


def test_a_burst_gets_whole_steps_only_once_earlier_streams_have_ended():
    node = TimedScheduler(DENSE, 20)
    [stream] = start_streams(node, 1, 1000, new_tokens=250)
    burst = [node.send(4000, 300) for _ in range(40)]
    node.run()
    assert np.percentile(stream.gaps_ms, 99) <= 20
    assert max(burst[0].gaps_ms) > 150


def test_the_target_holds_again_after_a_burst():
    node = TimedScheduler(DENSE, 20)
    streams = start_streams(node, 20, 1000)
    for stream in streams:
        stream.times.clear()
    prefill_rate(node, 10_000)
    assert np.percentile(gaps_of(streams), 99) <= 20


def test_a_queue_that_waits_for_memory_is_no_burst():
    node = TimedScheduler(DENSE, 20, pool_tokens=40_000)
    replies = [node.send(8000, 200 + 37 * (number % 5)) for number in range(30)]
    node.run()
    assert np.percentile(gaps_of(replies[4:]), 99) <= 20


def test_a_device_that_slows_down_is_followed_within_a_few_steps():
    node = TimedScheduler(DENSE, 20)
    [stream, *_] = start_streams(node, 4, 4000)
    prefill_rate(node, 10_000)
    stream.times.clear()
    node.device = replace(DENSE, curve={rows: 1.8 * ms for rows, ms in DENSE.curve.items()})
    prefill_rate(node, 10_000)
    assert 0 < sum(gap > 20 for gap in stream.gaps_ms) <= 6


@pytest.mark.parametrize("odd_seconds", [[3.0], [0.0], [0.03, 0.0]])
def test_a_pause_of_the_host_hardly_moves_the_model(odd_seconds):
    model, work = StepCostModel([256, 512]), StepWork.of([(5000, 1), (2000, 500)])
    for seconds in [0.015] * 50 + odd_seconds:
        model.fit(work, seconds)
    assert model.seconds(work) == pytest.approx(0.015, rel=0.06)


def test_steps_that_a_late_host_sees_end_together_do_not_make_steps_look_free():
    """The first of the two then seems to take twice its time, and the second none."""
    model, decodes, mixed = StepCostModel([256, 512]), StepWork(4, 20_000), StepWork.of([(5000, 1), (2000, 500)])
    for _ in range(20):
        model.fit(decodes, 0.006)
        model.fit(mixed, 0.015)
    for _ in range(20):
        model.fit(decodes, 0.021)
        model.fit(mixed, 0.0)
    assert model.seconds(mixed) > 0.012


def test_a_peers_prompts_take_none_of_the_room_for_streams():
    """Routers would pass over a prefill node with a long queue, as if its streams were about to miss the target."""
    node = TimedScheduler(DENSE, 20)
    start_streams(node, 2, 1000)
    streams = node.scheduler.running
    jobs = [Sequence(room, "peer", [0] * 100_000, SamplingParams(1), room, is_for_peer=True) for room in range(5)]
    alone, beside_jobs = (measure_utilization(node.scheduler, [], each) for each in (streams, streams + jobs))
    assert beside_jobs.spare_tokens == alone.spare_tokens > 0


def test_both_predictions_of_the_model_agree():
    model, decodes = StepCostModel([64, 256, 512]), [(5000, 1)] * 6
    for tokens, seconds in (58, 0.009), (250, 0.011), (506, 0.02):
        model.fit(StepWork.of([*decodes, (900, tokens)]), seconds)
    one_by_one = [model.seconds(StepWork.of([*decodes, (2000, tokens)])) for tokens in (58, 250, 506)]
    assert model.seconds_by_size(StepWork.of(decodes), 2000) == pytest.approx(one_by_one)
