from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from kvrelay.protocol.messages import ChangeRole
from kvrelay.router.admin import cluster
from kvrelay.router.routing.ranking import Ranking
from kvrelay.router.routing.roster import NodeView
from tests.support.cluster import eventually
from tests.support.fakes import record


@pytest.fixture
def join(router):
    nodes = router.dispatcher.registry.nodes

    def join(name, role, incarnation=None, draining=False, tokenizer=None):
        report = replace(eventually(lambda: nodes["d"].report), draining=draining)
        entry = record(incarnation or name, role, tokenizer=tokenizer or nodes["d"].record.fingerprint.tokenizer)
        ranking = router.dispatcher.registry.rankings.get(entry.fingerprint.tokenizer) if role == "decode" else None
        node = nodes[incarnation or name] = NodeView(replace(entry, id=name), ranking=ranking or Ranking())
        node.note(report)

    yield join
    for name in nodes.keys() - {"d"}:
        del nodes[name]


def change(router, name, role):
    return router.call(f"/cluster/nodes/{name}/role", {"role": role})


@pytest.mark.parametrize("body", [b"", b"[]", {}, {"role": "both"}, {"role": None}, {"role": "decode", "now": True}])
def test_a_bad_body_is_refused(router, body):
    assert router.call("/cluster/nodes/d/role", body)[0] == 400


def test_no_node_is_told_unless_it_can_and_must_change(router, join):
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
        reply = change(router, name, role)
        assert (reply[0], word in str(reply[1])) == (status, True)
    assert not router.node.asked


def test_two_changes_at_once_leave_a_decode_node(router, join, monkeypatch):
    monkeypatch.setattr(cluster, "ROLE_SECONDS", 60)
    join("e", "decode")
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(change, router, "e", "prefill")
        eventually(lambda: router.node.asked)
        assert [change(router, name, "prefill")[0] for name in "de"] == [409, 409]
        join("e", "prefill", "e again")
        status, entry = first.result()
    assert (status, entry["id"], entry["role"], router.node.asked) == (
        200,
        "e",
        "prefill",
        [("e", ChangeRole("prefill"))],
    )


def test_a_change_that_takes_long_is_accepted(router, join, monkeypatch):
    monkeypatch.setattr(cluster, "ROLE_SECONDS", 0.1)
    join("p", "prefill")
    status, entry = change(router, "p", "decode")
    assert (status, entry["role"], router.node.asked) == (202, "prefill", [("p", ChangeRole("decode"))])
