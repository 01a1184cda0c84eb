"""The routes that tell how the cluster is, and that act on its nodes."""

import dataclasses
from typing import Any

import msgspec
from aiohttp import web

from kvrelay.bootstrap.client import BootstrapClient
from kvrelay.metrics import Collected, metrics_reply, node_series
from kvrelay.net.http import bears, healthy
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.messages import Counters, Drain, PageCounts, Probe, Report
from kvrelay.router.api.openai import error_body
from kvrelay.router.api.replies import json_reply, with_errors
from kvrelay.router.dispatch import Dispatcher
from kvrelay.router.links import Links
from kvrelay.router.observe.metrics import RouterMetrics, state_of
from kvrelay.router.roster import NodeView

_NO_REPORT = Report(False, 0, 0, PageCounts(0, 0, 0, 0, 0), Counters())


class ClusterRoutes:
    def __init__(
        self,
        dispatcher: Dispatcher,
        links: Links,
        bootstrap: BootstrapClient,
        metrics: RouterMetrics,
        wait_for_nodes: int,
        admin_key: str | None,
        on_loopback: bool,
    ) -> None:
        self._dispatcher, self._links, self._bootstrap = dispatcher, links, bootstrap
        self._metrics, self._awaited_nodes = metrics, wait_for_nodes
        self._admin_key, self._on_loopback = admin_key, on_loopback

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", healthy),
            web.get("/ready", with_errors(self._ready, error_body)),
            web.get("/metrics", self._scrape),
            web.get("/cluster", with_errors(self._cluster, error_body)),
            web.post("/cluster/nodes/{id}/drain", with_errors(self._drain, error_body)),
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
        own = Collected(self._metrics.collect)
        if request.query.get("nodes") == "0":
            return metrics_reply(own)
        await self._links.ask([node.name for node in self._answering()], Probe())
        # Prometheus refuses a series that comes twice, so of two incarnations the later one stands for its id.
        readings = {node.record.id: (node.record, node.report) for node in self._answering() if node.report}
        return metrics_reply(own, Collected(lambda: node_series(list(readings.values()))))

    async def _cluster(self, request: web.Request) -> web.Response:
        self._check_admin(request)
        await self._links.ask([node.name for node in self._answering()], Probe())
        bootstrap = {"url": self._bootstrap.url, "pid": self._bootstrap.server_pid}
        nodes = [_describe(node) for node in sorted(self._answering(), key=lambda node: node.record.id)]
        return json_reply({"bootstrap": bootstrap, **dataclasses.asdict(self._dispatcher.counts), "nodes": nodes})

    async def _drain(self, request: web.Request) -> web.Response:
        self._check_admin(request)
        wanted = request.match_info["id"]
        nodes = [node for node in self._answering() if node.record.id == wanted]
        if not nodes:
            raise RequestError(f"no node called {wanted[:200]!r} answers", 404)
        if len(nodes) > 1:
            raise RequestError(f"{len(nodes)} nodes are called {wanted!r}; send SIGTERM to the one you mean", 409)
        await self._links.ask([nodes[0].name], Drain())
        described = _describe(nodes[0])
        return json_reply(described, 200 if described["state"] == "draining" else 202)

    def _answering(self) -> list[NodeView]:
        return [node for node in self._dispatcher.roster.nodes.values() if not node.lost]

    def _check_admin(self, request: web.Request) -> None:
        if self._admin_key:
            if not bears(request, self._admin_key):
                raise RequestError("this route needs the router's --admin-key as a bearer token", 401)
        elif not self._on_loopback:
            raise RequestError("a router that is not bound to loopback needs --admin-key to serve this route", 403)


def _describe(node: NodeView) -> dict[str, Any]:
    record, report = node.record, node.report or _NO_REPORT
    return {
        "id": record.id,
        "role": record.role,
        "state": state_of(node),
        "pids": [rank.pid for rank in record.ranks],
        "sequences": report.sequences,
        "pages": report.pages,
        **msgspec.structs.asdict(report.counters),
        "url": record.url,
        "fingerprint": record.fingerprint,
        "faults": record.faults,
    }
