"""What a node does beside its step loop: HTTP probes and metrics, its lease in the directory, and the stats log."""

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
from kvrelay.metrics import CallbackCollector, metrics_response, node_metrics
from kvrelay.net.http import healthy, serving
from kvrelay.node.peers import EXIT_CHECK_SECONDS, PeerTracker
from kvrelay.protocol.desired_state import DesiredState
from kvrelay.protocol.directory import Lease, NodeRecord, RoleName
from kvrelay.protocol.messages import NodeReport

log = logging.getLogger(__name__)

STATS_SECONDS = 10

_RECONCILE_POLL_SECONDS = 0.05


@dataclass(slots=True)
class Registration:
    """One incarnation's entry in the directory, with what the server needs from its step loop."""

    record: NodeRecord
    peers: PeerTracker
    report: Callable[[], NodeReport]  # the step loop's latest
    on_desired_state: Callable[[DesiredState], None]  # posts it to the step loop
    is_listed: bool = False
    ending: Future[None] = field(default_factory=Future)
    ended: Future[None] = field(default_factory=Future)

    def deregister(self) -> None:
        """Gives the lease up, and waits until that is done."""
        self.ending.set_result(None)
        self.ended.result()


class NodeServer:
    """A node's asyncio thread: its HTTP probes and metrics, its lease, its watch on the directory, and its stats log.

    `/health` answers from the start. `/ready` answers once the node is in the directory, while it is in service.
    The node registers only after it has reconciled itself with the desired state.
    """

    def __init__(self, listener: socket.socket, bootstrap: BootstrapClient) -> None:
        self._listener, self._bootstrap = listener, bootstrap
        self._registration: Registration | None = None
        # A future, as a thread that blocked on a queue would keep a crashed node from exiting.
        self._next_registration = Future[Registration]()
        threading.Thread(target=self._main, name="node-server", daemon=True).start()

    def register(self, registration: Registration) -> None:
        """Registers the next incarnation. The previous one must have deregistered."""
        self._next_registration.set_result(registration)

    def lease(self) -> Lease:
        return self._bootstrap.lease

    def _main(self) -> None:
        try:
            uvloop.run(self._run())
        except Exception:
            log.exception("the node cannot stay in the directory")
            os._exit(1)  # to be restarted, rather than to run on without a lease

    async def _run(self) -> None:
        app = web.Application()
        routes = {"/health": healthy, "/started": self._started, "/ready": self._ready, "/metrics": self._metrics}
        app.add_routes(web.get(path, handler) for path, handler in routes.items())
        async with serving(app, self._listener):
            while True:
                self._registration = await asyncio.wrap_future(self._next_registration)
                self._next_registration = Future()
                await self._stay_registered(self._registration)
                self._registration.ended.set_result(None)

    async def _stay_registered(self, registration: Registration) -> None:
        has_state = asyncio.Event()

        def on_directory(nodes: dict[str, NodeRecord]) -> None:
            registration.is_listed |= registration.record.incarnation in nodes
            registration.peers.update(nodes)
            registration.on_desired_state(self._bootstrap.desired_state)
            if self._bootstrap.knows_desired_state:
                has_state.set()

        def is_reconciled() -> bool:
            return registration.report().matched >= self._bootstrap.desired_state.version

        async def hold_lease() -> None:
            await has_state.wait()
            # A node that has released its memory serves nothing and cannot load LoRA adapters, so it need not wait.
            while registration.record.has_pool and not is_reconciled():  # noqa: ASYNC110
                await asyncio.sleep(_RECONCILE_POLL_SECONDS)
            await self._bootstrap.hold_lease(registration.record)

        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(hold_lease()),
                group.create_task(self._bootstrap.watch(on_directory)),
                group.create_task(_check_exits(registration.peers)),
                group.create_task(log_stats(registration.record.role, registration.report)),
            ]
            await asyncio.wrap_future(registration.ending)
            for task in tasks:
                task.cancel()

    async def _started(self, _request: web.Request) -> web.Response:
        """The startup probe. It passes with released memory or missing weights too, which no restart would fix."""
        return web.Response(status=200 if self._registration and self._registration.is_listed else 503)

    async def _ready(self, _request: web.Request) -> web.Response:
        report = self._registration.report() if self._registration and self._registration.is_listed else None
        is_ready = report and not report.draining and report.status.state in ("ready", "paused")
        return web.Response(status=200 if is_ready else 503)

    async def _metrics(self, _request: web.Request) -> web.Response:
        reports = [(self._registration.record, self._registration.report())] if self._registration else []
        return metrics_response(CallbackCollector(lambda: node_metrics(reports)))


async def _check_exits(peers: PeerTracker) -> None:
    while True:
        await asyncio.sleep(EXIT_CHECK_SECONDS)
        peers.check_exits()


async def log_stats(role: RoleName, report: Callable[[], NodeReport]) -> None:
    """Logs a line of statistics periodically, for operators without Prometheus. An idle node logs it only once."""
    before, logged = report(), None
    while True:
        await asyncio.sleep(STATS_SECONDS)
        now = report()
        line = format_stats(role, before, now, STATS_SECONDS)
        if now.sequences or now.counters != before.counters or logged not in (None, line):
            log.info("%s", logged := line)
        before = now


def format_stats(role: RoleName, before: NodeReport, now: NodeReport, seconds: float) -> str:
    """Queue depths and KV usage as of `now`, and throughput since `before`."""

    def delta(counter: str) -> int:
        return int(getattr(now.counters, counter) - getattr(before.counters, counter))

    queues, transferred = now.queues, delta("kv_bytes_sent") + delta("kv_bytes_received")
    parts = [
        f"running {queues.running}, queued {queues.arrival + queues.prefill}, in transfer {queues.transfer}",
        f"KV {now.pages.usage:.0%} used, {now.pages.quarantined} pages in quarantine",
        f"cache hits {delta('cache_hit_tokens') / max(1, delta('cache_query_tokens')):.0%}",
        f"prefill {delta('prompt_tokens_computed') / seconds:,.0f} tokens/s",
        f"transfer {transferred / seconds / 1e6:,.1f} MB/s",
    ]
    if role == "decode":
        parts.append(f"decode {delta('tokens_generated') / seconds:,.0f} tokens/s")
        parts.append(f"{delta('failed_handoffs')} failed hand-offs, {delta('fallbacks')} fallbacks")
        parts.append(f"{delta('retractions')} retractions")
    return "; ".join(parts)
