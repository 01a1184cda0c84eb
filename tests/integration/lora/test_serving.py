"""Adapters on two real nodes, against `peft`."""

import pytest

from kvrelay.node.control import reconciler
from kvrelay.protocol.desired_state import DesiredState, LoraAdapter
from kvrelay.protocol.messages import Sibling
from tests.support.adapters import digests, submit
from tests.support.in_process_nodes import InProcessNodes
from tests.support.models import fresh_prompt, greedy


@pytest.mark.parametrize("handed_off", [True, False])
def test_adapters_and_the_base_model_in_one_batch_equal_peft_and_share_no_pages(world, handed_off):
    harness, prompt = InProcessNodes(world.folder, lora=world.flags), fresh_prompt(50)
    expected = {name: greedy(model, prompt, 12) for name, model in world.models.items()}
    assert len(set(map(tuple, expected.values()))) == 4
    for cached in (0, 48):
        answers = {
            name: submit(harness, prompt, each, handed_off=handed_off) for name, each in digests(harness).items()
        }
        harness.run()
        assert {name: answer.tokens for name, answer in answers.items()} == expected
        assert {answer.cached_tokens for answer in answers.values()} == {cached}
    assert bool(harness.decode.counters.prompt_tokens_computed) != handed_off


@pytest.mark.parametrize("drafts", [False, True])
def test_draft_tokens_and_siblings_use_the_adapter_too(world, drafts):
    spec_config = {"draft_model": str(world.folder)} if drafts else {"draft_lookup": True}
    harness, prompt = InProcessNodes(world.folder, lora=world.flags, **spec_config), fresh_prompt(9) * 3
    expected = greedy(world.models["some"], prompt, 60)
    room, sibling = harness.room()
    answer = submit(harness, prompt, digests(harness)["some"], 60, siblings=[Sibling(room, 1)])
    harness.run()
    assert answer.tokens == sibling.tokens == expected
    assert answer.spec_stats.accepted or not drafts


def test_an_adapter_that_a_node_lacks_is_never_the_base_model(world):
    harness, prompt = InProcessNodes(world.folder, lora=world.flags), fresh_prompt(20)
    unknown = submit(harness, prompt, "0" * 32)
    harness.prefill.rank.reconciler.lora = reconciler.LoraReconciler()
    only_here = submit(harness, prompt, digests(harness)["all"])
    harness.run()
    assert (unknown.tokens, unknown.refusal) == ([], "the decode node does not have the adapter")
    assert (only_here.tokens, only_here.refusal) == ([], "the prefill node does not have the adapter")


def test_a_slot_is_taken_over_only_after_its_sequences_have_ended(world, monkeypatch):
    monkeypatch.setattr(reconciler, "GRACE_SECONDS", 1e-6)
    other = digests(InProcessNodes(world.folder, lora=world.flags))["patterns"]
    harness, prompt = InProcessNodes(world.folder, lora=[f"it={world.folder}/all"], max_loras=1), fresh_prompt(40)
    before = submit(harness, prompt, digests(harness)["it"], 30)
    while not before.tokens:
        for node in harness.nodes:
            node.turn()
    for node in harness.nodes:
        node.inbox.append(DesiredState(1, {"it": LoraAdapter(f"{world.folder}/patterns", other)}))
    harness.run()
    assert before.tokens == greedy(world.models["all"], prompt, 30)

    while not all(node.loop.report.matched for node in harness.nodes):
        for node in harness.nodes:
            node.turn()
    after = submit(harness, prompt, digests(harness)["it"])
    harness.run()
    assert (after.tokens, after.cached_tokens) == (greedy(world.models["patterns"], prompt, 12), 0)
