"""What becomes of a hand-off that fails, and of the pair that failed it."""

import pytest

from kvrelay.faults import NO_FAULTS
from kvrelay.protocol.events import Disconnected, Stopping
from kvrelay.protocol.sampling_params import SamplingParams


def sent(node):
    return node.scheduler.counters.kv_bytes_sent


@pytest.mark.parametrize("fault", ["fail_job=1", "fail_write=1@1", "fail_slot=1@0"])
def test_a_job_that_the_prefill_node_refuses_or_fails_is_retried_within_1_s(scene, fault):
    decode = scene.add("decode")
    scene.add("prefill", tp=2, faults=fault)
    scene.ask()
    scene.finish(within=1)
    assert (scene.counts.local_retries, decode.scheduler.counters.prompt_tokens_computed) == (1, 10)


def test_the_last_attempt_is_a_local_prefill(scene):
    scene.add("decode", faults="fail_check=1")
    prefills = [scene.add("prefill") for _ in range(5)]
    scene.ask()
    scene.finish()
    assert (scene.counts.retries, scene.counts.local_retries, sum(sent(node) > 0 for node in prefills)) == (3, 1, 3)


def test_a_request_that_kills_its_nodes_stops_at_its_budget(scene):
    decodes = [scene.add("decode", step_seconds=9) for _ in range(6)]
    request = scene.ask()
    while scene.run_until(lambda: any(node.role.sequences for node in scene.nodes()), 2):
        next(node for node in scene.nodes() if node.role.sequences).kill()
    assert (request.refusal.status, sum(node.alive for node in decodes)) == (503, 2)


def test_50_jobs_that_end_on_the_prefill_node_alone_end_on_the_decode_node_within_1_s(scene):
    decode, prefill = scene.add("decode", pages=400, slots=100), scene.add("prefill", step_seconds=5)
    for _ in range(50):
        scene.ask()
    scene.clock.run(0.1)
    assert prefill.role.sequences == 50
    prefill.post(Disconnected(decode.name))
    assert scene.run_until(lambda: scene.counts.retries == 50, 1)
    scene.finish()


@pytest.mark.parametrize(("failures", "pause"), [(1, 0), (10, 4.5)])
def test_a_pair_that_has_failed_is_in_use_again_within_5_s(scene, failures, pause):
    scene.add("decode")
    prefill = scene.add("prefill", faults="fail_slot=1")
    for _ in range(failures):
        scene.ask()
    scene.finish()
    prefill.faults, before = [NO_FAULTS], scene.counts.retries
    scene.clock.run(pause)
    for _ in range(3):
        offered = scene.jobs_offered
        scene.ask()
        scene.finish()
        assert (scene.jobs_offered, scene.counts.retries) == (offered + 1, before)


def test_a_pair_that_keeps_failing_is_tried_by_one_sequence_in_4_s(scene):
    scene.add("decode"), scene.add("prefill", faults="fail_job=1")
    for _ in range(40):
        scene.ask()
        scene.clock.run(0.25)
    scene.finish()
    assert (scene.counts.retries, scene.counts.rested) == (6 + 2, 32)


def test_cancels_and_bad_requests_count_against_nobody(scene):
    scene.add("decode", pages=200, slots=40), scene.add("prefill", faults="write_delay=0.2")
    for _ in range(10):
        leaving, bad = scene.ask(), scene.router.ask([999], SamplingParams(1))
        scene.clock.run(0.1)
        scene.router.leave(leaving)
        assert bad.refusal.status == 400
    good = scene.ask()
    scene.settle(5)
    assert (good.is_answered, scene.jobs_offered, scene.counts.retries) == (True, 11, 0)


def test_the_first_request_after_a_restart_at_the_same_address_goes_through_the_new_node(scene):
    scene.add("decode")
    old = scene.add("prefill")
    old.kill()
    new = scene.start(old.spec, old.host)
    scene.clock.run(1)
    scene.ask()
    scene.finish(within=1)
    assert (sent(new), scene.counts.retries) == (3 * new.record.page_bytes[0], 0)


def test_a_prefill_node_that_is_leaving_costs_no_attempt(scene):
    scene.add("decode")
    leaving, _ = scene.add("prefill", step_seconds=0.5), scene.add("prefill")
    scene.ask(), scene.ask()
    scene.clock.run(0.01)
    leaving.post(Stopping())
    requests = [scene.ask() for _ in range(4)]
    scene.clock.run(0.015)
    assert {status for request in requests for status in request.routed.declined.values()} == {503}
    assert not any(request.routed.failures for request in requests)
    scene.finish()


def test_a_prefill_node_that_is_told_to_stop_exits_only_after_its_last_transfer(scene):
    decode, prefill = scene.add("decode"), scene.add("prefill", faults="write_delay=2")
    scene.ask(), scene.ask()
    scene.clock.run(0.1)
    prefill.post(Stopping())
    scene.finish()
    received = decode.scheduler.counters.kv_bytes_received
    assert (prefill.alive, scene.counts.retries, received) == (False, 0, 6 * prefill.record.page_bytes[0])


def test_a_node_that_has_lost_a_router_s_connection_says_which_sequences_went_with_it(scene):
    decode = scene.add("decode")
    scene.ask(100)
    scene.clock.run(0.1)
    decode.post(Disconnected("r0"))
    scene.finish()
    assert scene.counts.moves == 1
