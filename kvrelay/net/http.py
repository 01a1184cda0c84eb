"""Runs a part's HTTP server."""

import asyncio
import hmac
import logging
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware

from kvrelay.net.connections import ConnectionPool
from kvrelay.net.origins import PROBE_PATHS, check_host, check_origin
from kvrelay.net.redaction import redact_exception
from kvrelay.protocol.addresses import is_loopback
from kvrelay.protocol.errors import RequestError

IDLE_SECONDS = 75  # for a request's whole head, since the connection's start or last reply; proxies reuse one for 60
STALL_SECONDS = 60  # for a client to take more of its reply

# An app sets this if it needs a key, or calls `check_host` and `check_origin` itself.
GUARDS_ITSELF = web.AppKey("guards_itself", bool)


def _is_server_error(record: logging.LogRecord) -> bool:
    """A log filter that drops errors of malformed HTTP. They are the client's, and quote a line that may hold a key."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


log = logging.getLogger(__name__)
log.addFilter(_is_server_error)
log.addFilter(redact_exception)


@asynccontextmanager
async def serving(app: web.Application, listener: socket.socket, grace: float = 0.1) -> AsyncIterator[None]:
    """Serves the app within the block. A client that disconnects cancels its handler.

    On the way out, requests under way get `grace` seconds to finish.
    """
    if listener.family != socket.AF_UNIX:
        # Connections inherit this. The kernel then ends one whose client has stopped reading, at no cost to any write.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(STALL_SECONDS * 1000))
        if not app.get(GUARDS_ITSELF):
            app.middlewares.insert(0, _cross_site_guard(is_loopback(listener.getsockname()[0])))
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=grace)
    await runner.setup()
    assert runner.server
    connections = ConnectionPool(
        runner.server,
        access_log=None,
        logger=log,
        keepalive_timeout=IDLE_SECONDS,
        auto_decompress=False,  # aiohttp would inflate even the body of a refused request, to its end
    )
    try:
        with closing(await asyncio.get_running_loop().create_server(connections, sock=listener, backlog=4096)):
            yield
    finally:
        await runner.cleanup()


def _cross_site_guard(on_loopback: bool) -> Middleware:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.path not in PROBE_PATHS:
                check_host(request, on_loopback)
                check_origin(request)
        except RequestError as error:
            raise web.HTTPForbidden(text=str(error)) from None
        return await handler(request)

    return guard


def on_termination() -> asyncio.Event:
    """An event that SIGINT or SIGTERM sets. After that, Ctrl-C ends the process at once."""
    event = asyncio.Event()

    def terminate() -> None:
        event.set()
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, terminate)
    return event


def bears(request: web.Request, token: str) -> bool:
    """Whether the request has this bearer token. No token at all counts as an empty one."""
    scheme, _, given = request.headers.get("Authorization", "bearer").partition(" ")
    ours, theirs = (text.strip().encode(errors="surrogateescape") for text in (token, given))
    return hmac.compare_digest(ours, theirs) and scheme.lower() == "bearer"


async def healthy(_request: web.Request) -> web.Response:
    return web.Response()
