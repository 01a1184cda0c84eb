"""What a node does beside its step loop, on one thread: its HTTP port, its lease and its watch on peers."""

import asyncio
import logging
import os
import socket
import threading
from concurrent.futures import Future

import uvloop
from aiohttp import web

from kvrelay.bootstrap.client import BootstrapClient
from kvrelay.net.http import healthy, serving
from kvrelay.node.peers import EXIT_CHECK_SECONDS, Peers
from kvrelay.protocol.directory import NodeRecord

log = logging.getLogger(__name__)


class Presence:
    """`/health` answers from the start; `/ready` from when the node is first in the directory until it drains."""

    def __init__(self, listener: socket.socket, bootstrap: BootstrapClient) -> None:
        self._listener, self._bootstrap = listener, bootstrap
        self.draining = False
        self._in_touch = False
        self._joined: Future[tuple[NodeRecord, Peers]] = Future()
        self._left: Future[None] = Future()
        self._thread = threading.Thread(target=self._main, name="presence", daemon=True)
        self._thread.start()

    def join(self, record: NodeRecord, peers: Peers) -> None:
        self._joined.set_result((record, peers))

    def leave(self) -> None:
        self._left.set_result(None)
        self._thread.join()

    def _main(self) -> None:
        try:
            uvloop.run(self._run())
        except Exception:
            log.exception("the node cannot stay in the directory")
            os._exit(1)  # to be restarted, rather than to live on unseen

    async def _run(self) -> None:
        app = web.Application()
        app.add_routes([web.get("/health", healthy), web.get("/ready", self._ready)])
        async with serving(app, self._listener), asyncio.TaskGroup() as group:
            record, peers = await asyncio.wrap_future(self._joined)

            def on_directory(nodes: dict[str, NodeRecord]) -> None:
                self._in_touch |= record.incarnation in nodes
                peers.update(nodes)

            duties = self._bootstrap.hold_lease(record), self._bootstrap.watch(on_directory), _check_exits(peers)
            tasks = [group.create_task(duty) for duty in duties]
            await asyncio.wrap_future(self._left)
            for task in tasks:
                task.cancel()

    async def _ready(self, _request: web.Request) -> web.Response:
        return web.Response(status=200 if self._in_touch and not self.draining else 503)


async def _check_exits(peers: Peers) -> None:
    while True:
        await asyncio.sleep(EXIT_CHECK_SECONDS)
        peers.check_exits()
