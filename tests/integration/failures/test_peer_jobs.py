"""Decode nodes that compute each other's prompts beside their own streams, as while routers disagree on their roles."""

from random import Random

import pytest

from chaos.sim.memory import PAGE
from chaos.sim.node import RECURRENT, WINDOW
from kvrelay.protocol.desired_state import DesiredState
from kvrelay.protocol.events import Stopping
from kvrelay.protocol.sampling_params import SamplingParams


def crosswise(scene, count=2, **spec):
    """Adds nodes, for each of which the router picks any other that has not declined the sequence."""

    def with_partner(decodes, routed, costs):
        decode = next(decodes)
        others = [node for node in scene.router.registry.nodes.values() if node is not decode]
        return decode, next(filter(costs.can_prefill, scene.rng.sample(others, len(others))), None)

    scene.router.dispatcher.pairing._with_partner = with_partner
    return [scene.add("decode", prefills_for_peers=True, **spec) for _ in range(count)]


def test_a_conversation_is_computed_by_the_peer_which_fetches_the_answers(scene):
    nodes, first = crosswise(scene), scene.ask(9, length=16 * PAGE)
    scene.finish()
    scene.router.ask([*first.routed.prompt, *first.tokens], SamplingParams(2))
    scene.finish()
    counters = [node.scheduler.counters for node in nodes]
    assert sum(each.prompt_tokens_computed for each in counters) == 16 * PAGE + 1
    assert sum(each.kv_bytes_received for each in counters) > 0 == scene.counts.retries


def test_two_full_nodes_do_not_wait_for_each_other(scene):
    crosswise(scene, pages=8)
    for _ in range(2):
        scene.ask(length=6 * PAGE)
    scene.finish(within=2)
    assert not any(request.routed.failures for request in scene.router.requests)


def test_a_draining_node_finishes_its_peers_prompts(scene):
    nodes, request = crosswise(scene, step_tokens=4, step_seconds=0.2), scene.ask(length=40)
    scene.clock.run(0.5)
    [writer] = [node for node in nodes if node.role.handoffs.outgoing.rooms]
    assert (writer.role.sequences, writer.role.queued_tokens > 0) == (0, True)
    writer.post(Stopping())
    scene.finish()
    assert (len(request.routed.attempt_records), writer.alive) == (1, False)


def test_a_node_that_is_paused_in_place_declines_its_peers_prompts(scene):
    nodes, request = crosswise(scene, step_tokens=4, step_seconds=0.2), scene.ask(length=40)
    scene.clock.run(0.5)
    [writer] = [node for node in nodes if node.role.handoffs.outgoing.rooms]
    writer.post(DesiredState(version=1, pause="in_place"))
    scene.finish()
    assert not request.routed.failures


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(6, 100))])
def test_crowded_nodes_answer_every_turn(scene, seed):
    """Peers' jobs are preempted, fetched for, and declined, in pools that hold only a few sequences."""
    rng = Random(seed)
    states = {"state_specs": rng.choice([(), (), (WINDOW,), (RECURRENT,)]), "spare_tail_pages": rng.choice([6, 30])}
    sizes = {"pages": rng.randint(18, 30), "slots": rng.randint(1, 6), "step_tokens": rng.randint(3, 12)}
    crosswise(
        scene, rng.choice([2, 3]), host_pages=rng.choice([0, 60]), failure_prob=rng.choice([0, 0.2]), **states, **sizes
    )
    prompts = [rng.choices(range(50), k=rng.randint(1, 24)) for _ in range(12)]
    for _ in range(2):
        requests = []
        for prompt in prompts:
            requests.append(scene.router.ask(prompt, SamplingParams(rng.randint(1, 20)), rng.choice([0, 0, 1])))
            scene.clock.run(rng.expovariate(20))
        scene.finish()
        prompts = [[*request.routed.prompt, *request.tokens, 1, 2] for request in requests]
