"""The routes that tell how the cluster is, and that act on its nodes."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic
from typing import Any

import msgspec
from aiohttp import web

from kvrelay.bootstrap.client import BootstrapClient
from kvrelay.metrics import Collected, metrics_reply, node_series
from kvrelay.net.http import healthy
from kvrelay.protocol.directory import RoleName
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.figures import Counters, PageCounts
from kvrelay.protocol.messages import ChangeRole, Drain, Probe, Report
from kvrelay.router.api import bodies
from kvrelay.router.api.admin import Admin
from kvrelay.router.api.replies import json_reply
from kvrelay.router.api.uploads import admin_fields
from kvrelay.router.links import Links
from kvrelay.router.observe.metrics import RouterMetrics, Totals, state_of
from kvrelay.router.routing.dispatch import Dispatcher
from kvrelay.router.routing.roster import NodeView

ROLE_SECONDS = 10.0  # for a node to serve in its new role, before the answer is 202
_NO_REPORT = Report(False, 0, 0, PageCounts(0, 0, 0, 0, 0), Counters())


class RoleChange(msgspec.Struct, forbid_unknown_fields=True):
    role: RoleName


class ClusterRoutes:
    def __init__(
        self,
        dispatcher: Dispatcher,
        links: Links,
        bootstrap: BootstrapClient,
        metrics: RouterMetrics,
        wait_for_nodes: int,
        admin: Admin,
        totals: Callable[[], Awaitable[Totals]] | None = None,
    ) -> None:
        """`totals` are those of all workers, if there are several."""
        self._dispatcher, self._links, self._bootstrap = dispatcher, links, bootstrap
        self._metrics, self._awaited_nodes = metrics, wait_for_nodes
        self._admin, self._totals = admin, totals or metrics.totals
        self._changing: set[NodeView] = set()  # told to change role, which their reports may not show yet

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", healthy),
            web.get("/ready", self._ready),
            web.get("/metrics", self._scrape),
            web.get("/cluster", self._admin.only(self._cluster)),
            web.post("/cluster/nodes/{id}/drain", self._admin.only(self._drain)),
            web.post("/cluster/nodes/{id}/role", self._admin.only(self._change_role)),
        ]

    async def _ready(self, _request: web.Request) -> web.Response:
        joined = sum(node.available for node in self._answering())
        if joined < self._awaited_nodes:
            raise RequestError(f"{joined} of {self._awaited_nodes} nodes have joined", 503)
        self._awaited_nodes = 0  # from now on, one decode node is enough to serve
        if not any(node.available for node in self._dispatcher.pairing.decode_nodes()):
            raise RequestError("no decode node is connected", 503)
        return web.Response()

    async def _scrape(self, request: web.Request) -> web.Response:
        own = Collected(partial(self._metrics.collect, await self._totals()))
        if request.query.get("nodes") == "0":
            return metrics_reply(own)
        await self._links.ask([node.name for node in self._answering()], Probe())
        # Prometheus refuses a series that comes twice, so of two incarnations the later one stands for its id.
        readings = {node.record.id: (node.record, node.report) for node in self._answering() if node.report}
        return metrics_reply(own, Collected(lambda: node_series(list(readings.values()))))

    async def _cluster(self, _request: web.Request) -> web.Response:
        await self._links.ask([node.name for node in self._answering()], Probe())
        bootstrap = {"url": self._bootstrap.url, "pid": self._bootstrap.server_pid}
        nodes = [_describe_node(node) for node in sorted(self._answering(), key=lambda node: node.record.id)]
        counts = (await self._totals()).counts
        retries = {name: counts[name] for name in dataclasses.asdict(self._dispatcher.counts)}
        return json_reply({"bootstrap": bootstrap, **retries, "nodes": nodes})

    async def _drain(self, request: web.Request) -> web.Response:
        node = self._node_by_id(request.match_info["id"])
        await self._links.ask([node.name], Drain())
        return json_reply(_describe_node(node), 200 if state_of(node) == "draining" else 202)

    async def _change_role(self, request: web.Request) -> web.Response:
        role = bodies.convert(await admin_fields(request), RoleChange).role
        node = self._node_by_id(request.match_info["id"])
        if state_of(node) == "draining" or node in self._changing:
            raise RequestError(f"{node.record.id!r} is draining", 409)
        if node.record.role == role:
            return await self._once_serving(node, role)
        if self._serving() - self._changing == {node}:
            raise RequestError(f"{node.record.id!r} is the last decode node that is ready", 409)
        self._changing.add(node)
        try:
            await self._links.ask([node.name], ChangeRole(role))
            return await self._once_serving(node, role)
        finally:
            self._changing.remove(node)

    async def _once_serving(self, node: NodeView, role: RoleName) -> web.Response:
        deadline = monotonic() + ROLE_SECONDS
        while monotonic() < deadline:
            for each in self._answering():
                if each.available and (each.record.id, each.record.role) == (node.record.id, role):
                    return json_reply(_describe_node(each))
            await asyncio.sleep(0.05)
        return json_reply(_describe_node(node), 202)

    def _serving(self) -> set[NodeView]:
        """The available decode nodes that this router can use. One with another tokenizer may be ready too."""
        try:
            return {node for node in self._dispatcher.pairing.decode_nodes() if node.available}
        except RequestError:
            return set()

    def _node_by_id(self, node_id: str) -> NodeView:
        nodes = [node for node in self._answering() if node.record.id == node_id]
        if not nodes:
            raise RequestError(f"no node called {node_id[:200]!r} answers", 404)
        if len(nodes) > 1:
            raise RequestError(f"{len(nodes)} nodes are called {node_id!r}; send SIGTERM to the one you mean", 409)
        return nodes[0]

    def _answering(self) -> list[NodeView]:
        return [node for node in self._dispatcher.roster.nodes.values() if not node.lost]


def _describe_node(node: NodeView) -> dict[str, Any]:
    record, report = node.record, node.report or _NO_REPORT
    return {
        "id": record.id,
        "role": record.role,
        "state": state_of(node),
        "pids": [rank.pid for rank in record.ranks],
        "sequences": report.sequences,
        "pages": report.pages,
        **({"tail_pages": report.tail_pages} if report.tail_pages else {}),
        **msgspec.structs.asdict(report.counters),
        "indexed_pages": len(node.cache),
        "adapters": report.adapters.named,
        "failed_adapters": report.adapters.failed,
        "weights": report.standing.weights,
        "released": sorted(report.standing.released),
        "failure": node.other_model or report.standing.failure,
        "url": record.url,
        "fingerprint": record.fingerprint,
        "faults": record.faults,
    }
