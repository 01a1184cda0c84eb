"""Builds a router from its parts, and runs it until it is told to stop."""

import asyncio
import gc
import socket
import sys
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial

from aiohttp import web

from kvrelay.bootstrap.client import BootstrapClient
from kvrelay.checkpoint.files import find_model, tokenizer_digest
from kvrelay.checkpoint.model_card import router_settings
from kvrelay.checkpoint.saved_model import identify_model
from kvrelay.net.auth import ClusterAuth
from kvrelay.net.cors import allow_origins, parse_origins
from kvrelay.net.http import on_termination, parse_allowed_hosts, serving
from kvrelay.net.tls import server_context
from kvrelay.protocol.addresses import is_loopback
from kvrelay.protocol.directory import UNNAMED, ModelCard
from kvrelay.protocol.errors import StartupError
from kvrelay.router.admin import lora, pause, tuning
from kvrelay.router.admin.cluster import ClusterRoutes, flush_route
from kvrelay.router.admin.lora import LoraUpdater
from kvrelay.router.admin.transaction import CommandRoutes
from kvrelay.router.admin.weights import WeightRoutes
from kvrelay.router.anthropic import routes as anthropic
from kvrelay.router.catalog import ModelCatalog
from kvrelay.router.discovery import ModelDiscovery
from kvrelay.router.generation.session_replicas import SessionReplicas
from kvrelay.router.generation.sessions import SessionManager
from kvrelay.router.http.admission import Admission, RequestTracker, add_id_header
from kvrelay.router.http.app import Authorizer, Route, build_app, openapi_route
from kvrelay.router.http.monitoring import MonitoringRoutes
from kvrelay.router.links import NodeLinks
from kvrelay.router.native import abort, encode, generate, info, sessions, text
from kvrelay.router.observability.metrics import RouterMetrics
from kvrelay.router.observability.node_states import NodeStates
from kvrelay.router.observability.observers import LoggingRoute, RequestObservers
from kvrelay.router.openai import chat, completions, embeddings, models, scoring
from kvrelay.router.openai.responses.routes import ResponsesRoutes
from kvrelay.router.routing.roster import ExpectedModel, NodeRegistry
from kvrelay.router.served_model import ServedModel
from kvrelay.router.tenants.key_file import KeyFile
from kvrelay.router.tenants.limits import TenantCounters, TenantLimits
from kvrelay.router.tokenizer import Tokenizer
from kvrelay.router.workers import WorkerContext, WorkerGroup
from kvrelay.settings import RouterSettings, TimingSettings

_GC_THRESHOLD = 50_000  # objects; at the default of 700, one large step has its updates examined several times
_SWITCH_SECONDS = 0.001  # the event loop's wait for the GIL while a thread renders a long chat; by default 5 ms


class Router:
    """A router's wired parts. None of them runs until `app` is served."""

    def __init__(
        self,
        *,
        model: str,
        tokenizer: Tokenizer,
        settings: RouterSettings,
        registry: NodeRegistry,
        links: NodeLinks,
        bootstrap: BootstrapClient,
        on_loopback: bool,
        key_file: KeyFile | None = None,
        wait_for_nodes: int = 0,
        worker: WorkerContext | None = None,
    ) -> None:
        """Wires a router to its own model's nodes and to its bootstrap server, which tests replace with fakes."""
        name = settings.served_model_name or model
        self._settings, self._on_loopback = replace(settings, served_model_name=name), on_loopback
        self.metrics, self.observers = RouterMetrics(), RequestObservers(settings)
        limits = None
        if key_file:
            limits = TenantLimits(key_file, worker.tenant_counters if worker else TenantCounters(is_shared=False))
        tracker = RequestTracker(self.metrics, self.observers.all)
        self.admission = Admission(settings.max_requests, tracker, worker.request_slots if worker else None, limits)
        authorizer = Authorizer(
            api_key=settings.api_key,
            key_file=key_file,
            admin_key=settings.admin_key,
            metrics_key=settings.metrics_key,
            on_loopback=on_loopback,
            allowed_hosts=parse_allowed_hosts(settings.allowed_hosts),
        )
        self.workers = workers = WorkerGroup(worker, self.metrics, authorizer) if worker else None
        totals = workers.totals if workers else self.metrics.totals

        self._new_model = partial(ServedModel, admission=self.admission, retries=self.metrics.retries)
        own = self._new_model(name, self._settings, tokenizer, registry, links, bootstrap)
        self.catalog = catalog = ModelCatalog(own, self.admission.body_reader)
        self.node_states = NodeStates(catalog)
        self.routes = [
            *catalog.dispatching(self._route_to(own)),
            *anthropic.with_model_info(models.routes(catalog), catalog),
            *ResponsesRoutes(own, catalog, self.admission).router_routes(),
            abort.route(catalog, self.admission, authorizer),
            *MonitoringRoutes(catalog, self.metrics, totals, self.node_states, authorizer, wait_for_nodes).routes(),
            *ClusterRoutes(catalog, totals).routes(),
            LoggingRoute(self.observers).route(),
        ]
        self.routes.append(openapi_route(self.routes))
        mounted = [*map(workers.share, self.routes)] if workers else self.routes
        self.app = build_app(mounted, authorizer, limits, anthropic.error_dialect)
        allow_origins(self.app, parse_origins(settings.allowed_origins))
        self.app.on_response_prepare.extend([add_id_header, anthropic.add_request_id])
        self.app.on_cleanup.append(self._end_media_workers)

    def build_named_model(
        self, card: ModelCard, registry: NodeRegistry, links: NodeLinks, bootstrap: BootstrapClient
    ) -> ServedModel:
        """Reads a named model's files, and checks that they are those of its nodes. It blocks, so give it a thread."""
        settings, folder = router_settings(card, self._settings), find_model(card.source, weights=False)
        if tokenizer_digest(folder) != card.tokenizer or not (
            card.model and card.model.is_same_model(identify_model(folder))
        ):
            raise StartupError(f"{folder} has another tokenizer or config than the nodes have loaded")
        tokenizer = Tokenizer(folder, settings.chat_template, not settings.skip_tokenizer_init)
        model = self._new_model(card.name, settings, tokenizer, registry, links, bootstrap, card=card)
        self._route_to(model)
        return model

    def _route_to(self, model: ServedModel) -> list[Route]:
        """Gives a model the handlers of the routes that each model serves by itself, and returns those routes."""
        admission, reader, processor = self.admission, self.admission.body_reader, model.processor
        session_manager = SessionManager(SessionReplicas(model.node_rpc))
        embedding_service = embeddings.EmbeddingService(processor)
        commands = CommandRoutes(model.transactions, self._on_loopback)
        adapters = LoraUpdater(model.registry, model.links, model.node_rpc, model.bootstrap)
        routes = [
            # The OpenAI API.
            *chat.routes(model.chat, admission),
            *ResponsesRoutes(model, self.catalog, admission).model_routes(),
            *completions.routes(processor, admission),
            *embeddings.routes(processor, admission, embedding_service),
            *scoring.routes(processor, admission, embedding_service),
            # Anthropic's API.
            *anthropic.routes(model.chat, admission),
            # The native API.
            *generate.routes(processor, admission, session_manager),
            *encode.routes(processor, admission, embedding_service),
            *text.tokenize_routes(model.chat, reader),
            *text.parser_routes(processor, reader, model.chat.capabilities),
            *sessions.routes(session_manager, reader),
            *info.routes(processor),
            # Administration.
            flush_route(model),
            *lora.routes(adapters, model.name, self._on_loopback),
            *pause.routes(commands),
            *WeightRoutes(commands).routes(),
            *tuning.routes(commands, model.node_rpc),
        ]
        model.handlers = {route.name: route.handler for route in routes}
        return routes

    async def _end_media_workers(self, _app: web.Application) -> None:
        for model in (*self.catalog.running, *self.catalog.retiring):
            model.processor.media.workers.close()


async def serve(
    model: str,
    tokenizer: Tokenizer,
    key_file: KeyFile | None,
    settings: RouterSettings,
    timing: TimingSettings,
    trust: ClusterAuth,
    bootstrap_url: str,
    wait_for_nodes: int,
    listener: socket.socket,
    worker: WorkerContext | None = None,
) -> None:
    """Runs one router. With a `WorkerContext`, it runs as one of several workers."""

    def connect(name: str, expected: ExpectedModel) -> tuple[NodeRegistry, NodeLinks, BootstrapClient]:
        links = NodeLinks(trust)
        registry = NodeRegistry(links, timing.silence_seconds, settings.prefix_index_pages, expected)
        return registry, links, BootstrapClient(bootstrap_url, trust, name)

    async def load(card: ModelCard) -> ServedModel:
        assert card.model is not None
        parts = connect(card.name, ExpectedModel(card.model, card.tokenizer))
        return await asyncio.to_thread(router.build_named_model, card, *parts)

    def refuse_all() -> None:
        for each in (*router.catalog.running, *router.catalog.retiring):
            each.dispatcher.refuse_all("the router is stopping")

    registry, links, bootstrap = connect(UNNAMED, ExpectedModel(identify_model(tokenizer.folder), tokenizer.digest))
    router = Router(
        model=model,
        tokenizer=tokenizer,
        settings=settings,
        registry=registry,
        links=links,
        bootstrap=bootstrap,
        on_loopback=is_loopback(listener.getsockname()[0]),
        key_file=key_file,
        wait_for_nodes=wait_for_nodes,
        worker=worker,
    )
    gc.freeze()  # A full collection over everything that was imported would stall every stream.
    gc.set_threshold(_GC_THRESHOLD)
    sys.setswitchinterval(_SWITCH_SECONDS)

    terminated = on_termination()
    async with asyncio.TaskGroup() as group:
        background = [group.create_task(ModelDiscovery(router.catalog, load, trust).run())]
        background.append(group.create_task(router.node_states.watch()))
        if key_file:
            background.append(group.create_task(key_file.watch()))
        with closing(router.observers):
            async with (
                router.workers.serving() if router.workers else nullcontext(),
                serving(router.app, listener, grace=timing.drain_seconds + 1, tls=server_context(settings)),
            ):
                await terminated.wait()
                asyncio.get_running_loop().call_later(timing.drain_seconds, refuse_all)
        for task in background:
            task.cancel()
