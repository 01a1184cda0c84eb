from types import SimpleNamespace

import pytest

from kvrelay.protocol.figures import Counters, PageCounts
from kvrelay.protocol.messages import Report
from kvrelay.router.routing.restarts import Restarts
from kvrelay.router.routing.roster import NodeView
from tests.support.fakes import record


def node(name, role, spent=False):
    return NodeView(record(name, role), Report(False, 0, 0, PageCounts(1, 1, 0, 0, 0), Counters(), spent))


@pytest.mark.parametrize(("prefill", "is_restarted"), [("b", True), ("another", False)])
def test_a_restart_waits_for_a_missing_node_but_not_for_one_that_changed_its_role(prefill, is_restarted):
    told = []
    roster = SimpleNamespace(nodes={name: node(name, "decode") for name in "ab"})
    roster.wire = SimpleNamespace(send=lambda name, message: told.append(name))
    restarts = Restarts(roster)
    restarts.tick()
    roster.nodes = {"a": node("a", "decode", spent=True), prefill: node(prefill, "prefill")}
    for _ in range(20):
        restarts.tick()
    assert set(told) == ({roster.nodes["a"].name} if is_restarted else set())
