"""What a router's workers are given before they fork."""

# MERGED: Makes a router's workers answer as one. To the nodes, each is a router of its own.

import asyncio
import multiprocessing
import os
import secrets
import socket
import struct
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from multiprocessing.synchronize import Semaphore
from typing import NamedTuple

import msgspec
from aiohttp import web

from kvrelay.net.http import serving
from kvrelay.protocol.errors import RequestError
from kvrelay.router.admin import log_config
from kvrelay.router.http.bodies import read_admin_body
from kvrelay.router.http.responses import HttpHandler, encode, error_response, json_response, openai_error
from kvrelay.router.http.routes import AdminAuth
from kvrelay.router.observability.metrics import MetricTotals, RouterMetrics

_MAX_SEMAPHORE = 2**31 - 1


RELAY_TIMEOUT_SECONDS = 15.0  # more than any route waits by itself


_ALL, _FIRST = slice(None), slice(1)


@dataclass(frozen=True, slots=True)
class WorkerContext:
    listener: socket.socket  # on which this worker listens to the others
    addresses: list[str]  # of all workers' local sockets
    request_slots: Semaphore  # for requests, in all workers together


class WorkerSockets:
    def __init__(self, listeners: list[socket.socket], max_requests: int) -> None:
        name = f"\0kvrelay-router-{secrets.token_hex(8)}"  # abstract, so no crash leaves a file behind
        self._addresses = [f"{name}-{index}" for index in range(len(listeners))]
        self._places = multiprocessing.get_context("fork").Semaphore(min(max_requests, _MAX_SEMAPHORE))
        self._sockets = [(each, _listen(address)) for each, address in zip(listeners, self._addresses, strict=True)]

    def take(self, index: int) -> tuple[socket.socket, WorkerContext]:
        """In a worker: its listener on the router's port, and its seat."""
        public, local = self._sockets.pop(index)
        self.close()
        return public, WorkerContext(local, self._addresses, self._places)

    def close(self) -> None:
        """A listener goes on queueing connections for as long as any process has it open."""
        for public, local in self._sockets:
            public.close()
            local.close()


def _listen(address: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    listener.listen()
    return listener


class _Sharing(NamedTuple):
    workers: slice  # that answer the route
    is_admin: bool = False
    has_body: bool = False


# Any other route is answered by the worker that gets it.
_SHARED = {
    "/health": _Sharing(_ALL),
    "/ready": _Sharing(_ALL),
    log_config.PATH: _Sharing(_ALL, is_admin=True, has_body=True),
    # One worker must know of all these changes at once, to keep the last decode node.
    "/cluster/nodes/{id}/drain": _Sharing(_FIRST, is_admin=True),
    "/cluster/nodes/{id}/role": _Sharing(_FIRST, is_admin=True, has_body=True),
}


class WorkerGroup:
    def __init__(self, worker: WorkerContext, metrics: RouterMetrics, admin: AdminAuth) -> None:
        self._local, self._addresses, self._metrics, self._admin = worker.listener, worker.addresses, metrics, admin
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
        relay: HttpHandler = partial(_relay, self._addresses[workers], has_body)
        return web.route(route.method, route.path, self._admin.only(relay) if is_admin else relay, **route.kwargs)

    async def totals(self) -> MetricTotals:
        replies = await asyncio.gather(*(_ask(address, "GET", "/totals") for address in self._addresses))
        first, *others = (msgspec.json.decode(body, type=MetricTotals) for _, body in replies)
        return sum(others, first)

    async def _own_totals(self, _request: web.Request) -> web.Response:
        return json_response(await self._metrics.totals())


async def _relay(addresses: list[str], has_body: bool, request: web.Request) -> web.Response:
    """Passes the request to each worker in turn, and answers with the first refusal or else the last reply."""
    body = encode(await read_admin_body(request)) if has_body else b""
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
        async with asyncio.timeout(RELAY_TIMEOUT_SECONDS):
            await loop.sock_sendall(line, head.encode(errors="surrogateescape") + body)
            while piece := await loop.sock_recv(line, 2**16):
                reply += piece
        if reply:
            return int(reply.split(maxsplit=2)[1]), reply.partition(b"\r\n\r\n")[2]
    raise RequestError("one of the router's workers does not answer", HTTPStatus.SERVICE_UNAVAILABLE)


@web.middleware
async def _telling_errors(request: web.Request, handler: HttpHandler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as error:
        return error_response(error, openai_error)


@web.middleware
async def _only_for_our_user(request: web.Request, handler: HttpHandler) -> web.StreamResponse:
    """An abstract socket has no file permissions, and the API key is checked only on the router's port."""
    peer = request.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    _pid, user, _group = struct.unpack("iII", peer)
    if user != os.geteuid():
        raise RequestError("only the router's workers may use this socket", HTTPStatus.FORBIDDEN)
    return await handler(request)
