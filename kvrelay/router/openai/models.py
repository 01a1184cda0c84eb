"""`/v1/models`: the models and adapters that a client may use."""

from collections.abc import Callable

from aiohttp import web

from kvrelay.router.catalog import ModelCatalog
from kvrelay.router.http.app import Route, RouteDoc
from kvrelay.router.http.bodies import Json
from kvrelay.router.http.responses import json_response, openai_error
from kvrelay.router.http.shared_fields import max_model_len, resolve_model_name
from kvrelay.router.served_model import ServedModel

Describe = Callable[[ServedModel, str], Json]  # gets the name of the model, or of one of its adapters


def describe_all(catalog: ModelCatalog, describe: Describe) -> list[Json]:
    return [describe(model, name) for model in catalog.listed() for name in catalog.names_of(model)]


def describe_one(catalog: ModelCatalog, describe: Describe, asked: str) -> Json:
    model = catalog.for_client(asked)
    name = resolve_model_name(model.processor, asked)
    return describe(model, asked if asked in catalog.names_of(model) else name)


def routes(catalog: ModelCatalog) -> list[Route]:
    async def list_models(_request: web.Request) -> web.Response:
        return json_response({"object": "list", "data": describe_all(catalog, _card)})

    async def get_model(request: web.Request) -> web.Response:
        return json_response(describe_one(catalog, _card, request.match_info["id"]))

    return [
        Route("GET", "/v1/models", list_models, RouteDoc("List the models and their adapters"), errors=openai_error),
        Route("GET", "/v1/models/{id:.+}", get_model, RouteDoc("Describe a model, or an adapter"), errors=openai_error),
    ]


def _card(model: ServedModel, name: str) -> Json:
    identity = {"id": name, "object": "model", "created": model.created, "owned_by": "kvrelay"}
    parent = None if name == model.name else model.name
    return {**identity, "root": name, "parent": parent, "max_model_len": max_model_len(model.processor)}
