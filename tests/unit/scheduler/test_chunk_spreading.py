"""Prompts that are spread over the steps of running streams, on virtual time."""

from dataclasses import replace
from random import Random

import pytest

from kvrelay.protocol.sampling_params import OutputOptions, SequenceOptions
from tests.unit.scheduler.timed_steps import DENSE, TimedScheduler, prefill_rate, start_streams

COLOCATED = replace(DENSE, graph_rows=tuple(rows for rows in DENSE.graph_rows if rows <= 512))


def node_with_streams(streams, target=None):
    node = TimedScheduler(COLOCATED, target, spread_steps=16)
    start_streams(node, streams, 200)
    node.steps.clear()
    return node


def rows_of_mixed_steps(node):
    return [rows for step in node.steps if (rows := sum(len(span.tokens) for span in step)) > len(step)]


@pytest.mark.parametrize("target", [None, 20])
def test_a_prompt_takes_the_spare_rows_of_each_step(target):
    node = node_with_streams(6, target)
    prefill_rate(node, 2000, prompts=2)  # so that a shared node knows the time of a chunk
    node.steps.clear()
    prefill_rate(node, 800, prompts=1)
    assert rows_of_mixed_steps(node) == [256, 256, 256, 56]


@pytest.mark.parametrize(("tokens", "prompts"), [(5000, 1), (3000, 3), (20_000, 1), (700, 3)])
def test_each_prompt_is_done_within_its_steps(tokens, prompts):
    node = node_with_streams(6)
    prefill_rate(node, tokens, prompts)
    rows = rows_of_mixed_steps(node)
    assert 256 in rows and len(rows) <= 16 + prompts - 1
    assert sum(each > 512 for each in rows) <= 2, "steps outside CUDA graphs are few and long"


def test_prompts_beside_few_streams_are_not_spread():
    node = node_with_streams(5)
    prefill_rate(node, 800, prompts=3)
    assert rows_of_mixed_steps(node) == [2405]


def test_the_last_prompts_of_a_batch_are_not_spread():
    node = TimedScheduler(COLOCATED, None, spread_steps=16)
    replies = [node.send(1000, 20) for _ in range(25)]
    node.run(until=lambda: replies[-1].times)
    assert len(node.steps) == 4


def test_a_prompt_that_no_cuda_graph_takes_is_not_spread():
    node = node_with_streams(6)
    reply = node.send(800, 1, options=SequenceOptions(800, outputs=OutputOptions(prompt_from=1)))
    node.run(until=lambda: reply.times)
    assert rows_of_mixed_steps(node) == [806]


def test_spreading_raises_the_throughput_of_a_closed_loop():
    rng = Random(0)
    requests = [(rng.randint(200, 1400), rng.randint(50, 250)) for _ in range(120)]
    whole, spread = (TimedScheduler(COLOCATED, None, spread_steps=steps) for steps in (1, 16))
    for node in whole, spread:
        node.closed_loop(32, requests)
    assert spread.run() < 0.95 * whole.run()
