"""SGLang's `/open_session` and `/close_session`, and the operator's routes that list and purge sessions."""

from functools import partial
from typing import Annotated

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.sampling_params import ShortName
from kvrelay.protocol.sessions import IdleSeconds, SessionId
from kvrelay.router.generation.sessions import SessionInfo, SessionManager, scoped_session_id
from kvrelay.router.http import bodies
from kvrelay.router.http.app import Auth, Route, RouteDoc
from kvrelay.router.http.bodies import BodyReader, query_options, read_admin_body
from kvrelay.router.http.responses import json_response, native_error

MAX_LISTED = 1000
MAX_PURGED_IDS = 10_000

_IdleSeconds = Annotated[float, Meta(ge=0)]


class OpenSessionRequest(Struct):
    session_id: ShortName | None = None
    timeout: IdleSeconds = 3600.0
    capacity_of_str_len: int | None = None  # limits nothing, as in SGLang
    model: str | None = None


class CloseSessionRequest(Struct):
    session_id: SessionId
    model: str | None = None


class ListSessionsQuery(Struct, forbid_unknown_fields=True):
    idle_seconds: _IdleSeconds = 0.0
    after: ShortName = ""  # an id
    limit: Annotated[int, Meta(ge=1, le=MAX_LISTED)] = 100


class ListSessionsResponse(Struct):
    sessions: list[SessionInfo]
    total: int  # on all pages together
    next: str | None  # the `after` of the next page
    complete: bool  # every decode node has answered


class PurgeSessionsRequest(Struct, forbid_unknown_fields=True):
    all: bool = False
    idle_seconds: _IdleSeconds | None = None
    session_ids: Annotated[list[SessionId], Meta(max_length=MAX_PURGED_IDS)] | None = None


class PurgeSessionsResponse(Struct):
    purged: int


def routes(sessions: SessionManager, reader: BodyReader) -> list[Route]:
    async def open_session(request: web.Request) -> web.Response:
        async with reader.read(request) as fields:
            body = bodies.parse(fields, OpenSessionRequest, {"streaming": (False,)})
            return json_response(await sessions.open(body.session_id, body.timeout))

    async def close_session(request: web.Request) -> web.Response:
        async with reader.read(request) as fields:
            await sessions.close([scoped_session_id(bodies.parse(fields, CloseSessionRequest, {}).session_id)])
        return web.Response()

    async def list_sessions(request: web.Request) -> web.Response:
        try:
            query = msgspec.convert(query_options(request), ListSessionsQuery, strict=False)
        except msgspec.ValidationError as error:
            raise RequestError(f"the query is not valid: {str(error)[:400]}") from error
        found, is_complete = await sessions.describe(query.idle_seconds)
        rest = [session for session in found if session.session_id > query.after]
        page = rest[: query.limit]
        return json_response(
            ListSessionsResponse(page, len(found), page[-1].session_id if rest != page else None, is_complete)
        )

    async def purge_sessions(request: web.Request) -> web.Response:
        body = bodies.parse(await read_admin_body(request), PurgeSessionsRequest, {})
        if body.all + (body.idle_seconds is not None) + (body.session_ids is not None) != 1:
            raise RequestError("exactly one of `all`, `idle_seconds` and `session_ids` is needed")
        if body.all:
            return json_response(PurgeSessionsResponse(await sessions.close_all()))
        if body.idle_seconds is not None:
            return json_response(PurgeSessionsResponse(await sessions.close_idle(body.idle_seconds)))
        return json_response(PurgeSessionsResponse(await sessions.close(body.session_ids or [])))

    client = partial(Route, "GET POST", errors=native_error)
    admin = partial(Route, errors=native_error, auth=Auth.ADMIN_KEY)
    return [
        client(
            "/open_session",
            open_session,
            RouteDoc("Open a session, and give its id", [OpenSessionRequest], response=str),
        ),
        client(
            "/close_session",
            close_session,
            RouteDoc("Close a session", [CloseSessionRequest], response=None),
            is_rate_limited=False,
        ),
        admin(
            "GET",
            "/list_sessions",
            list_sessions,
            RouteDoc(
                "List the open sessions", response=ListSessionsResponse, query=ListSessionsQuery.__struct_fields__
            ),
        ),
        admin(
            "POST",
            "/purge_sessions",
            purge_sessions,
            RouteDoc(
                "Close all sessions, or those that are idle or named",
                [PurgeSessionsRequest],
                response=PurgeSessionsResponse,
            ),
        ),
    ]
