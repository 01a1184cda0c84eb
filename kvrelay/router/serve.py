"""Builds a router from its parts, and runs it until it is told to stop."""

import asyncio
import gc
import random
import socket
import sys
import time
from contextlib import closing, nullcontext
from dataclasses import dataclass

from aiohttp import web

from kvrelay.bootstrap.client import BootstrapClient
from kvrelay.checkpoint.saved_model import identify_model
from kvrelay.net.auth import ClusterAuth
from kvrelay.net.cors import allow_origins, parse_origins
from kvrelay.net.http import on_termination, parse_allowed_hosts, serving
from kvrelay.net.tls import server_context
from kvrelay.protocol.addresses import is_loopback
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.liveness import PROBE_SECONDS
from kvrelay.router.admin import lora, pause, tuning
from kvrelay.router.admin.cluster import ClusterRoutes
from kvrelay.router.admin.lora import LoraUpdater
from kvrelay.router.admin.transaction import CommandRoutes, TransactionManager
from kvrelay.router.admin.weight_update import recover_weights
from kvrelay.router.admin.weights import WeightRoutes
from kvrelay.router.anthropic import routes as anthropic
from kvrelay.router.chat.capabilities import ChatCapabilities
from kvrelay.router.chat.service import ChatService
from kvrelay.router.generation.input_processor import InputProcessor
from kvrelay.router.generation.session_replicas import SessionReplicas
from kvrelay.router.generation.sessions import SessionManager
from kvrelay.router.http.admission import Admission, RequestTracker, add_id_header
from kvrelay.router.http.app import Authorizer, Route, build_app, openapi_route
from kvrelay.router.http.monitoring import MonitoringRoutes
from kvrelay.router.links import KvEventSubscriber, NodeLinks, NodeRpcClient, new_room
from kvrelay.router.native import encode, generate, info, sessions, text
from kvrelay.router.observability.metrics import RouterMetrics
from kvrelay.router.observability.observers import LoggingRoute, RequestObservers
from kvrelay.router.openai import chat, completions, embeddings, scoring
from kvrelay.router.openai.common import model_routes
from kvrelay.router.openai.responses.routes import ResponsesRoutes
from kvrelay.router.routing.dispatcher import Dispatcher
from kvrelay.router.routing.roster import NodeRegistry, ServedModel
from kvrelay.router.tokenizer import Tokenizer
from kvrelay.router.workers import WorkerContext, WorkerGroup
from kvrelay.settings import RouterSettings, TimingSettings

_GC_THRESHOLD = 50_000  # objects; at the default of 700, one large step has its updates examined several times
_SWITCH_SECONDS = 0.001  # the event loop's wait for the GIL while a thread renders a long chat; by default 5 ms


@dataclass(frozen=True, slots=True, kw_only=True)
class Router:
    """A router's wired parts. None of them runs until `app` is served."""

    app: web.Application
    routes: list[Route]
    dispatcher: Dispatcher
    processor: InputProcessor
    admission: Admission
    node_rpc: NodeRpcClient
    transactions: TransactionManager
    metrics: RouterMetrics
    observers: RequestObservers
    workers: WorkerGroup | None


def build_router(
    *,
    model: str,
    tokenizer: Tokenizer,
    settings: RouterSettings,
    registry: NodeRegistry,
    links: NodeLinks,
    bootstrap: BootstrapClient,
    on_loopback: bool,
    wait_for_nodes: int = 0,
    worker: WorkerContext | None = None,
) -> Router:
    """Wires a router to its nodes and its bootstrap server, which tests replace with fakes."""
    dispatcher = Dispatcher(
        registry,
        tokenizer.digest,
        max_attempts=settings.max_attempts,
        mint_room=new_room,
        clock=time.monotonic,
        policy=settings.pairing,
        rng=random.Random(),
    )
    processor = InputProcessor(settings.served_model_name or model, tokenizer, dispatcher, settings)
    metrics, observers = RouterMetrics(dispatcher), RequestObservers(settings, tokenizer.decode)
    tracker = RequestTracker(metrics, observers.all)
    admission = Admission(settings.max_requests, tracker, worker.request_slots if worker else None)
    node_rpc = NodeRpcClient(registry, tokenizer.digest, admission.abort, bootstrap.read_members)
    transactions = TransactionManager(registry, links, node_rpc, bootstrap)
    links.listeners += transactions.handle, dispatcher.handle, node_rpc.handle

    authorizer = Authorizer(
        api_key=settings.api_key,
        admin_key=settings.admin_key,
        on_loopback=on_loopback,
        allowed_hosts=parse_allowed_hosts(settings.allowed_hosts),
    )
    workers = WorkerGroup(worker, metrics, authorizer) if worker else None
    totals = workers.totals if workers else metrics.totals
    capabilities = ChatCapabilities(tokenizer, settings)
    chat_service = ChatService(processor, capabilities)
    session_manager = SessionManager(SessionReplicas(node_rpc))
    embedding_service = embeddings.EmbeddingService(processor)
    commands = CommandRoutes(transactions, on_loopback)
    routes = [
        # The OpenAI API.
        *chat.routes(chat_service, admission),
        *ResponsesRoutes(chat_service, admission, node_rpc).routes(),
        *completions.routes(processor, admission),
        *embeddings.routes(processor, admission, embedding_service),
        *scoring.routes(processor, admission, embedding_service),
        # Anthropic's API.
        *anthropic.routes(chat_service, admission),
        *anthropic.with_model_info(model_routes(processor), processor),
        # The native API.
        *generate.routes(processor, admission, session_manager),
        generate.abort_route(admission, node_rpc, authorizer),
        *encode.routes(processor, admission, embedding_service),
        *text.tokenize_routes(chat_service, admission.body_reader),
        *text.parser_routes(processor, admission.body_reader, capabilities),
        *sessions.routes(session_manager, admission.body_reader),
        *info.routes(processor),
        # Monitoring and administration.
        *MonitoringRoutes(processor, links, metrics, totals, wait_for_nodes).routes(),
        *ClusterRoutes(dispatcher, links, bootstrap, totals).routes(),
        LoggingRoute(observers).route(),
        *lora.routes(LoraUpdater(registry, links, node_rpc, bootstrap), processor.model, on_loopback),
        *pause.routes(commands),
        *WeightRoutes(commands).routes(),
        *tuning.routes(commands, node_rpc),
    ]
    routes.append(openapi_route(routes))
    app = build_app([*map(workers.share, routes)] if workers else routes, authorizer, anthropic.error_dialect)
    allow_origins(app, parse_origins(settings.allowed_origins))
    app.on_response_prepare.extend([add_id_header, anthropic.add_request_id])
    app.on_cleanup.append(processor.media.close)
    return Router(
        app=app,
        routes=routes,
        dispatcher=dispatcher,
        processor=processor,
        admission=admission,
        node_rpc=node_rpc,
        transactions=transactions,
        metrics=metrics,
        observers=observers,
        workers=workers,
    )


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
    router = build_router(
        model=model,
        tokenizer=tokenizer,
        settings=settings,
        registry=registry,
        links=links,
        bootstrap=bootstrap,
        on_loopback=is_loopback(listener.getsockname()[0]),
        wait_for_nodes=wait_for_nodes,
        worker=worker,
    )
    dispatcher, node_rpc, kv_events = router.dispatcher, router.node_rpc, KvEventSubscriber(registry, trust)
    gc.freeze()  # A full collection over everything that was imported would stall every stream.
    gc.set_threshold(_GC_THRESHOLD)
    sys.setswitchinterval(_SWITCH_SECONDS)

    def on_directory_change(directory: dict[str, NodeRecord]) -> None:
        registry.desired_state = bootstrap.desired_state
        registry.follow(directory)
        if bootstrap.server_has_stopped:
            node_rpc.membership.note_outage(node_rpc.clock())
        if dispatcher.pairing.policy.reads_caches:
            kv_events.subscribe_to_new_nodes()

    terminated = on_termination()
    async with asyncio.TaskGroup() as group:
        background = [
            group.create_task(bootstrap.watch(on_directory_change)),
            group.create_task(_tick(dispatcher, kv_events)),
            group.create_task(SessionReplicas(node_rpc).repair_forever()),
            group.create_task(recover_weights(router.transactions)),
        ]
        with closing(router.observers):
            async with (
                router.workers.serving() if router.workers else nullcontext(),
                serving(router.app, listener, grace=timing.drain_seconds + 1, tls=server_context(settings)),
            ):
                await terminated.wait()
                loop = asyncio.get_running_loop()
                loop.call_later(timing.drain_seconds, dispatcher.refuse_all, "the router is stopping")
        for task in background:
            task.cancel()


async def _tick(dispatcher: Dispatcher, kv_events: KvEventSubscriber) -> None:
    while True:
        await asyncio.sleep(PROBE_SECONDS)
        dispatcher.tick()
        kv_events.tick()
