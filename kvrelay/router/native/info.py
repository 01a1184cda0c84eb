"""The routes that describe the model, the server and the load of each decode node."""

from collections.abc import Callable
from datetime import UTC, datetime

from aiohttp import web
from msgspec import Struct

from kvrelay import __version__
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.messages import NodeReport
from kvrelay.router.generation.input_processor import InputProcessor
from kvrelay.router.http.app import Route, RouteDoc
from kvrelay.router.http.bodies import Json
from kvrelay.router.http.responses import json_response, native_error, openai_error
from kvrelay.router.http.shared_fields import max_model_len

# An allow-list, so that a new setting is not shown to clients by accident.
_PUBLIC_SETTINGS = (
    *("completion_template", "tool_call_parser", "reasoning_parser", "sampling_defaults", "skip_tokenizer_init"),
    *("incremental_streaming_output", "workers", "max_requests", "max_attempts", "pairing"),
)


class DecodeNodeLoad(Struct, frozen=True):
    """One decode node's load, in the fields that SGLang has for a data-parallel rank."""

    dp_rank: int
    node: str
    num_reqs: int
    num_running_reqs: int
    num_waiting_reqs: int  # for pages, for their prefill, or for its transfer
    num_used_tokens: int
    num_total_tokens: int  # and those still to be computed
    num_tokens: int  # the older name for that
    max_total_num_tokens: int
    token_usage: float
    gen_throughput: float
    cache_hit_rate: float
    spec_accept_length: float


def routes(processor: InputProcessor) -> list[Route]:
    def get(path: str, describe: Callable[[InputProcessor], object], doc: RouteDoc) -> Route:
        async def handle(_request: web.Request) -> web.Response:
            return json_response(describe(processor))

        return Route("GET", path, handle, doc, errors=native_error)

    async def loads_with_time(request: web.Request) -> web.Response:
        if request.query.get("format", "json") != "json":
            raise RequestError("`format` can only be json; Prometheus text is at /metrics")
        loads = _node_loads(processor)
        if (rank := request.query.get("dp_rank")) and not (loads := [e for e in loads if str(e.dp_rank) == rank]):
            raise RequestError(f"`dp_rank` {rank[:200]!r} is not the number of a decode node")
        return json_response({"timestamp": datetime.now(UTC), "version": __version__, "loads": loads})

    model_doc = RouteDoc("Describe the model, in SGLang's fields")
    server_doc = RouteDoc("Give the router's settings and limits")
    loads_doc = RouteDoc("Give each decode node's load, and the time", query=["dp_rank"])
    return [
        get("/model_info", _model_info, model_doc),
        get("/get_model_info", _model_info, model_doc),
        get("/server_info", _server_info, server_doc),
        get("/get_server_info", _server_info, server_doc),
        get("/get_weight_version", _weight_version, RouteDoc("Give the name of the weights' version")),
        get("/get_load", _node_loads, RouteDoc("Give each decode node's load", response=list[DecodeNodeLoad])),
        get("/version", lambda _: {"version": __version__}, RouteDoc("Give the version of kvrelay")),
        Route("GET", "/v1/loads", loads_with_time, loads_doc, errors=openai_error),
    ]


def _node_loads(processor: InputProcessor) -> list[DecodeNodeLoad]:
    """Returns the load of each ready decode node, as of its last report."""
    nodes = sorted(
        processor.dispatcher.registry.rankings.get(processor.tokenizer.digest, ()), key=lambda n: n.record.id
    )
    return [_load(rank, node.record, node.report) for rank, node in enumerate(nodes) if node.report]


def _load(rank: int, record: NodeRecord, report: NodeReport) -> DecodeNodeLoad:
    pages, page_size, counters = report.pages, record.fingerprint.page_size, report.counters
    used = (pages.held + pages.quarantined) * page_size
    return DecodeNodeLoad(
        dp_rank=rank,
        node=record.id,
        num_reqs=report.sequences,
        num_running_reqs=report.queues.running,
        num_waiting_reqs=report.sequences - report.queues.running,
        num_used_tokens=used,
        num_total_tokens=used + report.queued_tokens,
        num_tokens=used + report.queued_tokens,
        max_total_num_tokens=pages.total * page_size,
        token_usage=pages.usage,
        gen_throughput=report.tokens_per_second,
        cache_hit_rate=counters.cache_hit_tokens / max(1, counters.cache_query_tokens),
        spec_accept_length=counters.spec_stats.accept_length,
    )


def _weight_version(processor: InputProcessor) -> Json:
    weights = processor.dispatcher.registry.weights
    return {"weight_version": weights.name if weights else None}


def _model_info(processor: InputProcessor) -> Json:
    config = processor.tokenizer.config
    return {
        **dict.fromkeys(["model_path", "tokenizer_path", "served_model_name"], processor.model),
        "is_generation": config.head == "tokens",
        "model_type": config.media_encoder.family if config.media_encoder else config.model_type,
        "has_image_understanding": "image" in processor.media.modalities,
        "has_audio_understanding": "audio" in processor.media.modalities,
        "preferred_sampling_params": None,
        **_weight_version(processor),
        "disaggregation_mode": "null",  # SGLang's word for a server that answers whole requests, as a router does
    }


def _server_info(processor: InputProcessor) -> Json:
    loads, longest = _node_loads(processor), max_model_len(processor)
    return {
        **_model_info(processor),
        **{name: getattr(processor.settings, name) for name in _PUBLIC_SETTINGS},
        "version": __version__,
        "context_length": longest,
        "max_req_input_len": longest - 1,
        "max_total_num_tokens": sum(load.max_total_num_tokens for load in loads),
        "internal_states": [_internal_state(load) for load in loads],
    }


def _internal_state(load: DecodeNodeLoad) -> Json:
    state = {"last_gen_throughput": load.gen_throughput, "memory_usage": {"token_capacity": load.max_total_num_tokens}}
    return state | ({"avg_spec_accept_length": load.spec_accept_length} if load.spec_accept_length else {})
