"""What the nodes say of where an attempt's time went."""

import pytest


def test_each_stage_is_told_apart(scene):
    scene.add("decode", slots=1)
    scene.add("prefill", step_seconds=1, faults="write_delay=3")
    first, second = scene.ask(1), scene.ask(1)
    scene.finish()
    [one], [other] = (request.routed.attempt_records for request in (first, second))
    assert (one.timing.handed_off, one.timing.queue, one.timing.prefill_queue) == (True, 0, 0)
    assert (0.5 < one.timing.prefill < 1.5, one.timing.transfer) == (True, pytest.approx(3, abs=0.05))
    assert other.timing.queue == pytest.approx(first.ended_at - first.asked_at, abs=0.05)


def test_a_local_prefill_has_no_transfer_and_a_failed_attempt_has_its_cause(scene):
    scene.add("decode", step_seconds=1)
    scene.add("prefill", faults="fail_job=1")
    request = scene.ask(1)
    scene.finish()
    failed, local = request.routed.attempt_records
    assert ("fail_job" in failed.failure, failed.timing, local.failure, local.prefill) == (True, None, None, None)
    assert (local.timing.handed_off, local.timing.transfer, 0.5 < local.timing.prefill < 1.5) == (False, 0, True)


def test_a_local_prefill_does_not_close_a_pairs_circuit_breaker(scene):
    scene.add("decode", local_prefill_below=8), scene.add("prefill", faults="fail_job=1")
    for _ in range(10):
        scene.ask(length=20), scene.clock.run(0.1), scene.ask(length=4), scene.clock.run(0.1)
    scene.finish()
    assert scene.counts.retries == 6
