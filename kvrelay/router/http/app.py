"""The route table. Each `Route` declares its methods, auth, error dialect and OpenAPI entry, once."""

import asyncio
import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import Enum, auto
from functools import partial
from http import HTTPStatus
from typing import Any

import msgspec
from aiohttp import hdrs, web

from kvrelay import __version__
from kvrelay.net.http import GUARDS_ITSELF, check_host, check_origin, has_bearer_token, has_key_header, is_direct
from kvrelay.protocol.errors import RequestError
from kvrelay.router.http.bodies import Json
from kvrelay.router.http.responses import ErrorDialect, HttpHandler, WrongMethod, encode, error_response, openai_error
from kvrelay.router.request_batching import yield_to_batch
from kvrelay.router.tenants.key_file import KeyFile
from kvrelay.router.tenants.limits import TenantLimits
from kvrelay.router.tenants.tenant import Tenant, current_tenant

_JSON = "application/json"
_ANY_PATH = "/{path:(?s:.*)}"


class Auth(Enum):
    """Who may call a route. On a router without `--api-key`, checks of `Host` and `Origin` keep other sites out."""

    PROBE = auto()  # anyone, with any `Host`: it reveals nothing, and load balancers call it
    PAGE = auto()  # no key, and another site may link to it
    NO_KEY = auto()
    API_KEY = auto()
    EITHER_KEY = auto()
    ADMIN_KEY = auto()


class ServedBy(Enum):
    """Which of a router's workers handle a request."""

    ANY_WORKER = auto()  # the one that accepted the connection
    FIRST_WORKER = auto()
    ALL_WORKERS = auto()


@dataclass(frozen=True, slots=True)
class RouteDoc:
    """A route's OpenAPI entry."""

    summary: str
    bodies: Sequence[type] = ()  # the structs that validate the body, which matches any one of them
    _: KW_ONLY
    response: Any = Json  # its type; None is an empty response
    media_type: str = _JSON  # of the response
    query: Sequence[str] = ()
    takes_file: bool = False
    # The alternative types of the first body's fields that are decoded later, as msgspec has no union of lists.
    field_types: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    nested_body: type | None = None  # a struct in `field_types` that is parsed like a body, but takes no unknown field


@dataclass(frozen=True, slots=True)
class Route:
    methods: str  # separated by spaces
    path: str  # in aiohttp's syntax
    handler: HttpHandler
    doc: RouteDoc
    _: KW_ONLY
    errors: ErrorDialect
    auth: Auth = Auth.API_KEY
    served_by: ServedBy = ServedBy.ANY_WORKER
    # Entered before the auth check, so that a generation request is counted and logged even if that fails.
    track: Callable[[web.Request], AbstractContextManager[object]] = nullcontext
    is_rate_limited: bool = True  # it counts against a tenant's `requests_per_minute`, if it has a body
    raw_media_type: str | None = None  # of a body that it takes in place of JSON

    @property
    def name(self) -> str:
        return f"{self.methods} {self.path}"

    @property
    def public_path(self) -> str:
        """The path without the regular expressions of its parameters."""
        return re.sub(r":[^}]*}", "}", self.path)

    def add_to(self, app: web.Application) -> None:
        """Only a route whose sole method is GET also takes HEAD. SGLang's routes with GET and POST change state."""
        for method in ["GET", "HEAD"] if self.methods == "GET" else self.methods.split():
            app.router.add_route(method, self.path, self.handler)


@dataclass(frozen=True, slots=True, kw_only=True)
class Authorizer:
    """Checks a request's key or, where the router has no key, where the request comes from.

    With a key file, it also sets the request's `current_tenant`.
    """

    api_key: str | None = field(repr=False)
    key_file: KeyFile | None
    admin_key: str | None = field(repr=False)
    metrics_key: str | None = field(repr=False)
    on_loopback: bool
    allowed_hosts: frozenset[str]

    def check(self, request: web.Request, auth: Auth) -> None:
        if auth is Auth.ADMIN_KEY:
            self.check_admin(request, "this route")
            if not self.admin_key:  # An admin route is never more open than a client's.
                self._check_api_key(request)
        elif self.api_key or self.key_file:
            if auth is Auth.API_KEY:
                self._check_api_key(request)
            elif auth is Auth.EITHER_KEY:
                self.check_either_key(request)
        elif auth is not Auth.PROBE and not self._has_admin_key(request):
            check_host(request, self.on_loopback, self.allowed_hosts)
            if auth is not Auth.PAGE:
                check_origin(request, self.allowed_hosts)

    def check_admin(self, request: web.Request, what: str) -> None:
        if self.admin_key:
            if not self._has_admin_key(request):
                raise RequestError(f"{what} needs the router's --admin-key as a bearer token", HTTPStatus.UNAUTHORIZED)
        elif self.key_file:
            raise RequestError(f"a router with --key-file needs --admin-key to serve {what}", HTTPStatus.FORBIDDEN)
        elif not self.on_loopback:
            cause = f"a router that is not bound to loopback needs --admin-key to serve {what}"
            raise RequestError(cause, HTTPStatus.FORBIDDEN)
        elif not is_direct(request):
            cause = "is served only at a loopback address, and not through a proxy or to another site's page"
            raise RequestError(f"without --admin-key, {what} {cause}", HTTPStatus.FORBIDDEN)

    def check_either_key(self, request: web.Request) -> None:
        if not self._has_admin_key(request):
            self._check_api_key(request)

    def visible_tenants(self, request: web.Request) -> Container[str] | None:
        """The tenants whose usage a request may read. None stands for all."""
        has_metrics_key = self.metrics_key and has_bearer_token(request, self.metrics_key)
        if not self.key_file or has_metrics_key or self._has_admin_key(request):
            return None
        return [tenant.name] if (tenant := _tenant_of(request, self.key_file)) else []

    def _check_api_key(self, request: web.Request) -> None:
        if self.key_file:
            if not (tenant := _tenant_of(request, self.key_file)):
                cause = "this route needs a tenant's key as a bearer token, or in `x-api-key`"
                raise RequestError(cause, HTTPStatus.UNAUTHORIZED)
            current_tenant.set(tenant)
        elif self.api_key and not (has_bearer_token(request, self.api_key) or has_key_header(request, self.api_key)):
            cause = "this route needs the router's --api-key as a bearer token, or in `x-api-key`"
            raise RequestError(cause, HTTPStatus.UNAUTHORIZED)

    def _has_admin_key(self, request: web.Request) -> bool:
        return bool(self.admin_key and has_bearer_token(request, self.admin_key))


def _tenant_of(request: web.Request, key_file: KeyFile) -> Tenant | None:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    tenant = key_file.tenant_of(token) if scheme.lower() == "bearer" else None
    return tenant or key_file.tenant_of(request.headers.get("x-api-key", ""))


def build_app(
    routes: Sequence[Route],
    authorizer: Authorizer,
    limits: TenantLimits | None,
    client_dialect: Callable[[web.Request], ErrorDialect | None],
) -> web.Application:
    """Mounts the routes behind their auth checks, and turns each `RequestError` into a response in their dialect.

    `client_dialect` overrides a route's dialect for a client that is known to read another.
    """
    app, by_path = web.Application(), {route.path: route for route in routes}
    app[GUARDS_ITSELF] = True

    def refuse(request: web.Request, error: RequestError, route: Route | None) -> web.Response:
        error.__traceback__ = error.__context__ = None  # They can form a cycle, which would keep the body alive.
        return error_response(error, client_dialect(request) or (route.errors if route else openai_error))

    async def guard(route: Route, request: web.Request) -> web.StreamResponse:
        try:
            with route.track(request):
                authorizer.check(request, route.auth)
                if limits and route.is_rate_limited and (tenant := current_tenant.get()) and request.body_exists:
                    limits.count_request(tenant)
                response = await route.handler(request)
        except RequestError as error:
            return refuse(request, error, route)
        await yield_to_batch()
        return response

    async def unmatched(request: web.Request) -> web.Response:
        try:
            authorizer.check_either_key(request)
            raise await _no_such_route(request, routes)
        except RequestError as error:
            return refuse(request, error, by_path.get(request.path))  # a wrong method, in the path's dialect

    for route in routes:
        replace(route, handler=partial(guard, route)).add_to(app)
    app.router.add_route(hdrs.METH_ANY, _ANY_PATH, unmatched)
    return app


async def _no_such_route(request: web.Request, routes: Iterable[Route]) -> RequestError:
    path = request.path[:200]
    allowed = {method for each in request.app.router.resources() for method in (await each.resolve(request))[1]}
    if allowed := allowed - {hdrs.METH_ANY}:
        return WrongMethod(request.method, path, sorted(allowed))
    known = ", ".join(f"{method} {route.public_path}" for route, method in _operations(routes))
    return RequestError(f"there is no {request.method} {path!r}; the routes are {known}", HTTPStatus.NOT_FOUND)


def _operations(routes: Iterable[Route]) -> list[tuple[Route, str]]:
    """Returns each route with each of its methods but HEAD, sorted by path and method."""
    routes = sorted(routes, key=lambda route: route.public_path)
    return [(route, method) for route in routes for method in sorted(route.methods.split())]


# OpenAPI 3.1, generated from the routes and the structs that validate their bodies.

_SECURITY_SCHEMES = {
    Auth.API_KEY: ["api-key", "x-api-key"],
    Auth.ADMIN_KEY: ["admin-key"],
    Auth.EITHER_KEY: ["api-key", "x-api-key", "admin-key"],
}
_FORM_SCHEMA = {"type": "object", "required": ["file"], "properties": {"file": {"contentMediaType": _JSON}}}
_ERROR_SCHEMA = {
    "type": "object",
    "required": ["error"],
    "properties": {"error": {"type": ["object", "string"], "properties": {"message": {"type": "string"}}}},
}


def openapi_route(others: Sequence[Route]) -> Route:
    """Returns `/openapi.json`, which describes the other routes and itself."""
    document = b""

    async def serve(_request: web.Request) -> web.Response:
        nonlocal document
        document = document or encode(await asyncio.to_thread(_openapi_document, routes))
        return web.Response(body=document, content_type=_JSON)

    routes = [*others, Route("GET", "/openapi.json", serve, RouteDoc("Give this description"), errors=openai_error)]
    return routes[-1]


def _openapi_document(routes: Sequence[Route]) -> Json:
    schemas, components = _schemas([route.doc for route in routes])
    paths: dict[str, Json] = {}
    for route, method in _operations(routes):
        paths.setdefault(route.public_path, {})[method.lower()] = _operation(route, method, schemas)
    bearer = {"type": "http", "scheme": "bearer"}
    keys = {name: bearer | {"description": f"Needed if the router has --{name}"} for name in ("api-key", "admin-key")}
    keys["api-key"]["description"] += " or --key-file"
    keys["x-api-key"] = {"type": "apiKey", "in": "header", "name": "x-api-key", "description": "The same key"}
    return {
        "openapi": "3.1.0",
        "info": {"title": "kvrelay", "version": __version__},
        "paths": paths,
        "components": {"schemas": components | {"Error": _ERROR_SCHEMA}, "securitySchemes": keys},
    }


def _schemas(docs: Sequence[RouteDoc]) -> tuple[dict[object, Json], Json]:
    """Returns the JSON schema of each type, and the components that those schemas refer to."""
    bodies = [body for doc in docs for body in doc.bodies]
    field_types = [each for doc in docs for alternatives in doc.field_types.values() for each in alternatives]
    types = [*bodies, *(doc.response for doc in docs), *field_types]
    found, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(types, found, strict=True))
    for doc in docs:
        for name, alternatives in doc.field_types.items():
            components[doc.bodies[0].__name__]["properties"][name] = _any_of([schemas[each] for each in alternatives])
        if doc.nested_body:
            components[doc.nested_body.__name__]["additionalProperties"] = False
            bodies.append(doc.nested_body)
    for body in set(bodies):  # In a body, a null counts as an absent field.
        component = components[body.__name__]
        for name in component["properties"].keys() - component["required"]:
            component["properties"][name] = _nullable(component["properties"][name])
    return schemas, components


def _operation(route: Route, method: str, schemas: dict[object, Json]) -> Json:
    doc = route.doc
    operation: Json = {
        "summary": doc.summary,
        "security": [{name: []} for name in _SECURITY_SCHEMES.get(route.auth, ())],
        "responses": _responses(doc, schemas),
        "parameters": [
            *(_parameter(name, "path") for name in re.findall(r"{(\w+)}", route.public_path)),
            *(_parameter(name, "query") for name in doc.query),
        ],
    }
    if doc.takes_file:
        operation["requestBody"] = {"required": True, "content": {"multipart/form-data": {"schema": _FORM_SCHEMA}}}
    elif doc.bodies:
        schema = _any_of([schemas[body] for body in doc.bodies])
        operation["requestBody"] = {"required": method != "GET", "content": {_JSON: {"schema": schema}}}
    return operation


def _responses(doc: RouteDoc, schemas: dict[object, Json]) -> Json:
    content = {} if doc.response is None else {doc.media_type: {"schema": schemas[doc.response]}}
    if doc.bodies and hasattr(doc.bodies[0], "stream"):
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
