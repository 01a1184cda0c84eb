"""Each node's state by its name, including the nodes that have died and that the router no longer routes to."""

import asyncio
from collections.abc import Iterator
from time import monotonic
from typing import NamedTuple

from prometheus_client.core import GaugeMetricFamily, Metric

from kvrelay.bootstrap.store import LEASE_SECONDS
from kvrelay.protocol.directory import RoleName
from kvrelay.protocol.liveness import PROBE_SECONDS
from kvrelay.router.catalog import LOADING, ModelCatalog
from kvrelay.router.observability.metrics import node_state
from kvrelay.router.routing.roster import NodeView

MISSING_SECONDS = 86_400.0  # for which a dead node is shown, as its replacement may have another name
MAX_MISSING = 256


class _Name(NamedTuple):
    model: str  # empty for the router's own
    node: str


class _Missing(NamedTuple):
    role: RoleName
    since: float


class NodeStates:
    """Watches the registries, which forget a node a few seconds after its death."""

    def __init__(self, catalog: ModelCatalog) -> None:
        self._catalog = catalog
        self._present: dict[_Name, NodeView] = {}
        self._missing: dict[_Name, _Missing] = {}  # the oldest first

    async def watch(self) -> None:
        while True:
            self._update()
            await asyncio.sleep(LEASE_SECONDS / 4)

    def metrics(self, only: str | None = None) -> Iterator[Metric]:
        """The series of all models, or of the one whose nodes have the model name `only`."""
        self._update()
        states = [(name, node.record.role, node_state(node)) for name, node in self._present.items()]
        states += [(name, missing.role, "missing") for name, missing in self._missing.items()]
        nodes = GaugeMetricFamily(
            "kvrelay_node_state", "1 for a node's state.", labels=["node", "role", "state", "model"]
        )
        for name, role, state in states:
            if only in (None, name.model):
                nodes.add_metric([name.node, role, state, *filter(None, [name.model])], 1)
        yield nodes
        text = "1 for a model that has nodes, but that this router does not serve yet."
        pending = GaugeMetricFamily("kvrelay_model_pending", text, labels=["model", "state"])
        for model, why in self._catalog.pending.items():
            if only in (None, model):
                pending.add_metric([model, "loading" if why == LOADING else "failed"], 1)
        yield pending

    def _update(self) -> None:
        nodes = [
            node for model in self._catalog.running for node in model.registry.nodes.values() if not _has_left(node)
        ]
        nodes.sort(key=lambda node: not node.lost)  # of two incarnations, one that answers stands for the name
        present, now = {_Name(node.record.model_name, node.record.id): node for node in nodes}, monotonic()
        for name, node in self._present.items():
            if name not in present and node.lost and not _has_left(node):
                self._missing[name] = _Missing(node.record.role, now)
        kept = [
            each for each in self._missing.items() if each[0] not in present and now < each[1].since + MISSING_SECONDS
        ]
        self._present, self._missing = present, dict(kept[-MAX_MISSING:])


def _has_left(node: NodeView) -> bool:
    """Whether it has stopped in good order. Such a node gives its lease up, long before a dead node's would run out."""
    gave_up_lease = not node.listed and node.missed_probes * PROBE_SECONDS < LEASE_SECONDS / 2
    return node.lost and (gave_up_lease or bool(node.report and node.report.draining))
