"""The bootstrap server's HTTP API."""

import asyncio
import socket
import time
from contextlib import suppress

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.core import GaugeMetricFamily

from kvrelay.bootstrap.listings import Listings
from kvrelay.bootstrap.store import MAX_NODES, Store, StoreAway
from kvrelay.metrics import Collected, metrics_reply
from kvrelay.net.http import GUARDS_ITSELF, bears, healthy, on_termination, serving
from kvrelay.net.trust import Trust
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.wishes import Wishes

LONG_POLL_SECONDS = 1.0  # short, as its end is how a client tells a quiet server from a frozen one
STALE_HEADER = "Kvrelay-Stale"  # marks a directory from a replica that cannot reach its store


class BootstrapServer:
    def __init__(self, store: Store, trust: Trust) -> None:
        self._store, self._trust, self._change_log = store, trust, Listings(store)
        self.app = web.Application(middlewares=[self._authenticate, _unavailable_without_store])
        self.app[GUARDS_ITSELF] = bool(trust.token)  # with a secret, a proxy may give it any name
        self.app.router.add_get("/health", healthy)
        self.app.router.add_get("/ready", self._ready)
        self.app.router.add_get("/metrics", self._metrics)
        self.app.router.add_get("/nodes", self._list)
        self.app.router.add_post("/nodes", self._register)
        self.app.router.add_delete("/nodes/{incarnation}", self._remove)
        self.app.router.add_put("/wishes", self._put_desired_state)

    @web.middleware
    async def _authenticate(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Requires the cluster's token. If we have none, a client with one is refused: it could reach no node."""
        if request.path not in ("/health", "/ready", "/metrics") and not bears(request, self._trust.token):
            raise web.HTTPUnauthorized(text="the bootstrap server has another --cluster-secret")
        return await handler(request)

    async def _ready(self, _request: web.Request) -> web.Response:
        return web.Response(status=200 if self._store.ready else 503)

    async def _metrics(self, _request: web.Request) -> web.Response:
        nodes = GaugeMetricFamily("kvrelay_directory_nodes", "Nodes that hold a lease.", labels=["role"])
        for role in ("prefill", "decode"):
            nodes.add_metric([role], sum(record.role == role for record in self._store.records.values()))
        ready = GaugeMetricFamily("kvrelay_directory_ready", "0 while etcd is away.", self._store.ready)
        return metrics_reply(Collected(lambda: [nodes, ready]))

    async def _list(self, request: web.Request) -> web.Response:
        """Long-polls the directory. With `?after=VERSION` it waits for another version, and answers 304 if none comes.

        With `&changes=1` too, the reply may leave out the nodes that were in that version. With `?members=1`, the
        reply is the membership with its recent history.
        """
        store, after = self._store, request.query.get("after")
        if "members" in request.query:
            if store.has_stopped:
                raise StoreAway("the server is stopping")
            members = store.history.members(await store.is_current() and store.complete, time.monotonic())
            return web.Response(body=msgspec.json.encode(members), content_type="application/json")
        with suppress(TimeoutError):
            async with asyncio.timeout(LONG_POLL_SECONDS):
                await store.wait_past(after)
        headers = {} if store.ready else {STALE_HEADER: "1"}
        if store.version == after:
            return web.Response(status=304, headers=headers)
        update = self._change_log.since(after if "changes" in request.query else None)
        return web.Response(body=msgspec.json.encode(update), headers=headers, content_type="application/json")

    async def _register(self, request: web.Request) -> web.Response:
        """Starts or renews a lease. Both are the same request, so an emptied store is whole again after one renewal."""
        try:
            record = msgspec.json.decode(await request.read(), type=NodeRecord)
        except (ValueError, RecursionError) as error:
            raise web.HTTPBadRequest(text=f"not a node record: {error}") from error
        if len(self._store.records) >= MAX_NODES and record.incarnation not in self._store.records:
            raise web.HTTPTooManyRequests(text=f"the directory holds its limit of {MAX_NODES} nodes")
        await self._store.put(record)
        return web.Response(status=204)

    async def _remove(self, request: web.Request) -> web.Response:
        await self._store.remove(request.match_info["incarnation"])
        return web.Response(status=204)

    async def _put_desired_state(self, request: web.Request) -> web.Response:
        """With `?after=VERSION`, a compare-and-swap. Without it, a client restores a state that the store has lost."""
        try:
            wishes = msgspec.json.decode(await request.read(), type=Wishes)
        except (ValueError, RecursionError) as error:
            raise web.HTTPBadRequest(text=f"not a record of wishes: {error}") from error
        store, after = self._store, request.query.get("after")
        if after is not None and not store.complete:
            raise StoreAway("the nodes may yet give back a newer record")
        is_next = wishes.version > store.wishes.version and after in (None, str(store.wishes.version))
        if not (is_next and await store.replace_wishes(wishes)):
            raise web.HTTPConflict(text="the record has changed")
        return web.Response(status=204)


@web.middleware
async def _unavailable_without_store(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except StoreAway as error:
        raise web.HTTPServiceUnavailable(text=str(error)) from error


async def serve(listener: socket.socket, store: Store, trust: Trust) -> None:
    terminated = on_termination()
    async with serving(BootstrapServer(store, trust).app, listener):
        tasks = [asyncio.create_task(store.run()), asyncio.create_task(terminated.wait())]
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        for task in done:
            task.result()  # a task group would wrap the store's StartupError
        await store.stop()
