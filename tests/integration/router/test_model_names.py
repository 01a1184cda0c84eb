from itertools import permutations
from unittest.mock import Mock

import pytest

from kvrelay.protocol.desired_state import AdapterReport, DesiredState, LoraAdapter
from kvrelay.router.http.shared_fields import resolve_adapters
from kvrelay.router.routing.roster import NodeView
from tests.support.cluster import eventually
from tests.support.fakes import record
from tests.support.router_harness import BODIES

NAMED = {"a": LoraAdapter("/a", "A"), "org/b": LoraAdapter("/b", "B")}


@pytest.fixture
def router(router):
    [node] = router.dispatcher.registry.nodes.values()
    eventually(lambda: node.report)
    node.adapters = AdapterReport(2, NAMED, frozenset("AB"))
    return router


def sent(router, path, body):
    before = len(router.node.submits)
    reply = router.post(path, body)
    return [submit.options.adapter if submit.options else "" for submit in router.node.submits[before:]], reply


@pytest.mark.parametrize("path", BODIES)
def test_every_way_to_name_one(router, path):
    for fields, digest, name in [
        ({"model": "a"}, "A", "a"),
        ({"model": "tiny:org/b", "lora_path": "org/b"}, "B", "org/b"),
        ({"model": "default", "lora_path": ["a"]}, "A", "tiny"),
        ({"model": "tiny", "lora_path": ""}, "", "tiny"),
    ]:
        adapters, reply = sent(router, path, BODIES[path] | fields)
        assert (adapters, reply.get("model", name)) == ([digest], name)


def test_a_batch_has_one_for_each_prompt(router):
    assert sent(router, "/generate", {"text": [*"abc"], "lora_path": ["org/b", None, "a"]})[0] == ["B", "", "A"]


@pytest.mark.parametrize("path", [*BODIES, "/v1/embeddings", "/encode"])
def test_what_names_none_is_refused(router, path):
    router.dispatcher.registry.desired_state = DesiredState(1, {"elsewhere": LoraAdapter("/c", "C")})
    for fields, status in [
        ({"model": "c"}, 404),
        ({"model": "other:a"}, 404),
        ({"model": "tiny:"}, 404),
        ({"lora_path": "/a"}, 400),
        ({"lora_path": ["a", "a"]}, 400),
        ({"model": "a", "lora_path": "org/b"}, 400),
        ({"model": "elsewhere"}, 503),
        ({"lora_path": "elsewhere"}, 503),
    ]:
        assert router.call(path, BODIES.get(path, {"input": "a", "text": "a"}) | fields)[0] == status, fields
    assert not router.node.submits


def test_they_are_listed_under_the_model(router):
    cards = router.call("/v1/models")[1]["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [("tiny", None), ("a", "tiny"), ("org/b", "tiny")]
    assert router.call("/v1/models/org/b")[1] == cards[2]


def test_loading_needs_the_admin_key_a_good_name_and_a_node_with_room(start_router):
    router, body = start_router(admin_key="admin"), {"lora_name": "a", "lora_path": "/a"}
    assert [router.call(path, body)[0] for path in ("/load_lora_adapter", "/unload_lora_adapter")] == [401, 401]
    router.headers = {"Authorization": "Bearer admin"}
    for name, complaint in [("a:b", "lora_name"), ("a\n", "lora_name"), ("tiny", "model itself"), ("a", "--max-loras")]:
        status, reply = router.call("/load_lora_adapter", body | {"lora_name": name})
        assert (status, reply["success"], complaint in reply["error_message"]) == (400, False, True)


@pytest.mark.parametrize("path", [*BODIES, "/v1/embeddings", "/encode"])
def test_another_servers_field_for_one_is_not_ignored(router, path):
    router.node.mode = "full"
    for name in ("lora_name", "lora_id", "lora_request", "lora", "adapter_id"):
        status, reply = router.call(path, BODIES.get(path, {"input": "a", "text": "a"}) | {name: "a"})
        assert (status, f"`{name}` is not supported" in str(reply)) == (400, True)


@pytest.mark.parametrize(
    ("desired_state", "status"),
    [
        (DesiredState(3, {"a": LoraAdapter("/a", "new")}), 503),
        (DesiredState(3, {"a": None}), 404),
        (DesiredState(3, NAMED), 200),
        (DesiredState(1, {"a": LoraAdapter("/a", "older")}), 200),
    ],
    ids=["replaced", "unloaded", "untouched", "the router is behind"],
)
def test_a_node_that_has_missed_a_change_does_not_answer_with_the_old_one(router, desired_state, status):
    router.dispatcher.registry.nodes["d"].matched, router.dispatcher.registry.desired_state = 2, desired_state
    assert router.call("/v1/completions", {"model": "a", "prompt": "a"})[0] == status
    assert ("a" in [card["id"] for card in router.call("/v1/models")[1]["data"]]) == (status == 200)


@pytest.mark.parametrize(("digests", "meant"), [("AAB", "A"), ("ABB", "B"), ("AB", "B")])
def test_a_name_means_one_adapter_whichever_node_is_least_loaded(digests, meant):
    for by_load in permutations(digests):
        reports = [AdapterReport(1, {"a": LoraAdapter("/a", digest)}) for digest in by_load]
        nodes = [NodeView(record("d", "decode"), adapters=report) for report in reports]
        registry, ask = Mock(rankings={"words": nodes}, desired_state=DesiredState()), Mock()
        processor = Mock(model="tiny", tokenizer=Mock(digest="words"), dispatcher=Mock(registry=registry))
        resolve_adapters(processor, Mock(model="a", lora_path=""), [ask])
        assert ask.adapter == meant
