"""The simulator and its default profile, against figures that were measured on an H100 with the Llama 8B shape."""

import numpy as np
import pytest
from msgspec.structs import replace

from kvrelay.bench.datasets import TraceRequest
from kvrelay.sim.planner import load_profile
from kvrelay.sim.replay import ClusterLayout, TraceReplay

# The link is as within one card, and these runs did not spread prompts.
H100 = replace(load_profile(None, link_speed=375, is_split=True), spread_steps=1)


def within_15_percent(*measured):
    return pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize(
    ("step_tokens", "mean_gap_ms", "longest_gap_ms", "tokens_per_s"),
    [(256, 14.66, 15.7, 16_775), (384, 18.18, 21.2, 20_571), (512, 19.99, 22.6, 25_111), (768, 26.96, 30.7, 28_116)],
)
def test_a_prompt_of_12_288_tokens_beside_ten_long_streams(step_tokens, mean_gap_ms, longest_gap_ms, tokens_per_s):
    """The streams share their prompt, as that is quicker to simulate, and takes the same time in a step."""
    streams = [TraceRequest(12_000, 250, blocks=tuple(range(24)))] * 10
    layout = ClusterLayout(0, 1, step_tokens)
    stream, *_, prompt = TraceReplay(H100, layout, [*streams, TraceRequest(12_288, 1, at=1.5)]).run()
    ends = stream.first_token + stream.gaps.cumsum()
    gaps = stream.gaps[(ends > 1.55) & (ends < prompt.first_token)]
    simulated = 1000 * gaps.mean(), 1000 * gaps.max(), 12_288 / (prompt.first_token - 1.5)
    assert simulated == within_15_percent(mean_gap_ms, longest_gap_ms, tokens_per_s)


@pytest.mark.parametrize(
    ("step_tokens", "median_gap_ms", "p99_gap_ms", "ttft_ms"),
    [(2048, 7.2, 62.3, 244), (8192, 7.2, 189.3, 229)],
)
def test_the_interference_workload(step_tokens, median_gap_ms, p99_gap_ms, ttft_ms):
    requests = [TraceRequest(512, 768)] * 32 + [TraceRequest(8192, 16, at=0.5 + 0.6 * n) for n in range(13)]
    replies = TraceReplay(H100, ClusterLayout(0, 1, step_tokens), requests).run()
    gaps = np.concatenate([reply.gaps[32:] for reply in replies[:32]])
    ttft = np.median([reply.first_token - reply.request.at for reply in replies[32:]])
    assert (*1000 * np.percentile(gaps, [50, 99]), 1000 * ttft) == within_15_percent(median_gap_ms, p99_gap_ms, ttft_ms)


@pytest.mark.parametrize(("prefill", "ms"), [(0, 105.9), (1, 110.2)])
def test_the_time_to_the_second_token_with_and_without_a_handoff(prefill, ms):
    [reply] = TraceReplay(H100, ClusterLayout(prefill, 1), [TraceRequest(4096, 2)]).run()
    assert (1000 * reply.ended,) == within_15_percent(ms)


def test_the_backlog_workload_on_a_shared_node():
    """Two clients send six prompts without pause, so each is added to the trace when the one two before it ends."""
    gpu, layout = replace(H100, spread_steps=16), ClusterLayout(0, 1, target_itl=20)
    requests = [TraceRequest(12_000, 900)] * 10
    began = max(reply.first_token for reply in TraceReplay(gpu, layout, requests).run())
    times = [began, began]
    for _ in range(3):
        requests += [TraceRequest(12_288, 1, at) for at in times]
        replies = TraceReplay(gpu, layout, requests).run()
        times = [reply.ended for reply in replies[-2:]]
    streams, prompts = replies[:10], replies[10:]
    ends = np.concatenate([stream.first_token + stream.gaps.cumsum() for stream in streams])
    gaps = 1000 * np.concatenate([stream.gaps for stream in streams])[(ends > began) & (ends < max(times))]
    ttfts = [1000 * np.median([each.first_token - each.request.at for each in group]) for group in (streams, prompts)]
    simulated = 6 * 12_288 / (max(times) - began), *np.percentile(gaps, [50, 99]), *ttfts
    assert simulated == within_15_percent(23_501, 17.8, 19.5, 2157, 1032)
