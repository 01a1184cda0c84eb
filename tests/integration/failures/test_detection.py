"""How soon a node that is dead, frozen or cut off is given up, and that a slow one is not."""

import pytest

from kvrelay.protocol.events import Disconnected, Stopping

BLOWS = {
    "killed": lambda scene, node: node.kill(),
    "vanished": lambda scene, node: node.kill(vanish=True),
    "frozen": lambda scene, node: node.freeze(20),
    "one rank frozen": lambda scene, node: node.freeze(20, ranks_only=True),
    "cut off": lambda scene, node: [scene.network.cut(node.host, other, 20) for other in ("r0", "d0", "d1")],
}


@pytest.mark.parametrize("blow", BLOWS)
@pytest.mark.parametrize("phase", [0.02, 0.25, 0.48])
def test_a_stream_moves_within_5_s(scene, blow, phase):
    first, _ = scene.add("decode", step_seconds=0.05), scene.add("decode")
    request = scene.ask(100)
    scene.clock.run(0.5 + phase)
    assert first.role.sequences and request.tokens
    BLOWS[blow](scene, first)
    assert scene.run_until(lambda: scene.counts.moves == 1, 4.55)
    scene.finish()


@pytest.mark.parametrize("blow", BLOWS)
def test_a_handoff_is_tried_elsewhere_within_5_s(scene, blow):
    scene.add("decode")
    first, _ = scene.add("prefill", faults="write_delay=1"), scene.add("prefill")
    scene.ask()
    scene.clock.run(0.3)
    BLOWS[blow](scene, first)
    scene.finish(within=5)
    assert (scene.counts.retries, scene.counts.local_retries) == (1, 0)


def test_a_cut_between_the_nodes_alone_is_found_and_then_costs_few_requests_their_time(scene):
    decode, prefill = scene.add("decode"), scene.add("prefill")
    scene.network.cut(decode.host, prefill.host, 30)
    requests = []
    for _ in range(40):
        requests.append(scene.ask())
        scene.clock.run(0.5)
    scene.finish()
    times = [request.ended_at - request.asked_at for request in requests]
    assert max(times) < 5.7
    assert sum(time > 1 for time in times[10:]) <= 4


def test_a_frozen_writer_cannot_take_the_whole_pool_with_it(scene):
    decode, frozen, _ = scene.add("decode", slots=20), scene.add("prefill"), scene.add("prefill")
    frozen.freeze(25)
    for _ in range(100):
        scene.ask()
    scene.clock.run(6)
    assert 0 < decode.memory.counts().quarantined <= decode.spec.pages / 2
    scene.finish(within=1)


def test_a_node_with_a_frozen_rank_is_given_up_though_it_still_refuses_work(scene):
    stuck, _ = scene.add("decode", slots=1, queued=0), scene.add("decode", slots=1, queued=0)
    scene.ask(100), scene.ask(100)
    scene.clock.run(0.2)
    stuck.freeze(60, ranks_only=True)
    for _ in range(25):
        scene.ask(100)
        scene.clock.run(0.2)
    assert scene.counts.moves == 1


def test_a_decode_node_that_is_cut_off_does_not_keep_a_prefill_node_from_the_others(scene):
    cut_off, prefill = scene.add("decode"), scene.add("prefill", pages=8, faults="write_delay=0.5")
    scene.ask(length=28)
    scene.clock.run(0.2)
    scene.network.cut(cut_off.host, prefill.host, 60)
    scene.add("decode")
    scene.ask(length=28)
    scene.finish(within=6)
    assert scene.nodes("decode")[1].scheduler.counters.kv_bytes_received


def test_a_prefill_node_that_is_out_of_the_directory_gets_no_work(scene):
    scene.add("decode")
    unlisted, _ = scene.add("prefill"), scene.add("prefill")
    scene.network.cut(unlisted.host, "bootstrap", 60)
    scene.clock.run(7)
    for _ in range(4):
        scene.ask()
    scene.finish(within=1)


def test_a_step_of_a_minute_is_not_taken_for_death(scene):
    scene.add("decode"), scene.add("prefill", step_seconds=60)
    for _ in range(3):
        scene.ask()
    scene.finish(within=300)
    assert scene.counts.retries == 0


def test_a_router_that_was_stopped_blames_nobody(scene):
    scene.add("decode"), scene.add("prefill")
    scene.ask(100)
    scene.router.endpoint.process.frozen_until = scene.clock.now + 60
    scene.finish(within=61)
    assert scene.counts.retries == 0


def test_a_broken_connection_to_the_only_decode_node_costs_nothing(scene):
    decode = scene.add("decode")
    scene.ask(100)
    for _ in range(8):  # more than the attempts that it has, but each brings tokens
        scene.clock.run(0.1)
        scene.router.dispatcher.handle(Disconnected(decode.name))
        scene.ask(1)
    scene.finish()
    assert scene.counts.moves == 8


def test_when_nothing_can_serve_the_client_is_told_at_once(scene):
    decode = scene.add("decode")
    streaming = scene.ask(100)
    scene.clock.run(0.2)
    decode.kill()
    scene.clock.run(1.01)
    assert (streaming.refusal.status, scene.ask().refusal.status) == (503, 503)

    scene.add("decode")
    later = scene.ask()
    scene.settle(1)
    assert later.is_answered


@pytest.mark.parametrize(("drain_seconds", "moves"), [(30, 0), (0.5, 1)])
def test_a_draining_node_takes_nothing_new_and_its_streams_finish_or_move(scene, drain_seconds, moves):
    first, second = scene.add("decode", drain_seconds=drain_seconds), scene.add("decode")
    scene.ask(100)
    scene.clock.run(0.1)
    first.post(Stopping())
    for _ in range(10):  # before the router knows
        scene.ask()
    scene.finish()
    assert (first.alive, scene.counts.moves, second.scheduler.counters.prompt_tokens_computed >= 100) == (
        False,
        moves,
        True,
    )
