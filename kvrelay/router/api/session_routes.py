"""SGLang's `/open_session` and `/close_session`."""

from aiohttp import web
from msgspec import Struct

from kvrelay.protocol.extras import Name
from kvrelay.protocol.sessions import Id, Idle
from kvrelay.router.api import bodies
from kvrelay.router.api.methods import routes_for
from kvrelay.router.api.replies import json_reply
from kvrelay.router.api.uploads import Uploads
from kvrelay.router.requests.sessions import Sessions


class OpenSession(Struct):
    session_id: Name | None = None
    timeout: Idle = 3600.0
    capacity_of_str_len: int | None = None  # limits nothing, as in SGLang


class CloseSession(Struct):
    session_id: Id


def routes(sessions: Sessions, uploads: Uploads) -> list[web.RouteDef]:
    async def open_session(request: web.Request) -> web.Response:
        async with uploads.read(request) as fields:
            body = bodies.parse(fields, OpenSession, {"streaming": (False,)})
            return json_reply(await sessions.open(body.session_id, body.timeout))

    async def close_session(request: web.Request) -> web.Response:
        async with uploads.read(request) as fields:
            await sessions.close(bodies.parse(fields, CloseSession, {}).session_id)
        return web.Response()

    return [
        *routes_for("GET POST", "/open_session", open_session),
        *routes_for("GET POST", "/close_session", close_session),
    ]
