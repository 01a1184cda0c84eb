"""Writes whole replies."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec
from aiohttp import web

from kvrelay.protocol.errors import RequestError

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
ErrorFormat = Callable[[RequestError], object]

_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    409: {"X-Should-Retry": "false"},  # or OpenAI's client would send an aborted request again
    429: {"Retry-After": "1"},
}

encode = msgspec.json.Encoder().encode


def json_reply(body: object, status: int = 200) -> web.Response:
    return web.Response(body=encode(body), status=status, content_type="application/json")


def error_reply(error: RequestError, error_format: ErrorFormat) -> web.Response:
    response = json_reply(error_format(error), error.status)
    response.headers.update(_ERROR_HEADERS.get(error.status, {}))
    return response


async def whole_reply(request: web.Request, body: object) -> web.Response:
    """Returns once it is written, so that a slow reader's request still counts as under way."""
    response = json_reply(body)
    with suppress(ConnectionError):  # the client has left
        await response.prepare(request)
        await response.write_eof()
    return response
