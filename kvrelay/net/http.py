"""Runs a part's HTTP server."""

import asyncio
import hmac
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web


@asynccontextmanager
async def serving(app: web.Application, listener: socket.socket, grace: float = 0.1) -> AsyncIterator[None]:
    """On the way out, requests under way get `grace` seconds to finish. A client that leaves cancels its handler."""
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=grace)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=4096).start()
        yield
    finally:
        await runner.cleanup()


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
