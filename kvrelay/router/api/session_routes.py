"""SGLang's `/open_session` and `/close_session`, and the operator's routes that list and purge sessions."""

from typing import Annotated

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.extras import Name
from kvrelay.protocol.sessions import Id, Idle
from kvrelay.router.api import bodies
from kvrelay.router.api.admin import Admin
from kvrelay.router.api.methods import routes_for
from kvrelay.router.api.replies import json_reply
from kvrelay.router.api.uploads import Uploads, admin_fields
from kvrelay.router.requests.sessions import SessionInfo, Sessions

LIST, PURGE = "/list_sessions", "/purge_sessions"
MAX_LISTED = 1000
MAX_PURGED_IDS = 10_000

_IdleSeconds = Annotated[float, Meta(ge=0)]


class OpenSession(Struct):
    session_id: Name | None = None
    timeout: Idle = 3600.0
    capacity_of_str_len: int | None = None  # limits nothing, as in SGLang


class CloseSession(Struct):
    session_id: Id


class ListSessions(Struct, forbid_unknown_fields=True):
    idle_seconds: _IdleSeconds = 0.0
    after: Name = ""  # an id
    limit: Annotated[int, Meta(ge=1, le=MAX_LISTED)] = 100


class SessionList(Struct):
    sessions: list[SessionInfo]
    total: int  # on all pages together
    next: str | None  # the `after` of the next page
    complete: bool  # every decode node has answered


class PurgeSessions(Struct, forbid_unknown_fields=True):
    all: bool = False
    idle_seconds: _IdleSeconds | None = None
    session_ids: Annotated[list[Id], Meta(max_length=MAX_PURGED_IDS)] | None = None


class Purged(Struct):
    purged: int


def routes(sessions: Sessions, uploads: Uploads) -> list[web.RouteDef]:
    async def open_session(request: web.Request) -> web.Response:
        async with uploads.read(request) as fields:
            body = bodies.parse(fields, OpenSession, {"streaming": (False,)})
            return json_reply(await sessions.open(body.session_id, body.timeout))

    async def close_session(request: web.Request) -> web.Response:
        async with uploads.read(request) as fields:
            await sessions.close([bodies.parse(fields, CloseSession, {}).session_id])
        return web.Response()

    return [
        *routes_for("GET POST", "/open_session", open_session),
        *routes_for("GET POST", "/close_session", close_session),
    ]


def admin_routes(sessions: Sessions, admin: Admin) -> list[web.RouteDef]:
    async def list_sessions(request: web.Request) -> web.Response:
        try:
            query = msgspec.convert(dict(request.query), ListSessions, strict=False)
        except msgspec.ValidationError as error:
            raise RequestError(f"the query is not valid: {str(error)[:400]}") from error
        found, is_complete = await sessions.describe(query.idle_seconds)
        rest = [session for session in found if session.session_id > query.after]
        page = rest[: query.limit]
        return json_reply(SessionList(page, len(found), page[-1].session_id if rest != page else None, is_complete))

    async def purge_sessions(request: web.Request) -> web.Response:
        body = bodies.parse(await admin_fields(request), PurgeSessions, {})
        if body.all + (body.idle_seconds is not None) + (body.session_ids is not None) != 1:
            raise RequestError("exactly one of `all`, `idle_seconds` and `session_ids` is needed")
        if body.all:
            return json_reply(Purged(await sessions.close_all()))
        if body.idle_seconds is not None:
            return json_reply(Purged(await sessions.close_idle(body.idle_seconds)))
        return json_reply(Purged(await sessions.close(body.session_ids or [])))

    return [web.get(LIST, admin.only(list_sessions)), web.post(PURGE, admin.only(purge_sessions))]
