"""SGLang's `/flush_cache`. Any worker can serve it, as the others learn of it from the nodes' events."""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial
from time import monotonic

from aiohttp import web

from kvrelay.protocol.messages import Flush, Probe, Question
from kvrelay.router.api.admin import Admin
from kvrelay.router.api.methods import routes_for
from kvrelay.router.links import Links
from kvrelay.router.routing.roster import NodeView, Roster

PATH = "/flush_cache"
ANSWER_SECONDS = 5.0
STORAGE_SECONDS = 600.0  # to remove the pages, for a node that keeps answering


def routes(roster: Roster, links: Links, admin: Admin) -> list[web.RouteDef]:
    return routes_for("GET POST", PATH, admin.only(partial(_flush_caches, roster, links)))


async def _flush_caches(roster: Roster, links: Links, _request: web.Request) -> web.Response:
    """Flushes every node's caches. Any worker can do so, as the others learn of it from the nodes' KV events.

    A report may have been sent before the flush arrived, so only its count of flushes shows that a node has done ours.
    """

    async def ask(nodes: Iterable[NodeView], question: Question) -> None:
        await links.ask([node.name for node in nodes if node.name in roster.nodes], question)

    async def wait_for(is_late: Callable[[NodeView], bool], seconds: float) -> None:
        deadline = monotonic() + seconds
        while (late := [*filter(is_late, before)]) and monotonic() < deadline:
            await asyncio.sleep(0.01)
            await ask(late, Probe())

    def is_silent(node: NodeView) -> bool:
        return _flush_count(node) <= before[node]

    await ask([node for node in roster.members if not node.lost], Probe())
    if not (before := {node: _flush_count(node) for node in roster.members if node.listed or not node.lost}):
        return web.Response(status=503, text="Nothing was flushed, as no node answers.\n")
    await ask(before, Flush())
    await wait_for(is_silent, ANSWER_SECONDS)
    await wait_for(lambda node: node.standing.storage_flush == "under_way" and not node.lost, STORAGE_SECONDS)
    for trouble, nodes in {
        "did not answer": [*filter(is_silent, before)],
        "could not clear their storage": [node for node in before if node.standing.storage_flush != "done"],
    }.items():
        if names := ", ".join(sorted(node.record.id for node in nodes)):
            return web.Response(status=503, text=f"Not all caches were flushed. These nodes {trouble}: {names}\n")
    return web.Response(text=f"Cache flushed.\nNodes: {len(before)}. Requests under way were not disturbed.\n")


def _flush_count(node: NodeView) -> int:
    """The node's count of flushes. The counter is only a fallback, as a weight update raises it too."""
    if node.standing.flushes is not None:
        return node.standing.flushes
    return node.report.counters.flushes if node.report else 0
