"""The routes that describe the model and the server."""

import time
from collections.abc import Callable

from aiohttp import web

from kvrelay import __version__
from kvrelay.router.api.bodies import Json
from kvrelay.router.api.loads import Load, loads_of
from kvrelay.router.api.model_names import model_named, served_adapters
from kvrelay.router.api.replies import Handler, json_reply
from kvrelay.router.requests.service import Service

# An allow-list, so that a new setting is not shown to clients by accident.
_PUBLIC_SETTINGS = (
    *("completion_template", "tool_call_parser", "reasoning_parser", "sampling_defaults", "skip_tokenizer_init"),
    *("incremental_streaming_output", "workers", "max_requests", "max_attempts", "pairing"),
)


def routes(service: Service) -> list[web.RouteDef]:
    started = int(time.time())

    def card(name: str) -> Json:
        identity = {"id": name, "object": "model", "created": started, "owned_by": "kvrelay"}
        parent = None if name == service.model else service.model
        return {**identity, "root": name, "parent": parent, "max_model_len": max_model_len(service)}

    def cards() -> Json:
        return {"object": "list", "data": [*map(card, [service.model, *served_adapters(service)])]}

    async def one_model(request: web.Request) -> web.Response:
        return json_reply(card(model_named(service, request.match_info["id"])))

    model, server = _showing(lambda: _model_info(service)), _showing(lambda: _server_info(service))
    return [
        web.get("/v1/models", _showing(cards)),
        web.get("/v1/models/{id:.+}", one_model),
        web.get("/get_weight_version", _showing(lambda: {"weight_version": _weight_version(service)})),
        *(web.get(path, model) for path in ("/model_info", "/get_model_info")),
        *(web.get(path, server) for path in ("/server_info", "/get_server_info")),
    ]


def _showing(describe: Callable[[], Json]) -> Handler:
    async def show(_request: web.Request) -> web.Response:
        return json_reply(describe())

    return show


def max_model_len(service: Service) -> int:
    """The most tokens that a sequence can have. While no decode node is ready, that is the model's context length."""
    tokenizer = service.tokenizer
    nodes = service.dispatcher.roster.rankings.get(tokenizer.digest)
    return min(tokenizer.context_length, nodes.max_tokens) if nodes else tokenizer.context_length


def _weight_version(service: Service) -> str | None:
    weights = service.dispatcher.roster.weights
    return weights.name if weights else None


def _model_info(service: Service) -> Json:
    config = service.tokenizer.config
    return {
        **dict.fromkeys(["model_path", "tokenizer_path", "served_model_name"], service.model),
        "is_generation": config.head == "tokens",
        "model_type": config.media_encoder.family if config.media_encoder else config.model_type,
        "has_image_understanding": "image" in service.media.kinds,
        "has_audio_understanding": "audio" in service.media.kinds,
        "preferred_sampling_params": None,
        "weight_version": _weight_version(service),
        "disaggregation_mode": "null",  # SGLang's word for a server that answers whole requests, as a router does
    }


def _server_info(service: Service) -> Json:
    loads, longest = loads_of(service), max_model_len(service)
    return {
        **_model_info(service),
        **{name: getattr(service.settings, name) for name in _PUBLIC_SETTINGS},
        "version": __version__,
        "context_length": longest,
        "max_req_input_len": longest - 1,
        "max_total_num_tokens": sum(load.max_total_num_tokens for load in loads),
        "internal_states": [_internal_state(load) for load in loads],
    }


def _internal_state(load: Load) -> Json:
    state = {"last_gen_throughput": load.gen_throughput, "memory_usage": {"token_capacity": load.max_total_num_tokens}}
    return state | ({"avg_spec_accept_length": load.spec_accept_length} if load.spec_accept_length else {})
