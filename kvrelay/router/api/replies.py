"""Writes whole replies."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec
from aiohttp import web

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

encode = msgspec.json.Encoder().encode


def json_reply(body: object, status: int = 200) -> web.Response:
    return web.Response(body=encode(body), status=status, content_type="application/json")


async def whole_reply(request: web.Request, body: object) -> web.Response:
    """Returns once it is written, so that a slow reader's request still counts as under way."""
    response = json_reply(body)
    with suppress(ConnectionError):  # the client has left
        await response.prepare(request)
        await response.write_eof()
    return response
