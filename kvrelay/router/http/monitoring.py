"""The routes for monitoring: health checks, readiness, Prometheus metrics and the dashboard. None needs a key."""

import asyncio
from collections.abc import Iterator
from functools import partial
from http import HTTPStatus
from importlib.resources import files
from itertools import chain
from pathlib import PurePosixPath
from time import monotonic

from aiohttp import web
from msgspec import Raw
from prometheus_client.core import GaugeMetricFamily, Metric

from kvrelay.metrics import CallbackCollector, metrics_response, node_metrics
from kvrelay.net.http import healthy
from kvrelay.protocol.directory import UNNAMED
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.sampling_params import OutputOptions
from kvrelay.router.catalog import LOADING, ModelCatalog
from kvrelay.router.generation.input_processor import InputProcessor
from kvrelay.router.generation.options import GenerationInput, SamplingOptions
from kvrelay.router.http.app import Auth, Authorizer, Route, RouteDoc, ServedBy
from kvrelay.router.http.bodies import MODEL
from kvrelay.router.http.responses import native_error, openai_error
from kvrelay.router.observability.gateway import gateway_metrics
from kvrelay.router.observability.metrics import ReadTotals, RouterMetrics
from kvrelay.router.observability.node_states import NodeStates
from kvrelay.router.tokenizer import TokenIdsPrompt

HEALTH_GENERATE_SECONDS = 20.0
LOAD_SECONDS = 60.0  # for which a new router is not ready while it loads named models


_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_DASHBOARD_HEADERS = {
    # With Trusted Types the browser refuses to turn any string into markup, be it a node's id or model output.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class MonitoringRoutes:
    def __init__(
        self,
        catalog: ModelCatalog,
        metrics: RouterMetrics,
        totals: ReadTotals,
        node_states: NodeStates,
        authorizer: Authorizer,
        wait_for_nodes: int,
    ) -> None:
        self._catalog, self._node_states, self._authorizer = catalog, node_states, authorizer
        self._metrics, self._totals, self._awaited_nodes = metrics, totals, wait_for_nodes
        self._awaits_models_until = monotonic() + LOAD_SECONDS
        self._probes: dict[str, asyncio.Task[str | None]] = {}  # by model

    def routes(self) -> list[Route]:
        probe = partial(Route, "GET", errors=openai_error, auth=Auth.PROBE, served_by=ServedBy.ALL_WORKERS)
        return [
            probe("/health", healthy, RouteDoc("Succeed while the router runs", response=None)),
            probe("/ready", self._ready, RouteDoc("Succeed while a request could be served", response=None)),
            Route(
                "GET",
                "/health_generate",
                self._health_generate,
                RouteDoc("Succeed if a node computes a token in time", response=None, query=[MODEL]),
                errors=native_error,
                auth=Auth.NO_KEY,
            ),
            Route(
                "GET",
                "/metrics",
                self._scrape,
                RouteDoc("Give Prometheus series", response=str, media_type="text/plain", query=["nodes", MODEL]),
                errors=openai_error,
                auth=Auth.NO_KEY,
            ),
            Route(
                "GET",
                "/metrics/gateway",
                self._scrape_for_gateway,
                RouteDoc("Give an endpoint picker's gauges", response=str, media_type="text/plain", query=[MODEL]),
                errors=openai_error,
                auth=Auth.NO_KEY,
            ),
            *_dashboard_routes(),
        ]

    async def _ready(self, _request: web.Request) -> web.Response:
        """A new router waits for the models that the cluster has. After that, one decode node of any is enough."""
        models = self._catalog.running
        joined = sum(node.available for model in models for node in model.answering)
        if joined < self._awaited_nodes:
            raise RequestError(f"{joined} of {self._awaited_nodes} nodes have joined", HTTPStatus.SERVICE_UNAVAILABLE)
        if LOADING in self._catalog.pending.values() and monotonic() < self._awaits_models_until:
            raise RequestError("the router is loading the cluster's models", HTTPStatus.SERVICE_UNAVAILABLE)
        self._awaited_nodes = 0
        pairings = [model.dispatcher.pairing for model in models]
        pairings = [each for each in pairings if each.has_decode_nodes] or pairings  # then the first says why not
        if not any(node.available for pairing in pairings for node in pairing.decode_nodes()):
            raise RequestError("no decode node is connected", HTTPStatus.SERVICE_UNAVAILABLE)
        self._awaits_models_until = 0.0
        return web.Response()

    async def _health_generate(self, request: web.Request) -> web.Response:
        """Has a model compute one token. The route needs no key, so concurrent callers share one probe."""
        model = self._catalog.for_operator(request.query.get(MODEL))
        if (probe := self._probes.get(model.name)) is None or probe.done():
            probe = self._probes[model.name] = asyncio.create_task(_probe_failure(model.processor))
        if failure := await asyncio.shield(probe):
            raise RequestError(failure, HTTPStatus.SERVICE_UNAVAILABLE)
        return web.Response()

    async def _scrape(self, request: web.Request) -> web.Response:
        models = self._catalog.named_in_query(request)
        nodes = [node for model in models for node in model.registry.nodes.values()]
        visible = self._authorizer.visible_tenants(request)
        own = CallbackCollector(partial(self._metrics.collect, await self._totals(), nodes, visible))
        key_file = CallbackCollector(self._key_file_metrics)
        if request.query.get("nodes") == "0":
            return metrics_response(own, key_file)
        await asyncio.gather(*(model.probe() for model in models))
        # Prometheus refuses a series that comes twice, so of two incarnations the later one stands for its id.
        reports = {
            (model, node.record.id): (node.record, node.report)
            for model in models
            for node in model.answering
            if node.report
        }
        only = (models[0].name if models[0].card else UNNAMED) if MODEL in request.query else None
        of_nodes = chain(
            node_metrics(list(reports.values())),
            self._node_states.metrics(only),
            gateway_metrics(self._catalog, models),
        )
        return metrics_response(own, key_file, CallbackCollector(lambda: of_nodes))

    async def _scrape_for_gateway(self, request: web.Request) -> web.Response:
        models = self._catalog.named_in_query(request)
        return metrics_response(CallbackCollector(partial(gateway_metrics, self._catalog, models)))

    def _key_file_metrics(self) -> Iterator[Metric]:
        if key_file := self._authorizer.key_file:
            text = "0 while --key-file is refused, and the keys that were read before stay in force."
            yield GaugeMetricFamily("kvrelay_key_file_valid", text, key_file.is_current)


async def _probe_failure(processor: InputProcessor) -> str | None:
    prompt = TokenIdsPrompt(Raw(b"[0]"), "the probe")
    if processor.tokenizer.config.head == "tokens":
        probe = GenerationInput(prompt, SamplingOptions(), 1)
    else:
        probe = GenerationInput(prompt, SamplingOptions(), 0, outputs=OutputOptions(states_from=-1))
    try:
        async with asyncio.timeout(HEALTH_GENERATE_SECONDS):
            generation = await processor.prepare([probe], priority=0)
            await generation.run_unobserved()
    except TimeoutError:
        return f"no node has computed the probe within {HEALTH_GENERATE_SECONDS:g} seconds"
    except RequestError as error:
        return str(error)
    return None


def _dashboard_routes() -> list[Route]:
    """Serves the dashboard's static files. The page reads `/metrics` and sends prompts like any other client."""
    folder = files(__package__) / "static"
    types = {
        file.name: kind for file in folder.iterdir() if (kind := _CONTENT_TYPES.get(PurePosixPath(file.name).suffix))
    }
    contents = {name: (folder / name).read_bytes() for name in types}

    async def serve(request: web.Request) -> web.Response:
        name = request.match_info.get("file", "index.html")
        if not name:
            raise web.HTTPFound("../dashboard")  # every link is relative, so that a proxy may add a prefix
        if name not in contents:
            raise RequestError(f"the page has no file {name[:200]!r}", HTTPStatus.NOT_FOUND)
        return web.Response(body=contents[name], content_type=types[name], charset="utf-8", headers=_DASHBOARD_HEADERS)

    page = partial(Route, "GET", errors=openai_error, auth=Auth.PAGE)
    return [
        page("/dashboard", serve, RouteDoc("Serve the live page", response=str, media_type="text/html")),
        page(
            "/dashboard/{file:[^/]*}", serve, RouteDoc("Serve a file of the live page", response=str, media_type="*/*")
        ),
    ]
