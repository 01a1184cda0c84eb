"""What each route is for, and the struct that validates its body."""

# MERGED: Describes the router's routes in OpenAPI 3.1, from the structs that validate their bodies.

import asyncio
import re
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, NamedTuple

import msgspec
from aiohttp import web

from kvrelay import __version__
from kvrelay.router.admin import weights
from kvrelay.router.admin.cluster import RoleChangeRequest
from kvrelay.router.admin.log_config import LoggingConfig
from kvrelay.router.admin.lora import LoadLoraRequest, UnloadLoraRequest
from kvrelay.router.admin.pause import MemoryOccupationRequest, PauseRequest
from kvrelay.router.admin.transaction import CommandRequest
from kvrelay.router.admin.tuning import (
    CollectiveRpcRequest,
    ExpertDistribution,
    SetInternalStateRequest,
    SlowDownRequest,
    StartProfileRequest,
)
from kvrelay.router.http.bodies import Json
from kvrelay.router.http.responses import encode
from kvrelay.router.media.inputs import MODALITIES, media_field_types
from kvrelay.router.native.abort import AbortRequest
from kvrelay.router.native.generate import GenerateRequest, NativeSamplingParams
from kvrelay.router.native.info import DecodeNodeLoad
from kvrelay.router.native.sessions import (
    CloseSessionRequest,
    ListSessionsResponse,
    OpenSessionRequest,
    PurgeSessionsRequest,
    PurgeSessionsResponse,
)
from kvrelay.router.native.text import (
    DetokenizeRequest,
    ParseFunctionCallRequest,
    SeparateReasoningRequest,
    TokenizeRequest,
)
from kvrelay.router.openai.chat_request import ChatRequest
from kvrelay.router.openai.completions import CompletionRequest
from kvrelay.router.openai.embeddings import EmbeddingRequest, EncodeRequest

# The true types of the fields that are decoded later than the rest of their body. msgspec has no union of lists.
_IDS = list[int], list[list[int]]

_JSON = "application/json"
_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {"error": {"type": ["object", "string"], "properties": {"message": {"type": "string"}}}},
}


_Results = Json | list[Json]


class RouteDoc(NamedTuple):
    summary: str
    bodies: tuple[type, ...] = ()  # any one of these
    reply: Any = Json  # its type; None is an empty reply
    media: str = "application/json"  # of the reply
    query: tuple[str, ...] = ()
    takes_file: bool = False


def _for_each(paths: str, entry: RouteDoc) -> dict[str, RouteDoc]:
    return dict.fromkeys(paths.split(), entry)


COMMANDS = {
    "/update_weights_from_disk": RouteDoc("Load a checkpoint on every node", (weights.UpdateFromDiskRequest,)),
    "/update_weights_from_tensor": RouteDoc(
        "Overwrite weights with safetensors bytes", (weights.UpdateFromTensorRequest,)
    ),
    "/update_weights_from_distributed": RouteDoc(
        "Overwrite weights with a group's broadcasts", (weights.UpdateFromDistributedRequest,)
    ),
    "/update_weights_from_ipc": RouteDoc(
        "Overwrite weights from memory on the nodes' host", (weights.UpdateFromIpcRequest,)
    ),
    "/update_weights_from_node": RouteDoc(
        "Copy one node's weights to those that lack them", (weights.UpdateFromNodeRequest,)
    ),
    "/begin_weight_update": RouteDoc("Open an update of several calls", (weights.BeginUpdateRequest,)),
    "/end_weight_update": RouteDoc("Make an open update one version, or abandon it", (weights.EndUpdateRequest,)),
    "/update_weight_version": RouteDoc("Rename the weights' version", (weights.UpdateVersionRequest,)),
    "/init_weights_update_group": RouteDoc(
        "Join a trainer's torch.distributed group", (weights.InitUpdateGroupRequest,)
    ),
    "/destroy_weights_update_group": RouteDoc("Leave a group", (weights.DestroyUpdateGroupRequest,)),
    "/init_weights_send_group_for_remote_instance": RouteDoc(
        "Have a node lead a group", (weights.InitSendGroupRequest,)
    ),
    "/send_weights_to_remote_instance": RouteDoc("Have it broadcast its weights", (weights.SendWeightsRequest,)),
    "/get_weights_by_name": RouteDoc("Give a weight's first rows", (weights.GetWeightsRequest,), list[Any]),
    "/pause_generation": RouteDoc("Stop generating, and keep new requests waiting", (PauseRequest,)),
    "/continue_generation": RouteDoc("End a pause", (CommandRequest,)),
    "/release_memory_occupation": RouteDoc("Give device memory back", (MemoryOccupationRequest,)),
    "/resume_memory_occupation": RouteDoc("Take it again", (MemoryOccupationRequest,)),
    "/start_profile": RouteDoc("Record the next steps of every rank", (StartProfileRequest,)),
    "/stop_profile": RouteDoc("End that, and name the traces", (CommandRequest,)),
    "/set_internal_state": RouteDoc("Change flags of the running nodes", (SetInternalStateRequest,), list[bool]),
    "/slow_down": RouteDoc("Make every step take longer", (SlowDownRequest,)),
    "/freeze_gc": RouteDoc("Exempt all objects so far from garbage collection", (CommandRequest,)),
    "/collective_rpc": RouteDoc("Call a registered method on every rank", (CollectiveRpcRequest,)),
}
CATALOGUE = {
    **COMMANDS,
    "/get_weight_version": RouteDoc("Give the name of the weights' version"),
    "/v1/chat/completions": RouteDoc("Answer a chat", (ChatRequest,)),
    "/v1/completions": RouteDoc("Continue, fill in or score texts", (CompletionRequest,)),
    "/v1/embeddings": RouteDoc("Embed texts", (EmbeddingRequest,)),
    "/v1/models": RouteDoc("List the model and its adapters"),
    "/v1/models/{id}": RouteDoc("Describe the model, or an adapter"),
    "/generate": RouteDoc("Continue or score texts, token ids or embeddings", (GenerateRequest,), _Results),
    "/generate_from_file": RouteDoc("Continue the embeddings in a JSON file", reply=_Results, takes_file=True),
    "/encode": RouteDoc("Embed texts, or give a classifier's logits", (EncodeRequest,), _Results),
    "/classify": RouteDoc("Give a classifier's logits", (EncodeRequest,), _Results),
    **_for_each(
        "/tokenize /v1/tokenize", RouteDoc("Turn texts or a chat into token ids", (TokenizeRequest, ChatRequest))
    ),
    **_for_each("/detokenize /v1/detokenize", RouteDoc("Turn token ids into text", (DetokenizeRequest,))),
    "/parse_function_call": RouteDoc("Find the tool calls in a text", (ParseFunctionCallRequest,)),
    "/separate_reasoning": RouteDoc("Part a text's reasoning from its answer", (SeparateReasoningRequest,)),
    "/open_session": RouteDoc("Open a session, and give its id", (OpenSessionRequest,), str),
    "/close_session": RouteDoc("Close a session", (CloseSessionRequest,), None),
    "/list_sessions": RouteDoc(
        "List the open sessions", reply=ListSessionsResponse, query=("idle_seconds", "after", "limit")
    ),
    "/purge_sessions": RouteDoc(
        "Close all sessions, or those that are idle or named", (PurgeSessionsRequest,), PurgeSessionsResponse
    ),
    "/abort_request": RouteDoc("End a request, or with the admin key all of them", (AbortRequest,), None),
    **_for_each("/model_info /get_model_info", RouteDoc("Describe the model, in SGLang's fields")),
    **_for_each("/server_info /get_server_info", RouteDoc("Give the router's settings and limits")),
    "/get_load": RouteDoc("Give each decode node's load", reply=list[DecodeNodeLoad]),
    "/v1/loads": RouteDoc("Give each decode node's load, and the time", query=("dp_rank",)),
    "/health": RouteDoc("Succeed while the router runs", reply=None),
    "/health_generate": RouteDoc("Succeed if a node computes a token in time", reply=None),
    "/ready": RouteDoc("Succeed while a request could be served", reply=None),
    "/metrics": RouteDoc("Give Prometheus series", reply=str, media="text/plain", query=("nodes",)),
    "/dashboard": RouteDoc("Serve the live page", reply=str, media="text/html"),
    "/dashboard/{file}": RouteDoc("Serve a file of the live page", reply=str, media="*/*"),
    "/openapi.json": RouteDoc("Give this description"),
    "/cluster": RouteDoc("Give each node's state, pages and counters"),
    "/cluster/nodes/{id}/drain": RouteDoc("Have a node finish its work and exit"),
    "/cluster/nodes/{id}/role": RouteDoc("Give a node the other role", (RoleChangeRequest,)),
    "/flush_cache": RouteDoc("Empty every node's caches", reply=str, media="text/plain"),
    "/start_expert_distribution_record": RouteDoc(
        "Count each expert's tokens, from zero", reply=str, media="text/plain"
    ),
    "/stop_expert_distribution_record": RouteDoc("Stop counting them", reply=str, media="text/plain"),
    "/dump_expert_distribution_record": RouteDoc("Give the counts, by node and layer", reply=ExpertDistribution),
    "/load_lora_adapter": RouteDoc("Load an adapter on every node", (LoadLoraRequest,)),
    "/unload_lora_adapter": RouteDoc("Unload an adapter from every node", (UnloadLoraRequest,)),
    "/configure_logging": RouteDoc("Change what is logged and dumped", (LoggingConfig,), LoggingConfig),
}
_PROMPTS = str, list[str], *_IDS
DECODED_LATER: dict[tuple[type, str], tuple[Any, ...]] = {
    (CompletionRequest, "prompt"): _PROMPTS,
    (EmbeddingRequest, "input"): _PROMPTS,
    (EncodeRequest, "input_ids"): _IDS,
    (DetokenizeRequest, "tokens"): _IDS,
    (GenerateRequest, "input_ids"): _IDS,
    (GenerateRequest, "input_embeds"): (list[list[float]], list[list[list[float]]]),
    **{
        (body, f"{kind}_data"): media_field_types(kind)
        for body in (GenerateRequest, EncodeRequest)
        for kind in MODALITIES
    },
    (GenerateRequest, "sampling_params"): (NativeSamplingParams, list[NativeSamplingParams]),
}


KeysOf = Callable[[str], list[str]]  # the names of the keys, any one of which opens a path
_BODIES = [body for entry in CATALOGUE.values() for body in entry.bodies]
_FORM = {"type": "object", "required": ["file"], "properties": {"file": {"contentMediaType": _JSON}}}


def routes(keys_of: KeysOf) -> list[web.RouteDef]:
    document = b""

    async def serve(request: web.Request) -> web.Response:
        nonlocal document
        document = document or encode(await asyncio.to_thread(describe, served(request.app.router), keys_of))
        return web.Response(body=document, content_type=_JSON)

    return [web.get("/openapi.json", serve)]


def served(router: web.UrlDispatcher) -> list[tuple[str, str]]:
    """Returns the sorted (path, method) pairs, without HEAD."""
    return sorted({(r.resource.canonical, r.method) for r in router.routes() if r.resource and r.method != "HEAD"})


def describe(operations: Iterable[tuple[str, str]], keys_of: KeysOf) -> Json:
    schemas, components = _schemas()
    paths: dict[str, Json] = {}
    for path, method in operations:
        entry, security = CATALOGUE[path], list[Json]({name: []} for name in keys_of(path))
        operation: Json = {"summary": entry.summary, "security": security, "responses": _responses(entry, schemas)}
        operation["parameters"] = [
            *(_parameter(name, "path") for name in re.findall(r"{(\w+)}", path)),
            *(_parameter(name, "query") for name in entry.query),
        ]
        if entry.takes_file:
            operation["requestBody"] = {"required": True, "content": {"multipart/form-data": {"schema": _FORM}}}
        elif entry.bodies:
            schema = _any_of([schemas[body] for body in entry.bodies])
            operation["requestBody"] = {"required": method != "GET", "content": {_JSON: {"schema": schema}}}
        paths.setdefault(path, {})[method.lower()] = operation
    bearer = {"type": "http", "scheme": "bearer"}
    keys = {name: bearer | {"description": f"Needed if the router has --{name}"} for name in ("api-key", "admin-key")}
    return {
        "openapi": "3.1.0",
        "info": {"title": "kvrelay", "version": __version__},
        "paths": paths,
        "components": {"schemas": components | {"Error": _ERROR}, "securitySchemes": keys},
    }


def _schemas() -> tuple[dict[object, Json], Json]:
    """The schema of each type, and the components that those refer to."""
    kinds = [*_BODIES, *(entry.reply for entry in CATALOGUE.values()), *chain(*DECODED_LATER.values())]
    found, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(kinds, found, strict=True))
    for (body, field), members in DECODED_LATER.items():
        components[body.__name__]["properties"][field] = _any_of([schemas[member] for member in members])
    components[NativeSamplingParams.__name__]["additionalProperties"] = False
    for body in {*_BODIES, NativeSamplingParams}:  # in which a null counts as unset
        component = components[body.__name__]
        for name in component["properties"].keys() - component["required"]:
            component["properties"][name] = _nullable(component["properties"][name])
    return schemas, components


def _responses(entry: RouteDoc, schemas: dict[object, Json]) -> Json:
    content = {} if entry.reply is None else {entry.media: {"schema": schemas[entry.reply]}}
    if entry.bodies and hasattr(entry.bodies[0], "stream"):
        content["text/event-stream"] = {"schema": {"type": "string"}}
    error = {_JSON: {"schema": {"$ref": "#/components/schemas/Error"}}}
    return {"2XX": {"description": "Done", "content": content}, "default": {"description": "Refused", "content": error}}


def _parameter(name: str, place: str) -> Json:
    return {"name": name, "in": place, "required": place == "path", "schema": {"type": "string"}}


def _any_of(schemas: list[Json]) -> Json:
    return schemas[0] if len(schemas) == 1 else {"anyOf": schemas}


def _nullable(schema: Json) -> Json:
    null, default = {"type": "null"}, {"default": schema.pop("default")} if "default" in schema else {}
    members = schema.get("anyOf", [schema])
    return {"anyOf": members if null in members else [*members, null], **default}
