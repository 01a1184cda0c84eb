"""Automatic roles and load shedding, with the real routers and nodes on virtual time."""

import random
from itertools import count, pairwise, takewhile

import pytest
from msgspec.structs import replace

from kvrelay.bench.datasets import BLOCK_TOKENS, TraceRequest
from kvrelay.router.routing.role_balancer import HOLD_SECONDS
from kvrelay.sim.replay import ClusterLayout, TraceReplay
from tests.support.profiles import PROFILE

LONG_PROMPT, LONG_ANSWER = (4000, 3), (1000, 600)  # which take a node for about 0.5 s and 0.7 s
FIRST_BLOCKS = 6  # of a conversation
QUICK = replace(PROFILE, page_size=256)


def arrivals(lengths, rate, start, end):
    rng = random.Random(0)
    times = takewhile(lambda at: at < end, (start + (n + rng.random()) / rate for n in count()))
    return [TraceRequest(*lengths, at) for at in times]


def conversations(rate, seconds, seed):
    """Each has eight turns, 4 s apart on average, and each turn adds a block to the prompt."""
    rng, requests = random.Random(seed), []
    for number, first in enumerate(arrivals(LONG_PROMPT, rate, 0, seconds)):
        at = first.at
        for blocks in range(FIRST_BLOCKS, FIRST_BLOCKS + 8):
            names = tuple(100 * number + block for block in range(blocks))
            requests.append(TraceRequest(blocks * BLOCK_TOKENS, 60, at, names))
            at += rng.uniform(2, 6)
    return sorted((each for each in requests if each.at < seconds), key=lambda each: each.at)


def roles_at(replay, time):
    roles = {node.name: "shared" for node in replay.nodes}
    return [*(roles | {each.node: each.role for each in replay.role_changes if each.at <= time}).values()]


@pytest.mark.parametrize("routers", [pytest.param(1, marks=pytest.mark.long), 3])
def test_roles_follow_the_traffic_without_flapping_or_a_failed_request(routers):
    requests = arrivals(LONG_PROMPT, 7, 0, 20) + arrivals(LONG_ANSWER, 6, 20, 50)
    replay = TraceReplay(QUICK, ClusterLayout(0, 6, target_itl=40, auto_roles=True, routers=routers), requests)
    replies = replay.run()

    assert not any(reply.refusal for reply in replies)
    assert roles_at(replay, 20).count("prefill") >= 4 and roles_at(replay, 50).count("prefill") == 1
    assert all(reply.handed_off for reply in replies if 6 < reply.request.at < 12)
    for node in replay.nodes:
        times = [change.at for change in replay.role_changes if change.node == node.name]
        assert len(times) <= 3 and all(later >= earlier + HOLD_SECONDS - 1 for earlier, later in pairwise(times))
        assert {router.registry.nodes[node.name].assignment.number for router in replay.routers} == {len(times)}
        node.scheduler.pool.audit(set())


def test_a_lightly_loaded_pool_stays_shared():
    replay = TraceReplay(QUICK, ClusterLayout(0, 4, target_itl=40, auto_roles=True), arrivals(LONG_PROMPT, 1, 0, 60))
    replay.run()
    assert not replay.role_changes


@pytest.mark.parametrize(
    ("nodes", "rate", "seed"), [(8, 2.5, 0), (12, 3, 1), pytest.param(32, 9, 2, marks=pytest.mark.long)]
)
def test_roles_do_not_chase_the_prompts_that_moving_conversations_would_cause(nodes, rate, seed):
    layout = ClusterLayout(0, nodes, target_itl=40, target_ttft=2000, auto_roles=True)
    replay = TraceReplay(replace(QUICK, host_tokens=10**6), layout, conversations(rate, 50, seed))
    turns = [each for each in replay.run() if len(each.request.blocks) > FIRST_BLOCKS and not each.refusal]

    assert not replay.role_changes
    assert sum(each.cached_tokens > 0 for each in turns) > 0.97 * len(turns)


def test_shedding_keeps_goodput_level_where_a_queue_loses_all_of_it():
    def goodput(rate, target_ttft):
        requests = arrivals(LONG_PROMPT, rate, 0, 20)
        replies = TraceReplay(QUICK, ClusterLayout(2, 1, target_ttft=target_ttft), requests).run()
        return sum(each.request.at > 10 and each.first_token < each.request.at + 2 for each in replies) / 10

    at_capacity = goodput(4, target_ttft=None)
    assert goodput(8, target_ttft=None) == 0 and goodput(8, target_ttft=2000) >= 0.95 * at_capacity > 3.5


def test_a_full_node_of_a_pool_hands_a_conversation_to_a_node_with_room():
    first, second = (
        TraceRequest(blocks * BLOCK_TOKENS, 600, at, tuple(range(blocks))) for blocks, at in [(12, 0), (13, 2)]
    )
    layout = ClusterLayout(0, 2, target_itl=40, target_ttft=2000, auto_roles=True)
    replay = TraceReplay(replace(QUICK, pool_tokens=20 * BLOCK_TOKENS), layout, [first, second])
    stayed, moved = replay.run()

    assert not stayed.handed_off and moved.handed_off and moved.first_token < second.at + 2
    assert [node.scheduler.counters.prompt_tokens_computed for node in replay.nodes] == [second.prompt_tokens, 0]
    assert replay.nodes[1].scheduler.counters.tokens_generated == 600
    for node in replay.nodes:
        node.scheduler.pool.audit(set())
