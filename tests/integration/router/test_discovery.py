"""A named model's life on a router, as the directory's cards come and go."""

import asyncio
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from kvrelay.checkpoint.saved_model import identify_model
from kvrelay.net.auth import NO_AUTH
from kvrelay.protocol.directory import ModelCard
from kvrelay.protocol.events import Disconnected
from kvrelay.protocol.messages import SequenceUpdate, SequenceUpdates
from kvrelay.router.discovery import ModelDiscovery
from kvrelay.router.routing.roster import NodeRegistry
from tests.support.cluster import eventually
from tests.support.fakes import record
from tests.support.router_harness import WORD, FakeDecodeNode

BODY = {"text": "a", "model": "b"}


class FakeDirectory(SimpleNamespace):
    """Stands in for a `BootstrapClient`, whose `nodes` and `cards` the test sets."""

    async def watch(self, on_change):
        while True:
            on_change(self.nodes)
            await asyncio.sleep(0.01)

    async def read_members(self):
        return None


class LeavingNode(FakeDecodeNode):
    is_dead = is_hung_up = False

    def send(self, node, message):
        if not self.is_dead:
            super().send(node, message)

    def hang_up(self, _node):
        self.is_hung_up = True

    def die(self):
        self.is_dead, self.directory.nodes = True, {}
        self.loop.call_soon_threadsafe(lambda: [listener(Disconnected("d")) for listener in self.listeners])


@pytest.fixture
def discovery(router, chat_model, chat_tokenizer, monkeypatch):
    """`own` is the directory with the cards, and `nodes` has a node for each time that a card was loaded."""
    for name in ("discovery._POLL_SECONDS", "discovery._RETIRE_SECONDS", "served_model.PROBE_SECONDS"):
        monkeypatch.setattr(f"kvrelay.router.{name}", 0.02)
    monkeypatch.setattr("kvrelay.router.discovery.RETRY_SECONDS", 0.02)
    nodes, loop, registry = [], router.node.loop, router.dispatcher.registry

    def directory(**records):
        state = registry.desired_state
        return FakeDirectory(
            nodes=records, cards=(), desired_state=state, server_has_stopped=False, url="", server_pid=0
        )

    async def load(card):
        node = LeavingNode()
        node.loop, node.directory = loop, directory(d=record("d", "decode", 2048, tokenizer=card.tokenizer))
        model = router.router.build_named_model(card, NodeRegistry(node, 600), node, node.directory)
        nodes.append(node)
        return model

    async def start():
        return asyncio.create_task(ModelDiscovery(router.catalog, load, NO_AUTH).run())

    own = router.catalog.own.bootstrap = directory(d=registry.nodes["d"].record)
    running = asyncio.run_coroutine_threadsafe(start(), loop).result()
    card = ModelCard("b", str(chat_model), "{}", chat_tokenizer.digest, identify_model(chat_model))
    yield SimpleNamespace(own=own, nodes=nodes, card=card)
    loop.call_soon_threadsafe(running.cancel)
    eventually(running.cancelled)


def test_a_model_without_nodes_is_unavailable_and_then_unknown(router, discovery, monkeypatch):
    discovery.own.cards = (discovery.card,)
    eventually(lambda: router.call("/generate", BODY)[0] == 200)
    discovery.own.cards = ()
    assert router.call("/generate", BODY)[0] == 200  # a new bootstrap server may not have heard of its nodes yet
    discovery.nodes[0].die()
    eventually(lambda: [model["id"] for model in router.call("/v1/models")[1]["data"]] == ["tiny"])
    assert router.call("/generate", BODY)[0] == 503
    monkeypatch.setattr("kvrelay.router.discovery.LINGER_SECONDS", 0)
    eventually(lambda: router.call("/generate", BODY)[0] == 404)
    discovery.own.cards = (discovery.card,)
    eventually(lambda: router.call("/generate", BODY)[0] == 200)


def test_new_options_apply_once_no_node_has_the_old_and_cut_no_answer(router, discovery):
    new = replace(discovery.card, options='{"tool_call_parser": "hermes"}')
    discovery.own.cards = discovery.card, new
    eventually(lambda: router.status("/server_info?model=b") == 200)
    [old] = discovery.nodes
    old.mode = "hold"
    with router.sent("/generate", BODY) as connection:
        [room] = old.rooms(1)
        discovery.own.cards = (new,)
        eventually(lambda: router.call("/server_info?model=b")[1]["tool_call_parser"] == "hermes")
        assert router.call("/generate", BODY)[0] == 200 and len(old.submits) == 1
        old.tell(SequenceUpdates([SequenceUpdate(room, [WORD], 0, "stop")]))
        assert connection.getresponse().status == 200
    eventually(lambda: old.is_hung_up and not router.catalog.retiring)


def test_a_model_that_cannot_be_loaded_says_why_to_the_operator_alone(router, discovery, caplog):
    broken = replace(discovery.card, source="/no/such/folder")
    discovery.own.cards = (broken,)
    eventually(lambda: "/no/such/folder" in router.call("/cluster")[1].get("pending_models", {}).get("b", ""))
    status, reply = router.call("/generate", BODY)
    assert (status, "/no/such" in str(reply), router.status("/ready")) == (503, False, 200)
    discovery.own.cards = broken, discovery.card
    eventually(lambda: router.call("/generate", BODY)[0] == 200)
    assert caplog.text.count("cannot load the model 'b'") == 1
    caplog.clear()
