"""Makes a router's workers answer as one. To the nodes, each is a router of its own."""

import asyncio
import os
import socket
import struct
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from http import HTTPStatus
from typing import NamedTuple

import msgspec
from aiohttp import web

from kvrelay.net.http import serving
from kvrelay.protocol.errors import RequestError
from kvrelay.router.api import logging_route
from kvrelay.router.api.admin import Admin
from kvrelay.router.api.errors import error_reply, openai_error
from kvrelay.router.api.replies import Handler, encode, json_reply
from kvrelay.router.api.uploads import admin_fields
from kvrelay.router.observe.metrics import RouterMetrics, Totals
from kvrelay.router.seats import Seat

ANSWER_SECONDS = 15.0  # more than any route waits by itself


class _Sharing(NamedTuple):
    workers: slice  # that answer the route
    is_admin: bool = False
    has_body: bool = False


_ALL, _FIRST = slice(None), slice(1)
# Any other route is answered by the worker that gets it.
_SHARED = {
    "/health": _Sharing(_ALL),
    "/ready": _Sharing(_ALL),
    logging_route.PATH: _Sharing(_ALL, is_admin=True, has_body=True),
    # One worker must know of all these changes at once, to keep the last decode node.
    "/cluster/nodes/{id}/drain": _Sharing(_FIRST, is_admin=True),
    "/cluster/nodes/{id}/role": _Sharing(_FIRST, is_admin=True, has_body=True),
}


class Crew:
    def __init__(self, seat: Seat, metrics: RouterMetrics, admin: Admin) -> None:
        self._local, self._addresses, self._metrics, self._admin = seat.local, seat.addresses, metrics, admin
        self._app = web.Application(middlewares=[_telling_errors, _only_for_our_user])
        self._app.router.add_get("/totals", self._own_totals)

    def serving(self) -> AbstractAsyncContextManager[None]:
        """Answers the other workers within the block. Call it once all routes are shared."""
        return serving(self._app, self._local)

    def share(self, route: web.RouteDef) -> web.RouteDef:
        """What to mount on the router's port: the route itself, or a relay to the workers that must answer it."""
        if route.path not in _SHARED:
            return route
        self._app.add_routes([route])
        workers, is_admin, has_body = _SHARED[route.path]
        relay: Handler = partial(_relay, self._addresses[workers], has_body)
        return web.route(route.method, route.path, self._admin.only(relay) if is_admin else relay, **route.kwargs)

    async def totals(self) -> Totals:
        replies = await asyncio.gather(*(_ask(address, "GET", "/totals") for address in self._addresses))
        first, *others = (msgspec.json.decode(body, type=Totals) for _, body in replies)
        return sum(others, first)

    async def _own_totals(self, _request: web.Request) -> web.Response:
        return json_reply(await self._metrics.totals())


async def _relay(addresses: list[str], has_body: bool, request: web.Request) -> web.Response:
    """Passes the request to each worker in turn, and answers with the first refusal or else the last reply."""
    body = encode(await admin_fields(request)) if has_body else b""
    credentials = request.headers.get("Authorization", "")
    for address in addresses:
        status, answer = await _ask(address, request.method, request.rel_url.raw_path_qs, body, credentials)
        if status >= HTTPStatus.BAD_REQUEST:
            break
    return web.Response(status=status, body=answer, content_type="application/json")


async def _ask(address: str, method: str, path: str, body: bytes = b"", credentials: str = "") -> tuple[int, bytes]:
    """The status and the body. Under uvloop, aiohttp's client cannot dial an abstract socket."""
    head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    head += f"Authorization: {credentials}\r\nContent-Length: {len(body)}\r\n\r\n"
    loop, reply = asyncio.get_running_loop(), b""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as line:
        line.setblocking(False)
        line.connect(address)  # a local one is made or refused at once
        async with asyncio.timeout(ANSWER_SECONDS):
            await loop.sock_sendall(line, head.encode(errors="surrogateescape") + body)
            while piece := await loop.sock_recv(line, 2**16):
                reply += piece
        if reply:
            return int(reply.split(maxsplit=2)[1]), reply.partition(b"\r\n\r\n")[2]
    raise RequestError("one of the router's workers does not answer", HTTPStatus.SERVICE_UNAVAILABLE)


@web.middleware
async def _telling_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as error:
        return error_reply(error, openai_error)


@web.middleware
async def _only_for_our_user(request: web.Request, handler: Handler) -> web.StreamResponse:
    """An abstract socket has no file permissions, and the API key is checked only on the router's port."""
    peer = request.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    _pid, user, _group = struct.unpack("iII", peer)
    if user != os.geteuid():
        raise RequestError("only the router's workers may use this socket", HTTPStatus.FORBIDDEN)
    return await handler(request)
