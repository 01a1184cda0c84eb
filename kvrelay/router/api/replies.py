"""Writes whole replies."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec
from aiohttp import HttpVersion11, web

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

encode = msgspec.json.Encoder().encode


class LongList(NamedTuple):
    """A JSON response around one list, whose items are encoded only as fast as the client reads them."""

    opening: bytes  # up to and including the list's bracket
    items: Iterator[object]
    closing: bytes


def json_reply(body: object, status: int = 200) -> web.Response:
    return web.Response(body=encode(body), status=status, content_type="application/json")


async def whole_reply(request: web.Request, body: object) -> web.StreamResponse:
    """Returns only once the response is written, so that a slow reader's request keeps its admission slot."""
    if isinstance(body, LongList):
        return await _write_long_list(request, body)
    response = json_reply(body)
    with suppress(ConnectionError):  # the client has left
        await response.prepare(request)
        await response.write_eof()
    return response


async def _write_long_list(request: web.Request, body: LongList) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    if request.version < HttpVersion11:  # without chunks, only the connection's end marks the reply's
        response.force_close()
    with suppress(ConnectionError):
        await response.prepare(request)
        await response.write(body.opening)
        for index, item in enumerate(body.items):
            await response.write(b"," * bool(index) + encode(item))
            await asyncio.sleep(0)  # a write lets other streams run only if the client is slow
        await response.write_eof(body.closing)
    return response
