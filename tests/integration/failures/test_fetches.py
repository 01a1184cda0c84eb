"""Fetches of a conversation's KV under faults, the quarantine on a prefill node, and writers that strand pages."""

from dataclasses import replace
from itertools import pairwise

import pytest

from chaos.sim.memory import PAGE
from chaos.sim.node import LONG_WINDOW, RECURRENT, WINDOW
from kvrelay.handoff import backoff, prefix_fetch
from kvrelay.protocol.sampling_params import SamplingParams

ANSWER = 9  # tokens, of which the last is never computed


def first_turn(scene):
    request = scene.ask(ANSWER, length=2 * PAGE)
    scene.finish()
    return request


def next_turn(scene, last):
    return scene.router.ask([*last.routed.prompt, *last.tokens, 1, 2, 3], SamplingParams(ANSWER))


def start_fetch(scene, prefill):
    """Returns in the middle of a fetch from a decode node with a write delay."""
    request = next_turn(scene, first_turn(scene))
    assert scene.run_until(lambda: prefill.role.handoffs.incoming.awaiting, 1)
    scene.clock.run(0.1)
    return request


@pytest.mark.parametrize("states", [(), (WINDOW,), (RECURRENT,), (WINDOW, LONG_WINDOW, RECURRENT)])
@pytest.mark.parametrize(("prefill_tp", "decode_tp"), [(1, 4), (4, 2)])
def test_no_kv_is_computed_twice_although_the_turns_go_to_new_prefill_nodes(scene, states, prefill_tp, decode_tp):
    model = {"state_specs": states, "spare_tail_pages": 30}
    scene.add("decode", tp=decode_tp, **model)
    prefill = scene.add("prefill", tp=prefill_tp, **model)
    request = first_turn(scene)
    for is_new in (False, True, False):
        if is_new:
            prefill.kill()
            prefill = scene.add("prefill", tp=prefill_tp, **model)
        before = prefill.scheduler.counters.prompt_tokens_computed
        request = next_turn(scene, request)
        scene.finish()
        assert prefill.scheduler.counters.prompt_tokens_computed - before == 1 + 3
    assert scene.counts.retries == 0


@pytest.mark.parametrize("without", ["decode", "prefill"])
def test_either_node_can_do_without_fetches(scene, without):
    _, prefill = (scene.add(role, fetches=role != without) for role in ("decode", "prefill"))
    next_turn(scene, first_turn(scene))
    scene.finish()
    assert (prefill.scheduler.counters.fetched_tokens, prefill.scheduler.counters.failed_fetches) == (0, 0)


@pytest.mark.parametrize("fault", ["fail_write=1", "fail_slot=1@1"])
def test_a_failed_fetch_is_computed_and_a_peer_that_keeps_failing_is_asked_less_often(scene, fault):
    scene.add("decode", tp=2, faults=fault)
    prefill = scene.add("prefill")

    def is_asked():
        before = scene.fetches
        next_turn(scene, first_turn(scene))
        scene.finish(within=1)
        return scene.fetches > before

    assert [is_asked() for _ in range(4)] == [True] * prefix_fetch.FAILURES_IN_A_ROW + [False]
    scene.clock.run(prefix_fetch.FIRST_PAUSE)
    assert [is_asked(), is_asked()] == [True, False]
    assert (scene.counts.retries, prefill.scheduler.counters.failed_fetches) == (0, 6)


def test_a_prefix_that_leaves_the_cache_while_it_is_sent_is_computed(scene):
    decode, prefill = scene.add("decode", faults="write_delay=0.5"), scene.add("prefill")
    start_fetch(scene, prefill)
    decode.scheduler.flush()
    scene.finish()
    assert (scene.counts.retries, prefill.scheduler.counters.failed_fetches) == (0, 1)


def test_a_state_that_is_evicted_and_overwritten_while_it_is_sent_is_not_used(scene):
    model = {"state_specs": (RECURRENT,), "spare_tail_pages": 4}
    scene.add("decode", faults="write_delay=3", **model)
    start_fetch(scene, prefill := scene.add("prefill", **model))
    for _ in range(4):
        scene.ask(3 * PAGE)
    scene.finish()
    assert prefill.scheduler.counters.failed_fetches == 1


def test_a_fetch_holds_up_no_other_job(scene):
    scene.add("decode", faults="write_delay=3")
    turn = start_fetch(scene, scene.add("prefill"))
    other = scene.ask()
    scene.clock.run(1)
    assert (other.is_answered, turn.tokens) == (True, [])
    scene.finish()


def test_the_pages_of_a_fetch_stay_in_quarantine_until_its_frozen_writer_resumes(scene):
    decode, prefill = scene.add("decode", faults="write_delay=0.5"), scene.add("prefill")
    start_fetch(scene, prefill)
    decode.freeze(20)
    scene.add("decode")
    scene.clock.run(15)
    assert prefill.memory.counts().quarantined and not scene.router.waiting
    scene.finish()
    assert prefill.alive


def test_a_prefill_node_whose_pages_are_stuck_declines_what_needs_them_and_is_restarted(scene):
    decode, prefill = scene.add("decode", faults="write_delay=0.5"), scene.add("prefill", pages=8)
    start_fetch(scene, prefill)
    decode.kill(vanish=True)
    successor = scene.add("decode")
    scene.clock.run(10)
    large = scene.ask(length=7 * PAGE)
    scene.finish(within=2)
    assert (large.routed.failures, successor.scheduler.counters.prompt_tokens_computed >= 7 * PAGE) == ([], True)
    assert scene.run_until(lambda: not prefill.alive, 40) and "stuck in quarantine" in prefill.loop.restart_reason


def test_a_prefill_node_whose_writes_time_out_is_paired_with_restarted_decode_nodes_ever_more_rarely(scene):
    scene.restart_seconds = 1
    scene.add("decode", slots=3, quarantine_seconds=3)
    scene.add("prefill", timeouts=1)
    for _ in range(100):
        scene.ask()
        scene.clock.run(2)
    first, second = (later - earlier for earlier, later in pairwise(sorted(scene.deaths.values())))
    assert backoff.FIRST_SECONDS < first < 2 * backoff.FIRST_SECONDS < second


def test_such_a_node_keeps_its_other_peers_and_is_paired_again_later(scene):
    spent = scene.add("decode", slots=3, quarantine_seconds=3)
    prefill = scene.add("prefill", timeouts=1)
    scene.ask()
    other = scene.add("decode")
    prefill.spec = replace(prefill.spec, timeouts=0)
    assert scene.run_until(lambda: not spent.alive, 20)
    successor = scene.add("decode")

    def handed_off():
        nodes = other, successor
        before = [node.scheduler.counters.kv_bytes_received for node in nodes]
        scene.ask(), scene.ask()
        scene.finish()
        return [node.scheduler.counters.kv_bytes_received > each for node, each in zip(nodes, before, strict=True)]

    scene.clock.run(1)
    assert handed_off() == [True, False]
    scene.clock.run(backoff.FIRST_SECONDS)
    assert handed_off() == [True, True]


def test_a_write_that_fails_because_its_peer_has_died_counts_against_nobody(scene):
    decode, prefill = scene.add("decode"), scene.add("prefill", timeouts=1)
    scene.ask()
    assert scene.run_until(lambda: prefill.ranks.timed_out, 1)
    decode.kill()
    scene.clock.run(2)
    assert prefill.loop.report.only_peers is None
