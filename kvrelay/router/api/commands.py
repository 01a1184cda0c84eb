"""What the routes that act on every node share: the admin key, the body, a turn, and the reply."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, TypeVar

from aiohttp import web
from msgspec import Meta, Struct

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.standing import MAX_SECONDS
from kvrelay.router.api import bodies
from kvrelay.router.api.admin import Admin
from kvrelay.router.api.bodies import Json
from kvrelay.router.api.methods import routes_for
from kvrelay.router.api.replies import Handler, json_reply
from kvrelay.router.api.uploads import admin_fields
from kvrelay.router.commands.control import Control
from kvrelay.router.commands.turns import DEFAULT_SECONDS, Member, Turn
from kvrelay.router.observe.metrics import state_of


class Timed(Struct, kw_only=True):
    timeout: Annotated[float, Meta(gt=0, le=MAX_SECONDS)] = DEFAULT_SECONDS  # seconds, with those in the queue


Body = TypeVar("Body", bound=Timed)
Act = Callable[[Turn, Body], Awaitable[Json | web.Response | None]]  # more fields for the reply, or another reply


class Commands:
    def __init__(self, control: Control, admin: Admin) -> None:
        self.control, self.admin = control, admin

    def routes(
        self, methods: str, path: str, kind: type[Body], act: Act[Body], unsupported: bodies.Unsupported | None = None
    ) -> list[web.RouteDef]:
        async def handle(request: web.Request) -> web.Response:
            return await self.run(bodies.parse(await admin_fields(request), kind, unsupported or {}), act)

        return self.guarded(methods, path, handle)

    def guarded(self, methods: str, path: str, handle: Handler) -> list[web.RouteDef]:
        return routes_for(methods, path, self.admin.only(handle))

    async def run(self, body: Body, act: Act[Body]) -> web.Response:
        return await asyncio.shield(self._run(body, act))  # a client that leaves must not leave it half done

    async def _run(self, body: Body, act: Act[Body]) -> web.Response:
        turn = None
        try:
            async with self.control.turn(body.timeout, getattr(body, "update_id", None)) as turn:
                more = await act(turn, body)
        except RequestError as error:
            nodes = [_describe(member, str(error)) for member in turn.members] if turn else []
            return json_reply({"success": False, "message": str(error), "nodes": nodes}, error.status)
        if isinstance(more, web.Response) and not turn.has_failed:
            return more
        return _outcome(turn, more if isinstance(more, dict) else {})


def _outcome(turn: Turn, more: Json) -> web.Response:
    """A node that has gone is no failure: if it returns, it catches up from the bootstrap server's wishes."""
    errors = "; ".join(f"{member.node.record.id}: {member.error}" for member in turn.members if member.error)
    message = errors or f"Done on {len(turn.members)} node{'s' * (len(turn.members) > 1)}."
    nodes = [_describe(member, member.error) | member.told for member in turn.members]
    body = {"success": not turn.has_failed, "message": message, **more, "nodes": nodes}
    return json_reply(body, 400 if turn.has_failed else 200)


def _describe(member: Member, error: str) -> Json:
    record, weights = member.node.record, None if member.node.lost else member.standing.weights
    identity = {"id": record.id, "role": record.role, "success": not error, "message": error}
    return identity | {"state": state_of(member.node), "weight_version": weights and weights.name}
