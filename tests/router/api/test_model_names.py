from itertools import permutations
from unittest.mock import Mock

import pytest

from kvrelay.protocol.wishes import Adapter, AdapterReport, Wishes
from kvrelay.router.api.model_names import choose_adapters
from kvrelay.router.routing.roster import NodeView
from tests.router.api.door import BODIES
from tests.support.cluster import eventually
from tests.support.fakes import record

NAMED = {"a": Adapter("/a", "A"), "org/b": Adapter("/b", "B")}


@pytest.fixture
def door(door):
    [node] = door.dispatcher.roster.nodes.values()
    eventually(lambda: node.report)
    node.adapters = AdapterReport(2, NAMED, frozenset("AB"))
    return door


def sent(door, path, body):
    before = len(door.node.submits)
    reply = door.post(path, body)
    return [submit.extras.adapter if submit.extras else "" for submit in door.node.submits[before:]], reply


@pytest.mark.parametrize("path", BODIES)
def test_every_way_to_name_one(door, path):
    for fields, digest, name in [
        ({"model": "a"}, "A", "a"),
        ({"model": "tiny:org/b", "lora_path": "org/b"}, "B", "org/b"),
        ({"model": "default", "lora_path": ["a"]}, "A", "tiny"),
        ({"model": "tiny", "lora_path": ""}, "", "tiny"),
    ]:
        adapters, reply = sent(door, path, BODIES[path] | fields)
        assert (adapters, reply.get("model", name)) == ([digest], name)


def test_a_batch_has_one_for_each_prompt(door):
    assert sent(door, "/generate", {"text": [*"abc"], "lora_path": ["org/b", None, "a"]})[0] == ["B", "", "A"]


@pytest.mark.parametrize("path", [*BODIES, "/v1/embeddings", "/encode"])
def test_what_names_none_is_refused(door, path):
    door.dispatcher.roster.wishes = Wishes(1, {"elsewhere": Adapter("/c", "C")})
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
        assert door.call(path, BODIES.get(path, {"input": "a", "text": "a"}) | fields)[0] == status, fields
    assert not door.node.submits


def test_they_are_listed_under_the_model(door):
    cards = door.call("/v1/models")[1]["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [("tiny", None), ("a", "tiny"), ("org/b", "tiny")]
    assert door.call("/v1/models/org/b")[1] == cards[2]


def test_loading_needs_the_admin_key_a_good_name_and_a_node_with_room(open_door):
    door, body = open_door(admin_key="admin"), {"lora_name": "a", "lora_path": "/a"}
    assert [door.call(path, body)[0] for path in ("/load_lora_adapter", "/unload_lora_adapter")] == [401, 401]
    door.headers = {"Authorization": "Bearer admin"}
    for name, complaint in [("a:b", "lora_name"), ("a\n", "lora_name"), ("tiny", "model itself"), ("a", "--max-loras")]:
        status, reply = door.call("/load_lora_adapter", body | {"lora_name": name})
        assert (status, reply["success"], complaint in reply["error_message"]) == (400, False, True)


@pytest.mark.parametrize("path", [*BODIES, "/v1/embeddings", "/encode"])
def test_another_servers_field_for_one_is_not_ignored(door, path):
    door.node.mode = "full"
    for name in ("lora_name", "lora_id", "lora_request", "lora", "adapter_id"):
        status, reply = door.call(path, BODIES.get(path, {"input": "a", "text": "a"}) | {name: "a"})
        assert (status, f"`{name}` is not supported" in str(reply)) == (400, True)


@pytest.mark.parametrize(
    ("wishes", "status"),
    [
        (Wishes(3, {"a": Adapter("/a", "new")}), 503),
        (Wishes(3, {"a": None}), 404),
        (Wishes(3, NAMED), 200),
        (Wishes(1, {"a": Adapter("/a", "older")}), 200),
    ],
    ids=["replaced", "unloaded", "untouched", "the router is behind"],
)
def test_a_node_that_has_missed_a_change_does_not_answer_with_the_old_one(door, wishes, status):
    door.dispatcher.roster.nodes["d"].matched, door.dispatcher.roster.wishes = 2, wishes
    assert door.call("/v1/completions", {"model": "a", "prompt": "a"})[0] == status
    assert ("a" in [card["id"] for card in door.call("/v1/models")[1]["data"]]) == (status == 200)


@pytest.mark.parametrize(("digests", "meant"), [("AAB", "A"), ("ABB", "B"), ("AB", "B")])
def test_a_name_means_one_adapter_whichever_node_is_least_loaded(digests, meant):
    for by_load in permutations(digests):
        reports = [AdapterReport(1, {"a": Adapter("/a", digest)}) for digest in by_load]
        nodes = [NodeView(record("d", "decode"), adapters=report) for report in reports]
        roster, ask = Mock(rankings={"words": nodes}, wishes=Wishes()), Mock()
        service = Mock(model="tiny", tokenizer=Mock(digest="words"), dispatcher=Mock(roster=roster))
        choose_adapters(service, Mock(model="a", lora_path=""), [ask])
        assert ask.adapter == meant
