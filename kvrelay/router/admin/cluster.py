"""The admin routes that describe the cluster, drain a node, change a node's role, and flush the caches."""

import asyncio
import dataclasses
from collections.abc import Callable, Iterable
from functools import partial
from http import HTTPStatus
from time import monotonic
from typing import Any

import msgspec
from aiohttp import web

from kvrelay.protocol.directory import AssignedRole, RoleName
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.messages import ChangeRole, Drain, Flush, NodeReport, Probe, ReportRequest
from kvrelay.protocol.stats import Counters, PageCounts
from kvrelay.router.catalog import ModelCatalog
from kvrelay.router.http import bodies
from kvrelay.router.http.app import Auth, Route, RouteDoc, ServedBy
from kvrelay.router.http.bodies import MODEL, read_admin_body
from kvrelay.router.http.responses import json_response, openai_error
from kvrelay.router.links import NodeLinks
from kvrelay.router.observability.metrics import ReadTotals, node_state
from kvrelay.router.routing.dispatcher import RetryCounts
from kvrelay.router.routing.roster import NodeRegistry, NodeView
from kvrelay.router.served_model import ServedModel

ROLE_SECONDS = 10.0  # for a node to serve in its new role, before the answer is 202
_NO_REPORT = NodeReport(False, 0, 0, PageCounts(0, 0, 0, 0, 0), Counters())


FLUSH_SECONDS = 5.0
STORAGE_FLUSH_SECONDS = 600.0  # to remove the pages, for a node that keeps answering


class RoleChangeRequest(msgspec.Struct, forbid_unknown_fields=True):
    role: AssignedRole


class ClusterRoutes:
    """The routes that are about the nodes of all models, unless the query names one."""

    def __init__(self, catalog: ModelCatalog, totals: ReadTotals) -> None:
        self._catalog, self._totals = catalog, totals
        self._changing: set[NodeView] = set()  # told to change role, which their reports may not show yet

    def routes(self) -> list[Route]:
        admin, doc = partial(Route, errors=openai_error, auth=Auth.ADMIN_KEY), partial(RouteDoc, query=[MODEL])
        # One worker must know of all drains and role changes at once, to keep the last decode node.
        on_one_worker = partial(admin, "POST", served_by=ServedBy.FIRST_WORKER)
        return [
            admin("GET", "/cluster", self._cluster, doc("Give each node's state, pages and counters")),
            on_one_worker("/cluster/nodes/{id}/drain", self._drain, doc("Have a node finish its work and exit")),
            on_one_worker(
                "/cluster/nodes/{id}/role", self._change_role, doc("Give a node the other role", [RoleChangeRequest])
            ),
        ]

    async def _cluster(self, request: web.Request) -> web.Response:
        models, client = self._catalog.named_in_query(request), self._catalog.own.bootstrap
        await asyncio.gather(*(model.probe() for model in models))
        nodes = sorted((node for model in models for node in model.answering), key=_by_model_and_id)
        counts = (await self._totals()).counts
        body = {
            "bootstrap": {"url": client.url, "pid": client.server_pid},
            **{field.name: counts[field.name] for field in dataclasses.fields(RetryCounts)},
            **({"pending_models": self._catalog.pending} if self._catalog.pending else {}),
            "nodes": [*map(_describe_node, nodes)],
        }
        return json_response(body)

    async def _drain(self, request: web.Request) -> web.Response:
        model, node = self._node_named_by(request)
        await model.links.ask([node.name], Drain())
        return json_response(_describe_node(node), 200 if node_state(node) == "draining" else 202)

    async def _change_role(self, request: web.Request) -> web.Response:
        role = bodies.convert(await read_admin_body(request), RoleChangeRequest).role
        model, node = self._node_named_by(request)
        if node_state(node) == "draining" or node in self._changing:
            raise RequestError(f"{node.record.id!r} is draining", HTTPStatus.CONFLICT)
        if node.record.prefills_for_peers:
            await model.links.ask([node.name], node.assigning(role))
            return json_response(_describe_node(node), 200 if node.assignment.role == role else 202)
        if role == "shared":
            raise RequestError(
                f"{node.record.id!r} cannot be made a shared node, as it was started without --auto-role"
            )
        if node.record.role == role:
            return await _once_serving(model, node, role)
        if node.record.replica:
            raise RequestError("a data-parallel node keeps its role; start it again in the other", HTTPStatus.CONFLICT)
        if _serving(model) - self._changing == {node}:
            raise RequestError(f"{node.record.id!r} is the last decode node that is ready", HTTPStatus.CONFLICT)
        self._changing.add(node)
        try:
            await model.links.ask([node.name], ChangeRole(role))
            return await _once_serving(model, node, role)
        finally:
            self._changing.remove(node)

    def _node_named_by(self, request: web.Request) -> tuple[ServedModel, NodeView]:
        node_id, models = request.match_info["id"], self._catalog.named_in_query(request)
        found = [(model, node) for model in models for node in model.answering if node.record.id == node_id]
        if not found:
            raise RequestError(f"no node called {node_id[:200]!r} answers", HTTPStatus.NOT_FOUND)
        if len(found) > 1:
            advice = "send SIGTERM to the one you mean" if len(dict(found)) == 1 else "add `?model=NAME`"
            raise RequestError(f"{len(found)} nodes are called {node_id!r}; {advice}", HTTPStatus.CONFLICT)
        return found[0]


def flush_route(model: ServedModel) -> Route:
    doc = RouteDoc("Empty the caches of the model's nodes", response=str, media_type="text/plain")
    handler = partial(_flush_caches, model.registry, model.links)
    return Route("GET POST", "/flush_cache", handler, doc, errors=openai_error, auth=Auth.ADMIN_KEY)


async def _once_serving(model: ServedModel, node: NodeView, role: RoleName) -> web.Response:
    deadline = monotonic() + ROLE_SECONDS
    while monotonic() < deadline:
        for each in model.answering:
            if each.available and (each.record.id, each.record.role) == (node.record.id, role):
                return json_response(_describe_node(each))
        await asyncio.sleep(0.05)
    return json_response(_describe_node(node), 202)


def _serving(model: ServedModel) -> set[NodeView]:
    """The available decode nodes that this router can use. One with another tokenizer may be ready too."""
    pairing = model.dispatcher.pairing
    return {node for node in pairing.decode_nodes() if node.available} if pairing.has_decode_nodes else set()


def _by_model_and_id(node: NodeView) -> tuple[str, str]:
    return node.record.model_name, node.record.id


def _describe_node(node: NodeView) -> dict[str, Any]:
    record, report = node.record, node.report or _NO_REPORT
    return {
        "id": record.id,
        **({"model": record.model_name} if record.card else {}),
        "role": record.role,
        **({"assigned_role": node.role, "role_changes": node.assignment.number} if record.prefills_for_peers else {}),
        **({"utilization": report.utilization} if report.utilization else {}),
        "state": node_state(node),
        "pids": [rank.pid for rank in record.ranks],
        "sequences": report.sequences,
        "pages": report.pages,
        **({"tail_pages": report.tail_pages} if report.tail_pages else {}),
        "host_cache_tokens": report.host_cache,
        **msgspec.to_builtins(report.counters),
        "indexed_pages": len(node.cache),
        "adapters": report.adapters.named,
        "failed_adapters": report.adapters.failed,
        "weights": report.status.weights,
        "kv_scales": report.status.kv_scales,
        "released": sorted(report.status.released),
        "failure": node.other_model or report.status.failure,
        "url": record.url,
        "fingerprint": record.fingerprint,
        "faults": record.faults,
    }


async def _flush_caches(registry: NodeRegistry, links: NodeLinks, _request: web.Request) -> web.Response:
    """Flushes every node's caches. Any worker can do so, as the others learn of it from the nodes' KV events.

    A report may have been sent before the flush arrived, so only its count of flushes shows that a node has done ours.
    """

    async def ask(nodes: Iterable[NodeView], question: ReportRequest) -> None:
        await links.ask([node.name for node in nodes if node.name in registry.nodes], question)

    async def wait_for(is_late: Callable[[NodeView], bool], seconds: float) -> None:
        deadline = monotonic() + seconds
        while (late := [*filter(is_late, before)]) and monotonic() < deadline:
            await asyncio.sleep(0.01)
            await ask(late, Probe())

    def is_silent(node: NodeView) -> bool:
        return _flush_count(node) <= before[node]

    await ask([node for node in registry.members if not node.lost], Probe())
    if not (before := {node: _flush_count(node) for node in registry.members if node.listed or not node.lost}):
        return web.Response(status=503, text="Nothing was flushed, as no node answers.\n")
    await ask(before, Flush())
    await wait_for(is_silent, FLUSH_SECONDS)
    await wait_for(lambda node: node.status.storage_flush == "under_way" and not node.lost, STORAGE_FLUSH_SECONDS)
    for trouble, nodes in {
        "did not answer": [*filter(is_silent, before)],
        "could not clear their storage": [node for node in before if node.status.storage_flush != "done"],
    }.items():
        if names := ", ".join(sorted(node.record.id for node in nodes)):
            return web.Response(status=503, text=f"Not all caches were flushed. These nodes {trouble}: {names}\n")
    return web.Response(text=f"Cache flushed.\nNodes: {len(before)}. Requests under way were not disturbed.\n")


def _flush_count(node: NodeView) -> int:
    """The node's count of flushes. The counter is only a fallback, as a weight update raises it too."""
    if node.status.flushes is not None:
        return node.status.flushes
    return node.report.counters.flushes if node.report else 0
