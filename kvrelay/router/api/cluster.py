"""The routes that tell how the cluster is."""

import hmac
from typing import Any

import msgspec
from aiohttp import web

from kvrelay.bootstrap.client import BootstrapClient
from kvrelay.net.http import healthy
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.messages import Counters, PageCounts, Report
from kvrelay.router.api.openai import error_body
from kvrelay.router.api.replies import json_reply, with_errors
from kvrelay.router.dispatch import Dispatcher
from kvrelay.router.pairing import NodeView

_NO_REPORT = Report(False, 0, 0, PageCounts(0, 0, 0, 0, 0), Counters())


class ClusterRoutes:
    def __init__(
        self,
        dispatcher: Dispatcher,
        bootstrap: BootstrapClient,
        wait_for_nodes: int,
        admin_key: str | None,
        on_loopback: bool,
    ) -> None:
        self._dispatcher, self._bootstrap = dispatcher, bootstrap
        self._awaited_nodes = wait_for_nodes
        self._admin_key, self._on_loopback = admin_key, on_loopback

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", healthy),
            web.get("/ready", with_errors(self._ready, error_body)),
            web.get("/cluster", with_errors(self._cluster, error_body)),
        ]

    async def _ready(self, _request: web.Request) -> web.Response:
        pairing = self._dispatcher.pairing
        joined = sum(node.available for node in pairing.nodes.values())
        if joined < self._awaited_nodes:
            raise RequestError(f"{joined} of {self._awaited_nodes} nodes have joined", 503)
        self._awaited_nodes = 0  # from now on, one decode node is enough to serve
        pairing.decode_nodes()
        return web.Response()

    async def _cluster(self, request: web.Request) -> web.Response:
        self._check_admin(request)
        await self._dispatcher.refresh()
        nodes = [node for name, node in self._dispatcher.pairing.nodes.items() if name not in self._dispatcher.lost]
        bootstrap = {"url": self._bootstrap.url, "pid": self._bootstrap.server_pid}
        nodes.sort(key=lambda node: node.record.id)
        described = [_describe(node) for node in nodes]
        return json_reply({"bootstrap": bootstrap, "retries": self._dispatcher.retries, "nodes": described})

    def _check_admin(self, request: web.Request) -> None:
        if self._admin_key:
            given = request.headers.get("Authorization", "").encode(errors="surrogateescape")
            if not hmac.compare_digest(given, f"Bearer {self._admin_key}".encode()):
                raise RequestError("this route needs the router's --admin-key as a bearer token", 401)
        elif not self._on_loopback:
            raise RequestError("a router that is not bound to loopback needs --admin-key to serve this route", 403)


def _describe(node: NodeView) -> dict[str, Any]:
    record, report = node.record, node.report or _NO_REPORT
    return {
        "id": record.id,
        "role": record.role,
        "state": "starting" if node.report is None else "draining" if report.draining else "ready",
        "pids": [rank.pid for rank in record.ranks],
        "sequences": report.sequences,
        "pages": report.pages,
        **msgspec.structs.asdict(report.counters),
        "url": record.url,
        "fingerprint": record.fingerprint,
    }
