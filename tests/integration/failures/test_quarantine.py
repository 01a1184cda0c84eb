"""Pages that a frozen or vanished writer keeps in quarantine, and the restarts that get them back."""

import pytest


def lose_to_quarantine(scene, prompts, blow=lambda writer: writer.kill(vanish=True)):
    writer = scene.add("prefill", pages=64, faults="write_delay=1")
    for length in prompts:
        scene.ask(length=length)
    scene.clock.run(0.3)
    blow(writer)
    scene.clock.run(7)


@pytest.mark.parametrize(("lost", "then", "restarts"), [(8, 90, False), (40, 8, True)], ids=["under", "over"])
def test_a_node_restarts_once_too_much_is_stuck(scene, lost, then, restarts):
    decode = scene.add("decode")
    lose_to_quarantine(scene, [lost])
    scene.ask(length=then)
    scene.add("decode")
    scene.clock.run(25)
    assert decode.alive and decode.memory.counts().quarantined
    scene.clock.run(6)
    scene.finish()
    assert (decode.alive, bool(decode.loop.restart_reason)) == (not restarts, restarts)


def test_a_node_restarts_under_the_limit_if_stuck_pages_cost_a_request(scene):
    decode = scene.add("decode")
    lose_to_quarantine(scene, [8])
    request = scene.ask(length=124)
    scene.clock.run(35)
    assert (request.refusal.status, "a sequence needed them" in decode.loop.restart_reason) == (503, True)


@pytest.mark.parametrize("frozen", [40, 40.25])
def test_a_node_needs_no_restart_once_its_pages_are_back(scene, frozen):
    decode = scene.add("decode", step_seconds=0.6)
    lose_to_quarantine(scene, [40], lambda writer: writer.freeze(frozen))
    scene.ask(70, length=4)
    assert scene.run_until(lambda: decode.role.restart_reason, 30)
    assert scene.run_until(lambda: not decode.memory.counts().quarantined, 30)
    assert not decode.role.restart_reason


def test_a_sequence_that_needs_those_pages_holds_nobody_up_and_gets_them_when_the_writer_resumes(scene):
    decode = scene.add("decode")
    lose_to_quarantine(scene, [24], lambda writer: writer.freeze(20))
    large, small = scene.ask(length=120), scene.ask()
    scene.clock.run(1)
    assert (small.is_answered, large.ended_at) == (True, None)
    scene.finish(within=15)
    assert decode.alive


def test_a_blocked_sequence_goes_elsewhere_as_soon_as_it_can(scene):
    scene.add("decode")
    lose_to_quarantine(scene, [24])
    scene.ask(length=120)
    scene.clock.run(5)
    scene.add("decode")
    scene.finish(within=2)


@pytest.mark.parametrize("routers", [1, 3])
def test_nodes_that_all_need_a_restart_take_turns(scene, routers):
    for _ in range(routers - 1):
        scene.clock.run(0.17)
        scene.start_router()
    decodes, scene.restart_seconds = [scene.add("decode") for _ in range(3)], None
    lose_to_quarantine(scene, [40] * 3)
    scene.restart_seconds = 10
    for _ in range(160):
        scene.ask()
        scene.clock.run(0.5)
        assert len(scene.nodes("decode")) >= 2
    scene.finish()
    assert [node.alive for node in decodes] == [False] * 3


def test_the_only_node_serves_on_until_it_is_idle(scene):
    decode = scene.add("decode", step_seconds=0.6)
    lose_to_quarantine(scene, [40])
    scene.ask(70, length=4)
    scene.clock.run(35)
    assert decode.role.restart_reason and not decode.role.draining
    scene.finish()
    scene.clock.run(2)
    assert not decode.alive
