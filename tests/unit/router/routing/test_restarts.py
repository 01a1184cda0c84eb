from types import SimpleNamespace

import pytest

from kvrelay.protocol.messages import NodeReport
from kvrelay.protocol.stats import Counters, PageCounts
from kvrelay.router.routing.dispatcher import RollingRestarter
from kvrelay.router.routing.roster import NodeView
from tests.support.fakes import record


def node(name, role, needs_restart=False):
    return NodeView(record(name, role), NodeReport(False, 0, 0, PageCounts(1, 1, 0, 0, 0), Counters(), needs_restart))


@pytest.mark.parametrize(("prefill", "is_restarted"), [("b", True), ("another", False)])
def test_a_restart_waits_for_a_missing_node_but_not_for_one_that_changed_its_role(prefill, is_restarted):
    told = []
    registry = SimpleNamespace(nodes={name: node(name, "decode") for name in "ab"})
    registry.wire = SimpleNamespace(send=lambda name, message: told.append(name))
    restarts = RollingRestarter(registry, "decode")
    restarts.tick()
    registry.nodes = {"a": node("a", "decode", needs_restart=True), prefill: node(prefill, "prefill")}
    for _ in range(20):
        restarts.tick()
    assert set(told) == ({registry.nodes["a"].name} if is_restarted else set())
