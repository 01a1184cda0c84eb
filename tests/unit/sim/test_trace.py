import pytest

from kvrelay.bench.datasets import TraceRequest
from kvrelay.sim.replay import SyntheticPrompts, lru_hit_rate, scale_trace, trace_seconds
from tests.support.profiles import chats


def test_prompts_are_equal_as_far_as_their_blocks_are():
    prompts = SyntheticPrompts()
    one, other, again = (prompts(TraceRequest(1100, 1, blocks=blocks)) for blocks in [(7, 8, 9), (7, 1, 9), (7, 8, 9)])
    assert one == again and one[:512] == other[:512] and one[512:528] != other[512:528]
    assert prompts(TraceRequest(3, 1)) != prompts(TraceRequest(3, 1)) and len(prompts(TraceRequest(3, 1))) == 3


def test_an_lru_cache_keeps_a_prefix_for_longer_than_what_follows_it():
    trace = [TraceRequest(1024, 1, blocks=blocks) for blocks in [(1, 2), (3, 4), (1, 2)]]
    assert [lru_hit_rate(trace, tokens) * 3072 for tokens in (1024, 1536, 2048)] == pytest.approx([0, 512, 1023])


@pytest.mark.parametrize("copies", [0.5, 1, 7.5])
def test_a_scaled_trace_has_the_rate_that_is_asked_for(copies):
    requests = scale_trace(chats(2000, 0.5), 2 * copies, 900)
    assert len(requests) == pytest.approx(1800 * copies, rel=0.15)
    assert [each.at for each in requests] == sorted(each.at for each in requests) and requests[-1].at < 900


def test_copies_share_only_what_most_requests_have():
    trace = chats(300, 1)
    requests = scale_trace(trace, 1, 3 * trace_seconds(trace))  # three laps
    laps = [{block for each in requests[300 * lap : 300 * (lap + 1)] for block in each.blocks} for lap in range(3)]
    assert len(laps[0] & laps[1]) == len(laps[1] & laps[2]) == 1
    assert lru_hit_rate(requests, 10**9) == pytest.approx(lru_hit_rate(trace, 10**9), abs=0.002)
    at_once = scale_trace(trace, 3, trace_seconds(trace))
    assert lru_hit_rate(at_once, 10**9) <= lru_hit_rate(requests, 10**9)
