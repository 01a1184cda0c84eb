from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from kvrelay.protocol.messages import ChangeRole
from kvrelay.router.api import cluster
from kvrelay.router.routing.ranking import Ranking
from kvrelay.router.routing.roster import NodeView
from tests.support.cluster import eventually
from tests.support.fakes import record


@pytest.fixture
def join(door):
    nodes = door.dispatcher.roster.nodes

    def join(name, role, incarnation=None, draining=False, tokenizer=None):
        report = replace(eventually(lambda: nodes["d"].report), draining=draining)
        entry = record(incarnation or name, role, tokenizer=tokenizer or nodes["d"].record.fingerprint.tokenizer)
        ranking = door.dispatcher.roster.rankings.get(entry.fingerprint.tokenizer) if role == "decode" else None
        node = nodes[incarnation or name] = NodeView(replace(entry, id=name), ranking=ranking or Ranking())
        node.note(report)

    yield join
    for name in nodes.keys() - {"d"}:
        del nodes[name]


def change(door, name, role):
    return door.call(f"/cluster/nodes/{name}/role", {"role": role})


@pytest.mark.parametrize("body", [b"", b"[]", {}, {"role": "both"}, {"role": None}, {"role": "decode", "now": True}])
def test_a_bad_body_is_refused(door, body):
    assert door.call("/cluster/nodes/d/role", body)[0] == 400


def test_no_node_is_told_unless_it_can_and_must_change(door, join):
    join("leaving", "decode", draining=True)
    join("foreign", "decode", tokenizer="another")
    join("twin", "prefill")
    join("twin", "prefill", "other twin")
    for name, role, status, word in [
        ("d", "decode", 200, "ready"),
        ("nobody", "decode", 404, "no node"),
        ("twin", "decode", 409, "2 nodes"),
        ("leaving", "prefill", 409, "draining"),
        ("leaving", "decode", 409, "draining"),
        ("d", "prefill", 409, "last decode node"),
    ]:
        reply = change(door, name, role)
        assert (reply[0], word in str(reply[1])) == (status, True)
    assert not door.node.asked


def test_two_changes_at_once_leave_a_decode_node(door, join, monkeypatch):
    monkeypatch.setattr(cluster, "ROLE_SECONDS", 60)
    join("e", "decode")
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(change, door, "e", "prefill")
        eventually(lambda: door.node.asked)
        assert [change(door, name, "prefill")[0] for name in "de"] == [409, 409]
        join("e", "prefill", "e again")
        status, entry = first.result()
    assert (status, entry["id"], entry["role"], door.node.asked) == (
        200,
        "e",
        "prefill",
        [("e", ChangeRole("prefill"))],
    )


def test_a_change_that_takes_long_is_accepted(door, join, monkeypatch):
    monkeypatch.setattr(cluster, "ROLE_SECONDS", 0.1)
    join("p", "prefill")
    status, entry = change(door, "p", "decode")
    assert (status, entry["role"], door.node.asked) == (202, "prefill", [("p", ChangeRole("decode"))])
