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
    # seconds, including the wait for other commands
    timeout: Annotated[float, Meta(gt=0, le=MAX_SECONDS)] = DEFAULT_SECONDS


Body = TypeVar("Body", bound=Timed)
# An action returns extra fields for the standard response, or a response of its own.
Act = Callable[[Turn, Body], Awaitable[Json | web.Response | None]]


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
        # A client that disconnects must not leave the command half done.
        return await asyncio.shield(self._run(body, act))

    async def _run(self, body: Body, act: Act[Body]) -> web.Response:
        turn = None
        try:
            async with self.control.turn(body.timeout, getattr(body, "update_id", None)) as turn:
                extra = await act(turn, body)
        except RequestError as error:
            nodes = [_describe_participant(participant, str(error)) for participant in turn.members] if turn else []
            return json_reply({"success": False, "message": str(error), "nodes": nodes}, error.status)
        if isinstance(extra, web.Response) and not turn.has_failed:
            return extra
        return _outcome(turn, extra if isinstance(extra, dict) else {})


def _outcome(turn: Turn, extra: Json) -> web.Response:
    """Builds the response. A node that has gone is no failure: if it returns, it reconciles with the desired state."""
    errors = "; ".join(
        f"{participant.node.record.id}: {participant.error}" for participant in turn.members if participant.error
    )
    message = errors or f"Done on {len(turn.members)} node{'s' * (len(turn.members) > 1)}."
    nodes = [_describe_participant(participant, participant.error) | participant.told for participant in turn.members]
    body = {"success": not turn.has_failed, "message": message, **extra, "nodes": nodes}
    return json_reply(body, 400 if turn.has_failed else 200)


def _describe_participant(participant: Member, error: str) -> Json:
    record, weights = participant.node.record, None if participant.node.lost else participant.standing.weights
    identity = {"id": record.id, "role": record.role, "success": not error, "message": error}
    return identity | {"state": state_of(participant.node), "weight_version": weights and weights.name}
