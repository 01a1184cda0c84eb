"""`--workers`: several forked routers behind one port, which answer as one. To the nodes, each is a router of its own.

Workers share a semaphore for `--max-requests` and the tenants' counters. They call each other over Unix sockets for the
routes that speak for all.
"""

import asyncio
import multiprocessing
import os
import socket
import tempfile
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from functools import partial
from http import HTTPStatus
from multiprocessing.synchronize import Semaphore

import aiohttp
import msgspec
from aiohttp import web
from yarl import URL

from kvrelay.net.http import serving
from kvrelay.protocol.errors import RequestError, StartupError
from kvrelay.router.http.app import Auth, Authorizer, Route, ServedBy
from kvrelay.router.http.bodies import read_admin_body
from kvrelay.router.http.responses import encode, error_response, json_response
from kvrelay.router.observability.metrics import MetricTotals, RouterMetrics
from kvrelay.router.tenants.limits import TenantCounters

RELAY_TIMEOUT_SECONDS = 15.0  # longer than any relayed route waits by itself
_MAX_SEMAPHORE = 2**31 - 1


@dataclass(frozen=True, slots=True)
class WorkerContext:
    """What one worker inherits from the process that forks it."""

    listener: socket.socket  # on which this worker listens to the others
    addresses: list[str]  # of all workers' Unix sockets
    request_slots: Semaphore  # these two are for all workers together
    tenant_counters: TenantCounters


class WorkerSockets:
    """Creates what the workers share, before they fork."""

    def __init__(self, listeners: list[socket.socket], max_requests: int) -> None:
        unix_sockets = [_listen_privately() for _ in listeners]
        self._addresses = [address for _, address in unix_sockets]
        self._sockets = [(public, private) for public, (private, _) in zip(listeners, unix_sockets, strict=True)]
        self._request_slots = multiprocessing.get_context("fork").Semaphore(min(max_requests, _MAX_SEMAPHORE))
        self._tenant_counters = TenantCounters(is_shared=True)

    def take(self, index: int) -> tuple[socket.socket, WorkerContext]:
        """In a worker: returns its listener on the router's port and its context, and closes the others' listeners."""
        public, private = self._sockets.pop(index)
        self.close()
        return public, WorkerContext(private, self._addresses, self._request_slots, self._tenant_counters)

    def close(self) -> None:
        """A listener goes on queueing connections for as long as any process has it open."""
        for public, private in self._sockets:
            public.close()
            private.close()


def _listen_privately() -> tuple[socket.socket, str]:
    """Returns a Unix listener, and an address by which this process and its forks can connect to it.

    The socket's file is made in a private folder and removed at once, so no crash leaves it behind and no other user
    can reach it. A descriptor keeps it reachable through /proc. Those paths also stay within the 108 bytes that a Unix
    address may have, however long `TMPDIR` is.
    """
    listener = socket.socket(socket.AF_UNIX)
    try:
        with tempfile.TemporaryDirectory(prefix="kvrelay-router-") as name:
            folder = os.open(name, os.O_PATH)
            listener.bind(f"/proc/self/fd/{folder}/socket")
            descriptor = os.open("socket", os.O_PATH, dir_fd=folder)
            os.close(folder)
    except OSError as error:
        listener.close()
        raise StartupError(f"--workers needs a writable temporary folder (TMPDIR) for its sockets: {error}") from error
    listener.listen()
    return listener, f"/proc/self/fd/{descriptor}"


class WorkerGroup:
    """One worker's view of all workers: it relays requests to them, and answers theirs."""

    def __init__(self, worker: WorkerContext, metrics: RouterMetrics, authorizer: Authorizer) -> None:
        self._worker, self._metrics, self._authorizer = worker, metrics, authorizer
        self._headers = {"Authorization": f"Bearer {authorizer.admin_key}"} if authorizer.admin_key else {}
        self._app = web.Application()
        self._app.router.add_get("/totals", self._own_totals)

    def serving(self) -> AbstractAsyncContextManager[None]:
        """Answers the other workers within the block. Call it once all routes are shared."""
        return serving(self._app, self._worker.listener)

    def share(self, route: Route) -> Route:
        """Returns what to mount on the router's port: the route itself, or a relay to the workers that serve it."""
        if route.served_by is ServedBy.ANY_WORKER:
            return route
        replace(route, handler=partial(self._serve_relayed, route)).add_to(self._app)
        return replace(route, handler=partial(self._relay, route))

    async def totals(self) -> MetricTotals:
        responses = await asyncio.gather(*(self._call(each, "GET", "/totals") for each in self._worker.addresses))
        first, *others = (msgspec.json.decode(body, type=MetricTotals) for _, body in responses)
        return sum(others, first)

    async def _own_totals(self, _request: web.Request) -> web.Response:
        return json_response(await self._metrics.totals())

    async def _relay(self, route: Route, request: web.Request) -> web.Response:
        """Passes the request to each worker in turn, and returns the first error or else the last response."""
        addresses = self._worker.addresses[: 1 if route.served_by is ServedBy.FIRST_WORKER else None]
        body = encode(await read_admin_body(request)) if route.doc.bodies else b""
        for address in addresses:
            status, response = await self._call(address, request.method, request.rel_url.raw_path_qs, body)
            if status >= HTTPStatus.BAD_REQUEST:
                break
        return web.Response(status=status, body=response, content_type="application/json")

    async def _serve_relayed(self, route: Route, request: web.Request) -> web.StreamResponse:
        """Checks the admin key again, as any process of the router's user can reach the socket."""
        try:
            if route.auth is Auth.ADMIN_KEY:
                self._authorizer.check_admin(request, "this route")
            return await route.handler(request)
        except RequestError as error:
            return error_response(error, route.errors)

    async def _call(self, address: str, method: str, path: str, body: bytes = b"") -> tuple[int, bytes]:
        """Returns a worker's status and body."""
        url, timeout = URL(f"http://localhost{path}", encoded=True), aiohttp.ClientTimeout(RELAY_TIMEOUT_SECONDS)
        try:
            async with (
                aiohttp.ClientSession(connector=aiohttp.UnixConnector(address), timeout=timeout) as session,
                session.request(method, url, data=body, headers=self._headers) as response,
            ):
                return response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise RequestError("one of the router's workers does not answer", HTTPStatus.SERVICE_UNAVAILABLE) from error
