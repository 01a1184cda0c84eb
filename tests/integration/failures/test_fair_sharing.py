"""Requests of equal priority share a node's slots, pages and queue."""

from collections import Counter

import pytest

from chaos.sim.node import RECURRENT, WINDOW

SPLIT = pytest.mark.parametrize("split", [True, False], ids=["split", "colocated"])


def start(scene, split, **spec):
    spec = {"pages": 400, "step_tokens": 64} | spec
    if split:
        scene.add("prefill", **spec)
    return scene.add("decode", **spec)


def running(node, batch):
    return Counter(sequence.request for sequence in node.scheduler.running)[batch[0].routed.request]


def ended(requests):
    return sum(request.ended_at is not None for request in requests)


@SPLIT
@pytest.mark.parametrize(("prompts", "choices"), [(3, 8), (24, 1)])
def test_a_short_request_takes_a_slot_from_a_batch(scene, split, prompts, choices):
    decode = start(scene, split)
    batch = scene.ask_batch(prompts, 100, choices=choices)
    scene.clock.run(0.5)
    short = scene.ask(8)
    scene.clock.run(0.6)
    assert (short.is_answered, ended(batch), decode.scheduler.counters.retractions) == (True, 0, 1)
    scene.finish()


@SPLIT
@pytest.mark.parametrize("state_specs", [(), (WINDOW,), (RECURRENT,)], ids=["plain", "window", "recurrent"])
def test_a_long_prompt_takes_as_many_pages_as_it_needs(scene, split, state_specs):
    start(scene, split, pages=160, slots=16, reserved_tokens=80, state_specs=state_specs, spare_tail_pages=30)
    batch = scene.ask_batch(10, 70)
    scene.clock.run(0.3)
    long = scene.ask(2, length=300)
    scene.clock.run(0.7)
    assert (long.is_answered, ended(batch)) == (True, 0)
    scene.finish()


@SPLIT
def test_two_batches_come_to_halves_and_stay_there(scene, split):
    decode = start(scene, split, pages=1000)
    first = scene.ask_batch(8, 200)
    scene.clock.run(0.3)
    second = scene.ask_batch(1, 200, choices=8)
    scene.clock.run(3)
    assert (running(decode, first), running(decode, second), decode.scheduler.counters.retractions) == (4, 4, 4)
    scene.finish()


@SPLIT
def test_a_short_request_passes_more_batches_than_fit(scene, split):
    start(scene, split, slots=16, pages=1000, queued=1000)
    batches = [each for _ in range(12) for each in scene.ask_batch(1, 100, choices=8)]
    scene.clock.run(1)
    short = scene.ask(2)
    scene.clock.run(0.5)
    assert (short.is_answered, ended(batches)) == (True, 0)


@SPLIT
def test_prompts_that_end_at_once_take_turns(scene, split):
    """There is nothing to preempt, and when split they all wait on the prefill node."""
    start(scene, split, slots=128, pages=1000, step_tokens=16)
    batch = scene.ask_batch(60, 1, length=48)
    scene.clock.run(0.3)
    short = scene.ask(1)
    scene.run_until(lambda: short.is_answered, 10)
    assert ended(batch) < 30
    scene.finish()


@SPLIT
def test_a_batch_that_is_alone_has_the_whole_node(scene, split):
    decode = start(scene, split)
    batch = scene.ask_batch(20, 30)
    scene.clock.run(0.4)
    assert running(decode, batch) == decode.spec.slots
    scene.finish()
    assert decode.scheduler.counters.retractions == 0


def test_equal_groups_of_samples_stay_together_under_overload(scene):
    decode = start(scene, split=False, slots=32, pages=2000)
    groups = [scene.ask_batch(1, 40, choices=4) for _ in range(24)]
    scene.finish()
    assert decode.scheduler.counters.retractions == 0
    assert max(max(each.ended_at for each in group) - min(each.ended_at for each in group) for group in groups) < 1


def test_a_batch_goes_on_under_a_flood_of_single_requests(scene):
    start(scene, split=False, slots=4)
    batch = scene.ask_batch(4, 10)
    for _ in range(60):
        scene.ask(10), scene.ask(10), scene.ask(10)
        scene.clock.run(0.1)
    assert ended(batch) == 4 and len(scene.router.waiting) > 40


def test_a_batch_of_a_higher_priority_is_not_preempted(scene):
    decode = start(scene, split=False)
    batch = scene.ask_batch(16, 30, priority=1)
    scene.clock.run(0.2)
    short = scene.ask(2)
    scene.finish()
    assert (decode.scheduler.counters.retractions, short.ended_at > batch[8].ended_at) == (0, True)


def test_a_full_pool_retracts_from_the_request_that_has_most(scene):
    decode = start(scene, split=False, pages=50)
    scene.ask_batch(4, 60)
    scene.clock.run(0.1)
    single = scene.ask(60)
    scene.run_until(lambda: single.is_answered, 10)
    assert decode.scheduler.counters.retractions
    assert single.ended_at - single.asked_at < 63 * decode.spec.step_seconds
    scene.finish()


@SPLIT
def test_a_queue_that_one_request_has_filled_takes_others_up_to_their_share(scene, split):
    decode = start(scene, split, slots=4, queued=12)
    batch = scene.ask_batch(2, 100, choices=8)
    scene.run_until(lambda: decode.role.sequences == decode.record.capacity, 5)
    within, beyond = scene.ask_batch(4, 100), scene.ask_batch(8, 100)
    scene.settle(60)
    assert all(request.is_answered for request in batch + within)
    assert [request.refusal and request.refusal.status for request in beyond] == [None] * 6 + [429] * 2
