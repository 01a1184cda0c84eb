import msgspec
import pytest

from kvrelay.bench.datasets import TraceRequest
from kvrelay.scheduler.step_cost import StepWork
from kvrelay.sim.replay import ClusterLayout, TraceReplay
from tests.support.profiles import PROFILE, TIMES, chats

MESSAGES = 0.003  # seconds, at the most


def test_a_lone_request_takes_the_sum_of_its_steps():
    [answer] = TraceReplay(PROFILE, ClusterLayout(0, 1), [TraceRequest(1500, 200)]).run()
    prompt = sum(TIMES.seconds(StepWork.of([span])) for span in [(0, 1024), (1024, 476)])
    assert 0 < answer.first_token - (0.002 + 1500e-6 + prompt) < MESSAGES
    decode = sum(TIMES.seconds(StepWork(1, context)) for context in range(1500, 1699))
    assert answer.ended - answer.first_token == pytest.approx(decode, abs=1e-6)


def test_a_slow_link_delays_the_first_token_by_its_bytes():
    slow = msgspec.structs.replace(PROFILE, link=msgspec.structs.replace(PROFILE.link, bytes_per_second=1e7))
    [answer] = TraceReplay(slow, ClusterLayout(1, 1), [TraceRequest(1024, 2)]).run()
    first_band = TIMES.seconds(StepWork.of([(0, 1024)])) / 4
    assert answer.handed_off and 0 < answer.first_token - (0.003 + first_band + 1.024 + 0.002) < MESSAGES


@pytest.mark.parametrize(
    ("layout", "on_gpu"),
    [
        (ClusterLayout(0, 1, 128), {}),
        (ClusterLayout(0, 2, None, "round_robin"), {}),
        (ClusterLayout(1, 1), {}),
        (ClusterLayout(0, 1), {"spread_steps": 16, "pads_steps": True}),
    ],
)
def test_skipping_steps_changes_no_time(layout, on_gpu):
    roomy = msgspec.structs.replace(PROFILE, pool_tokens=2**17, page_size=64, **on_gpu)
    quick, exact = (TraceReplay(roomy, layout, chats(16, 0.2), exact).run() for exact in (False, True))
    assert [each.cached_tokens for each in quick] == [each.cached_tokens for each in exact]
    for moment in ("first_token", "ended"):
        ours, theirs = ([getattr(each, moment) for each in answers] for answers in (quick, exact))
        assert ours == pytest.approx(theirs, abs=0.002)
    for ours, theirs in zip(quick, exact, strict=True):
        assert ours.gaps == pytest.approx(theirs.gaps, abs=0.002)


def test_a_prompt_lengthens_one_gap_of_a_stream_for_each_of_its_chunks():
    stream, _ = TraceReplay(PROFILE, ClusterLayout(0, 1, 257), [TraceRequest(16, 300), TraceRequest(1024, 1, 1)]).run()
    assert len(stream.gaps) == 299 and stream.gaps.sum() == pytest.approx(stream.ended - stream.first_token, abs=1e-3)
    chunks = [TIMES.seconds(StepWork.of([(100, 1), (start, 256)])) for start in range(0, 1024, 256)]
    assert stream.gaps[stream.gaps > 0.011] == pytest.approx(chunks, rel=0.01)


def test_a_gpu_spreads_a_prompt_over_steps_that_it_pads_to_their_graphs():
    gpu = msgspec.structs.replace(PROFILE, spread_steps=16, pads_steps=True)
    requests = [TraceRequest(16, 300), TraceRequest(16, 300), TraceRequest(3 * 254 + 70, 1, 1)]
    gaps = TraceReplay(gpu, ClusterLayout(0, 1), requests).run()[0].gaps
    steps = [TIMES.seconds(StepWork(rows, pairs=1)) for rows in (256, 256, 256, 96)]
    assert gaps[gaps > 0.012] == pytest.approx(steps, abs=0.002)


def test_a_replicas_prompt_delays_the_streams_of_its_own_node_only():
    def longest_gap(layout):
        return TraceReplay(PROFILE, layout, [TraceRequest(16, 300), TraceRequest(1024, 1, 1)]).run()[0].gaps.max()

    assert longest_gap(ClusterLayout(0, 2)) < 0.011
    chunk = TIMES.seconds(StepWork.of([(0, 1024)]))
    assert longest_gap(ClusterLayout(0, 2, decode_dp=2, exchange_us=10)) == pytest.approx(chunk + 1024 * 10e-6)


def test_replicas_that_hand_off_and_step_together_take_as_long_as_nodes_for_a_lone_request():
    layouts = ClusterLayout(2, 2), ClusterLayout(2, 2, prefill_dp=2, decode_dp=2)
    [alone], [together] = (TraceReplay(PROFILE, each, [TraceRequest(1500, 50)]).run() for each in layouts)
    assert together.handed_off and together.ended == pytest.approx(alone.ended, abs=0.001)


@pytest.mark.parametrize("chunks", [1, 7])
def test_stages_compute_a_prompts_chunks_one_behind_the_other(chunks):
    flat = msgspec.structs.replace(TIMES, context=0, prefix=0, pair=0)
    profile = msgspec.structs.replace(PROFILE, steps=flat, token_bytes=1, request_token_seconds=0)
    [reply] = TraceReplay(profile, ClusterLayout(4, 1, prefill_pp=4), [TraceRequest(1024 * chunks, 2)]).run()
    sends = 3 * 1024 * profile.activation_bytes / profile.link.bytes_per_second
    assert reply.handed_off
    assert reply.first_token == pytest.approx((chunks + 3) / 4 * 0.1 + sends, abs=0.008)


@pytest.mark.parametrize(("host_tokens", "cached"), [(0, 0), (2**16, 2048)])
def test_a_host_cache_keeps_what_the_pool_has_evicted(host_tokens, cached):
    requests = [TraceRequest(2049, 1, n, tuple(range(4 * (n % 12), 4 * (n % 12) + 4))) for n in range(13)]
    profile = msgspec.structs.replace(PROFILE, host_tokens=host_tokens)
    assert TraceReplay(profile, ClusterLayout(0, 1), requests).run()[-1].cached_tokens == cached


def test_a_pool_that_overflows_retracts_and_leaks_nothing():
    small = msgspec.structs.replace(PROFILE, pool_tokens=4096)
    replay = TraceReplay(small, ClusterLayout(0, 1, 256), [TraceRequest(600, 900, n / 10) for n in range(6)])
    assert not any(answer.refusal for answer in replay.run())
    [node] = replay.nodes
    assert node.scheduler.counters.retractions and node.scheduler.counters.tokens_generated == 6 * 900
    node.scheduler.pool.audit(set())


def test_the_default_policy_finds_prefixes_that_round_robin_misses():
    def cached(policy):
        return sum(
            answer.cached_tokens
            for answer in TraceReplay(PROFILE, ClusterLayout(0, 4, None, policy), chats(30, 0.5)).run()
        )

    assert cached("cost") > 1.2 * cached("round_robin")


def test_a_request_that_no_node_could_hold_is_refused():
    huge, small = TraceReplay(PROFILE, ClusterLayout(1, 1), [TraceRequest(10**12, 1), TraceRequest(10, 1)]).run()
    assert huge.refusal and not small.refusal


def test_the_cluster_is_up_for_a_request_that_reaches_it_at_time_zero():
    no_overhead = msgspec.structs.replace(PROFILE, request_seconds=0, request_token_seconds=0)
    [reply] = TraceReplay(no_overhead, ClusterLayout(0, 1), [TraceRequest(10, 1)]).run()
    assert not reply.refusal
