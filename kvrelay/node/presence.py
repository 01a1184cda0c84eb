"""What a node does beside its step loop, on one thread: its HTTP port, its lease, its watch on peers and its log."""

import asyncio
import logging
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import uvloop
from aiohttp import web

from kvrelay.bootstrap.client import BootstrapClient
from kvrelay.metrics import Collected, metrics_reply, node_series
from kvrelay.net.http import healthy, serving
from kvrelay.node.glance import log_glances
from kvrelay.node.peers import EXIT_CHECK_SECONDS, Peers
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.leases import Lease
from kvrelay.protocol.messages import Report
from kvrelay.protocol.wishes import Wishes

log = logging.getLogger(__name__)

_MATCH_SECONDS = 0.05


@dataclass(slots=True)
class Membership:
    """One incarnation's stay in the directory."""

    record: NodeRecord
    peers: Peers
    report: Callable[[], Report]  # the step loop's latest
    follow: Callable[[Wishes], None]  # hands them to the step loop
    is_listed: bool = False
    ending: Future[None] = field(default_factory=Future)
    ended: Future[None] = field(default_factory=Future)

    def leave(self) -> None:
        self.ending.set_result(None)
        self.ended.result()


class Presence:
    """`/health` answers from the start; `/ready` from when the node is first in the directory, while it is in service.

    It enters the directory only once it has followed the operator's wishes.
    """

    def __init__(self, listener: socket.socket, bootstrap: BootstrapClient) -> None:
        self._listener, self._bootstrap = listener, bootstrap
        self._member: Membership | None = None
        self._joining = Future[Membership]()  # a thread that waited for it would keep a crashed node from exiting
        threading.Thread(target=self._main, name="presence", daemon=True).start()

    def join(self, member: Membership) -> None:
        """After the last member has left."""
        self._joining.set_result(member)

    def lease(self) -> Lease:
        return self._bootstrap.lease

    def _main(self) -> None:
        try:
            uvloop.run(self._run())
        except Exception:
            log.exception("the node cannot stay in the directory")
            os._exit(1)  # to be restarted, rather than to live on unseen

    async def _run(self) -> None:
        app = web.Application()
        routes = {"/health": healthy, "/started": self._started, "/ready": self._ready, "/metrics": self._metrics}
        app.add_routes(web.get(path, handler) for path, handler in routes.items())
        async with serving(app, self._listener):
            while True:
                self._member = await asyncio.wrap_future(self._joining)
                self._joining = Future()
                await self._stay(self._member)
                self._member.ended.set_result(None)

    async def _stay(self, member: Membership) -> None:
        has_heard = asyncio.Event()

        def on_directory(nodes: dict[str, NodeRecord]) -> None:
            member.is_listed |= member.record.incarnation in nodes
            member.peers.update(nodes)
            member.follow(self._bootstrap.wishes)
            if self._bootstrap.knows_wishes:
                has_heard.set()

        async def hold_lease() -> None:
            await has_heard.wait()
            # Without its memory it serves nothing, and could load no adapter.
            while member.record.has_pool and member.report().matched < self._bootstrap.wishes.version:  # noqa: ASYNC110
                await asyncio.sleep(_MATCH_SECONDS)
            await self._bootstrap.hold_lease(member.record)

        async with asyncio.TaskGroup() as group:
            lease, watch = hold_lease(), self._bootstrap.watch(on_directory)
            duties = lease, watch, _check_exits(member.peers), log_glances(member.record.role, member.report)
            tasks = [group.create_task(duty) for duty in duties]
            await asyncio.wrap_future(member.ending)
            for task in tasks:
                task.cancel()

    async def _started(self, _request: web.Request) -> web.Response:
        """Also for a node that has joined a released cluster, or lacks its weights, which no restart would mend."""
        return web.Response(status=200 if self._member and self._member.is_listed else 503)

    async def _ready(self, _request: web.Request) -> web.Response:
        report = self._member.report() if self._member and self._member.is_listed else None
        is_ready = report and not report.draining and report.standing.state in ("ready", "paused")
        return web.Response(status=200 if is_ready else 503)

    async def _metrics(self, _request: web.Request) -> web.Response:
        readings = [(self._member.record, self._member.report())] if self._member else []
        return metrics_reply(Collected(lambda: node_series(readings)))


async def _check_exits(peers: Peers) -> None:
    while True:
        await asyncio.sleep(EXIT_CHECK_SECONDS)
        peers.check_exits()
