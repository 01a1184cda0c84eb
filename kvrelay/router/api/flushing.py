"""SGLang's `/flush_cache`. Any worker can serve it, as the others learn of it from the nodes' events."""

import asyncio
from collections.abc import Iterable
from functools import partial
from time import monotonic

from aiohttp import web

from kvrelay.protocol.messages import Flush, Probe
from kvrelay.router.api.admin import Admin
from kvrelay.router.api.methods import routes_for
from kvrelay.router.links import Links
from kvrelay.router.routing.roster import NodeView, Roster

PATH = "/flush_cache"
ANSWER_SECONDS = 5.0


def routes(roster: Roster, links: Links, admin: Admin) -> list[web.RouteDef]:
    return routes_for("GET POST", PATH, admin.only(partial(_flush, roster, links)))


async def _flush(roster: Roster, links: Links, _request: web.Request) -> web.Response:
    """A report may have been on its way before, so only its count of flushes shows that a node has done ours."""

    def there(nodes: Iterable[NodeView]) -> list[str]:
        return [node.name for node in nodes if node.name in roster.nodes]

    await links.ask([node.name for node in roster.members if not node.lost], Probe())
    before = {node: _flushes(node) for node in roster.members if node.listed or not node.lost}
    deadline = monotonic() + ANSWER_SECONDS
    await links.ask(there(before), Flush())
    while (silent := [node for node in before if _flushes(node) <= before[node]]) and monotonic() < deadline:
        await asyncio.sleep(0.01)
        await links.ask(there(silent), Probe())
    if silent:
        names = ", ".join(sorted(node.record.id for node in silent))
        return web.Response(status=503, text=f"Not all caches were flushed. These nodes did not answer: {names}\n")
    return web.Response(text=f"Cache flushed.\nNodes: {len(before)}. Requests under way were not disturbed.\n")


def _flushes(node: NodeView) -> int:
    return node.report.counters.flushes if node.report else 0
