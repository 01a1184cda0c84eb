"""Describes the router's routes in OpenAPI 3.1, from the structs that validate their bodies."""

import asyncio
import re
from collections.abc import Callable, Iterable
from itertools import chain

import msgspec
from aiohttp import web

from kvrelay import __version__
from kvrelay.router.api.bodies import Json
from kvrelay.router.api.catalogue import CATALOGUE, DECODED_LATER, Entry
from kvrelay.router.api.generate_requests import SamplingParams
from kvrelay.router.api.replies import encode

KeysOf = Callable[[str], list[str]]  # the names of the keys, any one of which opens a path

_JSON = "application/json"
_BODIES = [body for entry in CATALOGUE.values() for body in entry.bodies]
_FORM = {"type": "object", "required": ["file"], "properties": {"file": {"contentMediaType": _JSON}}}
_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {"error": {"type": ["object", "string"], "properties": {"message": {"type": "string"}}}},
}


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
    components[SamplingParams.__name__]["additionalProperties"] = False
    for body in {*_BODIES, SamplingParams}:  # in which a null counts as unset
        component = components[body.__name__]
        for name in component["properties"].keys() - component["required"]:
            component["properties"][name] = _nullable(component["properties"][name])
    return schemas, components


def _responses(entry: Entry, schemas: dict[object, Json]) -> Json:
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
