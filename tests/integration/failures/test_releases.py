"""What becomes of a request whose decode node dies while the cluster's memory is being released."""

import pytest

from kvrelay.protocol.desired_state import DesiredState, NodeLock
from kvrelay.protocol.events import Received


def die_while_held(scene, mid_answer):
    """The release has claimed the only decode node, and waits for the request."""
    decode = scene.add("decode", step_seconds=0.2 if mid_answer else 2)
    request = scene.ask(20)
    scene.clock.run(0.1)
    decode.post(Received(scene.router.endpoint.name, NodeLock("release", seconds=10, blocks_admission=True)))
    scene.clock.run(1)
    assert bool(request.tokens) == mid_answer
    decode.kill()
    return request


@pytest.mark.parametrize("mid_answer", [True, False])
def test_the_request_is_served_after_the_resume_while_new_ones_are_refused(scene, mid_answer):
    request = die_while_held(scene, mid_answer)
    scene.clock.run(8)
    scene.router.registry.desired_state = DesiredState(1, released=frozenset(["kv_cache"]))
    scene.clock.run(600)
    assert (request.refusal, scene.ask().refusal.status) == (None, 503)
    scene.router.registry.desired_state = DesiredState(2)
    scene.clock.run(5)  # until the node is back with a pool
    scene.add("decode")
    scene.settle(10)
    assert request.is_answered


def test_the_request_does_not_wait_for_ever_if_no_release_follows(scene):
    request = die_while_held(scene, mid_answer=True)
    scene.settle(20)
    assert request.refusal.status == 503
