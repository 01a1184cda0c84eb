"""The bootstrap server's HTTP API: leases, long polls of the directory, and changes to the desired state."""

import asyncio
import os
import socket
import ssl
import time
from collections import deque
from contextlib import suppress

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.core import GaugeMetricFamily

from kvrelay.bootstrap.signatures import SignatureVerifier
from kvrelay.bootstrap.store import MAX_MODELS, MAX_NODES, LeaseStore, StoreUnavailableError
from kvrelay.metrics import CallbackCollector, metrics_response
from kvrelay.net.auth import ClusterAuth
from kvrelay.net.http import GUARDS_ITSELF, healthy, on_termination, serving
from kvrelay.protocol.desired_state import DesiredState
from kvrelay.protocol.directory import UNNAMED, Directory, NodeRecord

LONG_POLL_SECONDS = 1.0  # short, as its end is how a client tells a quiet server from a frozen one
STALE_HEADER = "Kvrelay-Stale"  # marks a directory from a replica that cannot reach its store

_REMEMBERED_VERSIONS = 1024


class DirectoryUpdate(Directory, frozen=True):
    """The whole directory or, with `left`, the nodes that have joined and left since the client's version."""

    left: tuple[str, ...] | None = None  # incarnations

    def applied_to(self, known: Directory | None) -> Directory:
        """The whole directory, for a client that had `known` when it asked."""
        nodes = {node.incarnation: node for node in known.nodes} if known and self.left is not None else {}
        for name in self.left or ():
            nodes.pop(name, None)
        nodes.update((node.incarnation, node) for node in self.nodes)
        fields = {name: getattr(self, name) for name in Directory.__struct_fields__ if name != "nodes"}
        return Directory(nodes=tuple(nodes.values()), **fields)


class DirectoryChangeLog:
    """Tells a client only what has changed in the directory since the version that it has.

    Every process watches the directory. Sent whole, it would cost the square of the number of nodes for each join.
    """

    def __init__(self, store: LeaseStore) -> None:
        self._store = store
        self._listed: set[str] = set()  # the incarnations of the last version that was handed out
        # Each version that was handed out, the newest first, with the incarnations that came or went with it.
        self._versions = deque[tuple[str, list[str]]](maxlen=_REMEMBERED_VERSIONS)

    def since(self, known: str | None, model: str = UNNAMED) -> DirectoryUpdate:
        """The changes to a model's directory since version `known`, or all of it if that is not remembered."""
        store, records, version = self._store, self._store.records, self._store.version
        if not self._versions or self._versions[0][0] != version:
            joined = [name for name in records if name not in self._listed]
            self._versions.appendleft((version, [*joined, *self._listed.difference(records)]))
            self._listed = set(records)
        changed = self._changed_since(known) if known else None
        nodes = (records[name] for name in (records if changed is None else changed) if name in records)
        left = None if changed is None else tuple(name for name in changed if name not in records)
        return DirectoryUpdate(
            version=version,
            nodes=tuple(node for node in nodes if node.model_name == model),
            complete=store.complete,
            pid=os.getpid(),
            desired_state=store.desired_state(model),
            is_last=store.has_stopped,
            cards=store.cards if model == UNNAMED else (),
            left=left,
        )

    def _changed_since(self, known: str) -> list[str] | None:
        """The incarnations that joined or left since version `known`, oldest first. None if it is not remembered."""
        later: list[list[str]] = []
        for version, changed in self._versions:
            if version == known:
                return list(dict.fromkeys(name for names in reversed(later) for name in names))
            later.append(changed)
        return None


class BootstrapServer:
    def __init__(self, store: LeaseStore, auth: ClusterAuth) -> None:
        self._store, self._verifier, self._change_log = store, SignatureVerifier(auth), DirectoryChangeLog(store)
        self.app = web.Application(middlewares=[self._authenticate, _unavailable_without_store])
        self.app[GUARDS_ITSELF] = bool(auth.token)  # with a secret, a proxy may give it any name
        self.app.router.add_get("/health", healthy)
        self.app.router.add_get("/ready", self._ready)
        self.app.router.add_get("/metrics", self._metrics)
        # A named model has paths of its own, so a server that knows no named models refuses its nodes.
        for prefix in ("", "/models/{model:.+}"):
            self.app.router.add_get(f"{prefix}/nodes", self._list)
            self.app.router.add_post(f"{prefix}/nodes", self._register)
            self.app.router.add_delete(f"{prefix}/nodes/{{incarnation}}", self._remove)
            self.app.router.add_put(f"{prefix}/wishes", self._put_desired_state)

    @web.middleware
    async def _authenticate(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path in ("/health", "/ready", "/metrics"):
            return await handler(request)
        return await self._verifier.serve(request, handler)

    async def _ready(self, _request: web.Request) -> web.Response:
        return web.Response(status=200 if self._store.ready else 503)

    async def _metrics(self, _request: web.Request) -> web.Response:
        nodes = GaugeMetricFamily("kvrelay_directory_nodes", "Nodes that hold a lease.", labels=["role"])
        for role in ("prefill", "decode"):
            nodes.add_metric([role], sum(record.role == role for record in self._store.records.values()))
        ready = GaugeMetricFamily("kvrelay_directory_ready", "0 while etcd is away.", self._store.ready)
        return metrics_response(CallbackCollector(lambda: [nodes, ready]))

    async def _list(self, request: web.Request) -> web.Response:
        """Long-polls the directory. With `?after=VERSION` it waits for another version, and answers 304 if none comes.

        With `&changes=1` too, the reply may leave out the nodes that were in that version. With `?members=1`, the
        reply is the membership with its recent history.
        """
        store, after, model = self._store, request.query.get("after"), _model_name(request)
        if "members" in request.query:
            if store.has_stopped:
                raise StoreUnavailableError("the server is stopping")
            members = store.history.members(await store.is_current() and store.complete, time.monotonic(), model)
            return web.Response(body=msgspec.json.encode(members), content_type="application/json")
        with suppress(TimeoutError):
            async with asyncio.timeout(LONG_POLL_SECONDS):
                await store.wait_for_change(after)
        headers = {} if store.ready else {STALE_HEADER: "1"}
        if store.version == after:
            return web.Response(status=304, headers=headers)
        update = self._change_log.since(after if "changes" in request.query else None, model)
        return web.Response(body=msgspec.json.encode(update), headers=headers, content_type="application/json")

    async def _register(self, request: web.Request) -> web.Response:
        """Starts or renews a lease. Both are the same request, so an emptied store is whole again after one renewal."""
        try:
            record = msgspec.json.decode(await request.read(), type=NodeRecord)
        except (ValueError, RecursionError) as error:
            raise web.HTTPBadRequest(text=f"not a node record: {error}") from error
        if len(self._store.records) >= MAX_NODES and record.incarnation not in self._store.records:
            raise web.HTTPTooManyRequests(text=f"the directory holds its limit of {MAX_NODES} nodes")
        if record.card and len({card.name for card in (*self._store.cards, record.card)}) > MAX_MODELS:
            raise web.HTTPTooManyRequests(text=f"the directory holds its limit of {MAX_MODELS} named models")
        await self._store.put(record)
        return web.Response(status=204)

    async def _remove(self, request: web.Request) -> web.Response:
        await self._store.remove(request.match_info["incarnation"])
        return web.Response(status=204)

    async def _put_desired_state(self, request: web.Request) -> web.Response:
        """With `?after=VERSION`, a compare-and-swap. Without it, a client restores a state that the store has lost."""
        try:
            desired_state = msgspec.json.decode(await request.read(), type=DesiredState)
        except (ValueError, RecursionError) as error:
            raise web.HTTPBadRequest(text=f"not a valid desired state: {error}") from error
        store, after, model = self._store, request.query.get("after"), _model_name(request)
        if after is not None and not store.complete:
            raise StoreUnavailableError("the nodes may yet give back a newer record")
        current = store.desired_state(model).version
        is_next = desired_state.version > current and after in (None, str(current))
        if not (is_next and await store.replace_desired_state(desired_state, model)):
            raise web.HTTPConflict(text="the record has changed")
        return web.Response(status=204)


def _model_name(request: web.Request) -> str:
    return request.match_info.get("model", UNNAMED)


@web.middleware
async def _unavailable_without_store(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except StoreUnavailableError as error:
        raise web.HTTPServiceUnavailable(text=str(error)) from error


async def serve(
    listener: socket.socket, store: LeaseStore, auth: ClusterAuth, tls: ssl.SSLContext | None = None
) -> None:
    terminated = on_termination()
    async with serving(BootstrapServer(store, auth).app, listener, tls=tls):
        tasks = [asyncio.create_task(store.run()), asyncio.create_task(terminated.wait())]
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        for task in done:
            task.result()  # a task group would wrap the store's StartupError
        await store.stop()
