"""Starts a router, and runs it until it is told to stop."""

import asyncio
import gc
import random
import secrets
import socket
import time
from contextlib import closing, nullcontext

from kvrelay.bootstrap.client import BootstrapClient
from kvrelay.checkpoint.saved_model import identify_model
from kvrelay.net.http import on_termination, serving
from kvrelay.net.trust import ClusterAuth
from kvrelay.protocol.addresses import is_loopback
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.liveness import PROBE_SECONDS
from kvrelay.router.admin import cluster as flushing
from kvrelay.router.admin import lora, pause, tuning
from kvrelay.router.admin.cluster import ClusterRoutes
from kvrelay.router.admin.log_config import LoggingRoute
from kvrelay.router.admin.lora import LoraUpdater
from kvrelay.router.admin.transaction import CommandRoutes, TransactionManager
from kvrelay.router.admin.weight_update import recover_weights
from kvrelay.router.admin.weights import WeightRoutes
from kvrelay.router.generation.input_processor import InputProcessor
from kvrelay.router.generation.session_replicas import SessionReplicas
from kvrelay.router.http.admission import Admission, RequestTracker
from kvrelay.router.http.app import build_app
from kvrelay.router.http.routes import AdminAuth
from kvrelay.router.kv_events import KvEventSubscriber
from kvrelay.router.links import NodeLinks
from kvrelay.router.node_rpc import NodeRpcClient
from kvrelay.router.observability.metrics import RouterMetrics
from kvrelay.router.observability.observers import RequestObservers
from kvrelay.router.routing.dispatcher import Dispatcher
from kvrelay.router.routing.roster import NodeRegistry, ServedModel
from kvrelay.router.tokenizer.tokenizer import Tokenizer
from kvrelay.router.workers import WorkerContext, WorkerGroup
from kvrelay.settings import RouterSettings, TimingSettings

_GC_THRESHOLD = 50_000  # objects; at the default of 700, one large step has its updates examined several times


async def serve(
    model: str,
    tokenizer: Tokenizer,
    settings: RouterSettings,
    timing: TimingSettings,
    trust: ClusterAuth,
    bootstrap_url: str,
    wait_for_nodes: int,
    listener: socket.socket,
    worker: WorkerContext | None = None,
) -> None:
    """Runs one router. With a `WorkerContext`, it runs as one of several workers."""
    links, bootstrap = NodeLinks(trust), BootstrapClient(bootstrap_url, trust)
    served = ServedModel(identify_model(tokenizer.folder), tokenizer.digest)
    registry = NodeRegistry(links, timing.silence_seconds, settings.prefix_index_pages, served)
    policy = settings.pairing, random.Random()
    dispatcher = Dispatcher(registry, tokenizer.digest, settings.max_attempts, _mint_room, time.monotonic, *policy)
    processor = InputProcessor(settings.served_model_name or model, tokenizer, dispatcher, settings)
    admin = AdminAuth(settings.admin_key, is_loopback(listener.getsockname()[0]))

    metrics, observers = RouterMetrics(dispatcher), RequestObservers(settings, tokenizer.decode)
    workers = WorkerGroup(worker, metrics, admin) if worker else None
    totals, places = workers.totals if workers else None, worker.request_slots if worker else None
    cluster = ClusterRoutes(dispatcher, links, bootstrap, metrics, wait_for_nodes, admin, totals)
    routes = [
        *cluster.routes(),
        *LoggingRoute(observers, admin).routes(),
        *flushing.flush_routes(registry, links, admin),
    ]
    admission = Admission(settings.max_requests, RequestTracker(metrics, observers.all), places)
    node_rpc = NodeRpcClient(registry, tokenizer.digest, admission.abort, bootstrap.read_members)
    transactions = TransactionManager(registry, links, node_rpc, bootstrap)
    links.listeners += transactions.handle, dispatcher.handle, node_rpc.handle
    routes += lora.routes(LoraUpdater(registry, links, node_rpc, bootstrap), processor.model, admin)
    commands = CommandRoutes(transactions, admin)
    routes += [*pause.routes(commands), *WeightRoutes(commands).routes(), *tuning.routes(commands)]
    app = build_app(
        processor, admission, node_rpc, [*map(workers.share, routes)] if workers else routes, settings.api_key, admin
    )
    gc.freeze()  # a full collection over all that was imported would stall every stream
    gc.set_threshold(_GC_THRESHOLD)

    feeds = KvEventSubscriber(registry, trust)

    def follow(directory: dict[str, NodeRecord]) -> None:
        registry.desired_state = bootstrap.desired_state
        registry.follow(directory)
        if bootstrap.server_has_stopped:
            node_rpc.membership.note_outage(node_rpc.clock())
        if dispatcher.pairing.policy.reads_caches:
            feeds.subscribe_to_new_nodes()

    terminated, grace = on_termination(), timing.drain_seconds + 1
    async with asyncio.TaskGroup() as group:
        duties = [
            *map(
                group.create_task,
                (bootstrap.watch(follow), _tick(dispatcher, feeds), SessionReplicas(node_rpc).repair_forever()),
            )
        ]
        duties.append(group.create_task(recover_weights(transactions)))
        with closing(observers):
            async with (
                workers.serving() if workers else nullcontext(),
                serving(app, listener, grace),
            ):
                await terminated.wait()
                loop = asyncio.get_running_loop()
                loop.call_later(timing.drain_seconds, dispatcher.refuse_all, "the router is stopping")
        for reconciler in duties:
            reconciler.cancel()


def _mint_room() -> int:
    return secrets.randbits(63) + 1


async def _tick(dispatcher: Dispatcher, feeds: KvEventSubscriber) -> None:
    while True:
        await asyncio.sleep(PROBE_SECONDS)
        dispatcher.tick()
        feeds.tick()
