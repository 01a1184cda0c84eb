"""A load that is overtaken by other changes of its name, or fails while the bootstrap server is away."""

import asyncio
from types import SimpleNamespace

import pytest

from kvrelay.protocol.commands import CommandResult
from kvrelay.protocol.desired_state import AdapterReport, DesiredState, LoraAdapter
from kvrelay.protocol.errors import RequestError
from kvrelay.router.admin.lora import LoraUpdater
from kvrelay.router.routing.roster import NodeView
from tests.support.fakes import record

THEIRS = {"sql": LoraAdapter("/theirs", "theirs")}


class Cluster:
    """One node. As soon as our load is in the desired state, another router changes that to `later`."""

    def __init__(self, later, has_loaded):
        self.node, self.desired_state = NodeView(record("d", "decode"), adapters=AdapterReport(1)), DesiredState()
        self._later, self._has_loaded = later, has_loaded

    async def ask(self, nodes, question):
        pass

    async def broadcast_command(self, rank_command, seconds):
        return {self.node: CommandResult(0, None, b"ours")}

    async def change_desired_state(self, change):
        self.desired_state = change(self.desired_state)
        if not self.node.matched:
            self.desired_state, self.node.matched = DesiredState(2, self._later), 2
            self.node.adapters = AdapterReport(1, self._later if self._has_loaded else {})
        return 1


@pytest.mark.parametrize(("later", "has_loaded"), [({}, False), (THEIRS, False), (THEIRS, True)])
def test_it_fails_and_leaves_the_later_change_alone(later, has_loaded):
    cluster = Cluster(later, has_loaded)
    changes = LoraUpdater(SimpleNamespace(members=[cluster.node]), cluster, cluster, cluster)
    with pytest.raises(RequestError, match="unloaded meanwhile"):
        asyncio.run(changes.load("sql", "/ours", False, True))
    assert cluster.desired_state.adapters == later


def test_it_waits_while_any_node_has_a_sequence_of_the_adapter_whose_slot_it_needs():
    cluster, probes = Cluster({}, False), []
    other = NodeView(record("e", "decode"))
    cluster.node.adapters = AdapterReport(1, resident=frozenset(["old"]))

    async def ask(nodes, question):
        assert not cluster.node.matched or len(probes) > 3
        probes.append(question)
        other.report = SimpleNamespace(adapters_in_use={"old"} if len(probes) <= 3 else set())

    cluster.ask = ask
    changes = LoraUpdater(SimpleNamespace(members=[cluster.node, other]), cluster, cluster, cluster)
    with pytest.raises(RequestError, match="unloaded meanwhile"):
        asyncio.run(changes.load("sql", "/ours", False, True))
    assert len(probes) > 3


class Outage(Cluster):
    """The node fails to load it. The server is then away for three tries, and comes back with `later` on top."""

    tries = 0

    async def change_desired_state(self, change):
        self.tries += 1
        if self.tries in (2, 3, 4):
            raise RequestError("the bootstrap server is away", 503)
        if self.tries == 5:
            self.desired_state = DesiredState(2, self.desired_state.adapters | self._later)
        self.desired_state, self.node.matched = change(self.desired_state), 1
        return 1


@pytest.mark.parametrize("later", [{}, THEIRS])
def test_a_failed_load_is_taken_back_when_the_bootstrap_server_returns(later):
    cluster = Outage(later, has_loaded=False)
    changes = LoraUpdater(SimpleNamespace(members=[cluster.node]), cluster, cluster, cluster)

    async def load():
        assert all((await changes.load("sql", "/ours", False, True)).values())
        assert "sql" in cluster.desired_state.adapters
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.gather(*others)

    asyncio.run(load())
    assert (cluster.desired_state.adapters, cluster.tries) == (later, 5)


def test_the_adapters_in_use_are_gathered_once_for_all_nodes():
    cluster, looks = Cluster({}, False), []

    class Report:
        adapters_in_use = property(lambda self: looks.append(self) or set())

    nodes = {str(n): NodeView(record(str(n), "decode"), report=Report(), adapters=AdapterReport(1)) for n in range(30)}
    changes = LoraUpdater(SimpleNamespace(members=[*nodes.values()]), cluster, cluster, cluster)
    results = asyncio.run(changes._wait_for_slot(nodes.values(), THEIRS["sql"]))
    assert (list(results.values()), len(looks)) == ([None] * 30, 30)
