"""The bootstrap server's HTTP API."""

import asyncio
import os
import socket
from contextlib import suppress

import msgspec
from aiohttp import web

from kvrelay.bootstrap.store import MAX_NODES, MemoryStore
from kvrelay.net.http import healthy, on_termination, serving
from kvrelay.protocol.directory import Directory, NodeRecord

LONG_POLL_SECONDS = 10.0
_TICK_SECONDS = 0.5


class BootstrapServer:
    def __init__(self) -> None:
        self._ticks = 0.0
        self._store = MemoryStore(self._ticks)
        self._changed = asyncio.Condition()
        self.app = web.Application()
        self.app.router.add_get("/health", healthy)
        self.app.router.add_get("/nodes", self._list)
        self.app.router.add_post("/nodes", self._register)
        self.app.router.add_delete("/nodes/{incarnation}", self._remove)

    async def expire_leases(self) -> None:
        """Leases run on ticks, not on the clock, so that time in which this process was stopped ends none."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._ticks += _TICK_SECONDS
            self._store.expire(self._ticks)
            await self._notify()

    async def _list(self, request: web.Request) -> web.Response:
        """With `?after=VERSION`, waits for another version."""
        store = self._store
        with suppress(TimeoutError):
            async with asyncio.timeout(LONG_POLL_SECONDS), self._changed:
                await self._changed.wait_for(lambda: store.version != request.query.get("after"))
        directory = Directory(store.version, tuple(store.records.values()), store.complete, os.getpid())
        return web.Response(body=msgspec.json.encode(directory), content_type="application/json")

    async def _register(self, request: web.Request) -> web.Response:
        """Renewing is registering again, so a server that restarts is whole again within one renewal."""
        try:
            record = msgspec.json.decode(await request.read(), type=NodeRecord)
        except (ValueError, RecursionError) as error:
            raise web.HTTPBadRequest(text=f"not a node record: {error}") from error
        if not self._store.put(record, self._ticks):
            raise web.HTTPTooManyRequests(text=f"the directory holds its limit of {MAX_NODES} nodes")
        await self._notify()
        return web.Response(status=204)

    async def _remove(self, request: web.Request) -> web.Response:
        self._store.remove(request.match_info["incarnation"])
        await self._notify()
        return web.Response(status=204)

    async def _notify(self) -> None:
        async with self._changed:
            self._changed.notify_all()


async def serve(listener: socket.socket) -> None:
    server, terminated = BootstrapServer(), on_termination()
    async with serving(server.app, listener), asyncio.TaskGroup() as tasks:
        expiry = tasks.create_task(server.expire_leases())
        await terminated.wait()
        expiry.cancel()
