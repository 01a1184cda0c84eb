"""SGLang's routes that record how tokens are spread over experts. A dump comes in the reply; no file is written."""

from functools import partial
from typing import Literal

import msgspec
from aiohttp import web
from msgspec import Struct

from kvrelay.protocol.commands import RecordExperts
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.experts import NO_EXPERTS, ExpertCounts
from kvrelay.router.api.admin import Admin
from kvrelay.router.api.methods import routes_for
from kvrelay.router.api.replies import json_reply
from kvrelay.router.desks import Desks
from kvrelay.router.routing.roster import NodeView

Action = Literal["start", "stop", "dump"]
_RECORD_ACTIONS: tuple[Action, ...] = "start", "stop", "dump"
PATHS = {action: f"/{action}_expert_distribution_record" for action in _RECORD_ACTIONS}


class NodeCounts(ExpertCounts, frozen=True):
    id: str
    role: str


class Distribution(Struct):
    nodes: list[NodeCounts]


def routes(desks: Desks, admin: Admin) -> list[web.RouteDef]:
    handlers = {path: admin.only(partial(_record_experts, desks, action)) for action, path in PATHS.items()}
    return [route for path, handler in handlers.items() for route in routes_for("GET POST", path, handler)]


async def _record_experts(desks: Desks, action: Action, _request: web.Request) -> web.Response:
    answers = await desks.command(RecordExperts(action))
    if not answers:
        raise RequestError("there is no node to record experts on", 503)
    if not (answers := {node: done for node, done in answers.items() if done.error != NO_EXPERTS}):
        raise RequestError(f"{NO_EXPERTS} to record")
    if failures := sorted(f"{node.record.id}: {done.error}" for node, done in answers.items() if done.error):
        raise RequestError(f"not every node could {action} its record ({'; '.join(failures)})", 503)
    if action != "dump":
        return web.Response(text=f"Recording {'started' if action == 'start' else 'stopped'}. Nodes: {len(answers)}.\n")
    nodes = (_expert_counts(node, done.result) for node, done in answers.items())
    return json_reply(Distribution(sorted(nodes, key=lambda node: node.id)))


def _expert_counts(node: NodeView, result: bytes) -> NodeCounts:
    counts = msgspec.msgpack.decode(result, type=ExpertCounts)
    return NodeCounts(counts.recording, counts.layers, node.record.id, node.record.role)
