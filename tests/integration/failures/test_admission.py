"""Who waits, who goes first, and who is turned away."""


def statuses(requests):
    return [request.refusal.status if request.refusal else 200 for request in requests]


def test_what_is_beyond_every_queue_gets_429_at_once(scene):
    scene.add("decode", slots=4, queued=6), scene.add("decode", slots=4, queued=16), scene.add("prefill")
    requests = [scene.ask() for _ in range(64)]
    scene.clock.run(0.02)
    assert statuses(requests).count(429) == 34
    scene.settle(10)
    assert (sum(request.is_answered for request in requests), scene.counts.retries) == (30, 0)


def test_only_a_few_nodes_are_asked_before_a_429(scene):
    for _ in range(10):
        scene.add("decode", slots=1, queued=0)
    *_, refused = [scene.ask(50) for _ in range(11)]
    scene.clock.run(0.1)
    assert (refused.refusal.status, len(refused.routed.declined)) == (429, 3)


def test_a_higher_priority_goes_first_and_takes_the_last_place_of_a_full_queue(scene):
    scene.add("decode", slots=1, queued=3), scene.add("prefill")
    running = scene.ask(20)
    scene.clock.run(0.1)
    low, usual, later, high = (scene.ask(priority=priority) for priority in (-1, 0, 0, 5))
    too_late = scene.ask()
    scene.settle(10)
    assert statuses([low, too_late]) == [429, 429]
    assert running.ended_at < high.ended_at < usual.ended_at < later.ended_at


def test_under_pressure_the_lower_priority_is_retracted(scene):
    decode = scene.add("decode", pages=12)
    old = scene.ask(36)
    scene.clock.run(0.1)
    urgent = scene.ask(36, priority=1)
    scene.finish()
    assert decode.scheduler.counters.retractions and urgent.ended_at < old.ended_at


def test_a_sequence_that_moves_is_not_turned_away_and_does_not_queue_again(scene):
    doomed, full = scene.add("decode"), scene.add("decode", slots=1, queued=2)
    moving, *others = [scene.ask(30) for _ in range(6)]
    scene.clock.run(0.1)
    assert full.role.sequences == full.record.capacity
    doomed.kill()
    scene.finish()
    assert moving.ended_at < others[2].ended_at


def test_pools_that_fit_one_prompt_do_not_deadlock_when_jobs_cross(scene):
    for role in ("decode", "decode", "prefill", "prefill"):
        scene.add(role, pages=8)
    for length in (28, 20, 17, 28, 28, 17, 20, 28) * 2:
        scene.ask(length=length)
    scene.finish(within=3)
    assert (scene.jobs_offered, scene.counts.retries) == (16, 0)
