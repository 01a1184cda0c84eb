"""Puts the routes together, behind the API key."""

from contextlib import nullcontext

from aiohttp import web

from kvrelay.net.http import bears
from kvrelay.protocol.errors import RequestError
from kvrelay.router.api import chat, completions, dashboard, info, logging_route, openai, sglang
from kvrelay.router.api.intake import Intake
from kvrelay.router.api.replies import Handler, error_reply
from kvrelay.router.api.visits import add_id_header
from kvrelay.router.service import Service

# Every other route needs the API key.
_OPEN = {"/health", "/ready", "/metrics", "/dashboard", "/dashboard/{file}"}
_BEHIND_ADMIN_KEY = {"/cluster", "/cluster/nodes/{id}/drain", "/cluster/nodes/{id}/role", logging_route.PATH}
_WITHOUT_API_KEY = _OPEN | _BEHIND_ADMIN_KEY


def build_app(
    service: Service, intake: Intake, cluster_routes: list[web.RouteDef], api_key: str | None
) -> web.Application:
    routes = [
        *chat.routes(service, intake),
        *completions.routes(service, intake),
        *info.routes(service),
        *sglang.SglangRoutes(service).routes(intake),
    ]
    generating = {route.handler for route in routes if route.method != "GET"}

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            with intake.visits.of(request) if request.match_info.handler in generating else nullcontext():
                _check(request, api_key)
                return await handler(request)
        except RequestError as error:
            return error_reply(error, sglang.error_body if request.path == sglang.PATH else openai.error_body)

    app = web.Application(middlewares=[guard])
    app.on_response_prepare.append(add_id_header)
    app.add_routes([*routes, *cluster_routes, *dashboard.routes()])
    return app


def _check(request: web.Request, api_key: str | None) -> None:
    resource = request.match_info.route.resource
    if api_key and not (resource and resource.canonical in _WITHOUT_API_KEY) and not bears(request, api_key):
        raise RequestError("this route needs the router's --api-key as a bearer token", 401)
    if resource is None:
        raise _no_such_route(request)


def _no_such_route(request: web.Request) -> RequestError:
    routes = sorted({f"{r.method} {r.resource.canonical}" for r in request.app.router.routes() if r.resource})
    known = ", ".join(route for route in routes if not route.startswith("HEAD"))
    return RequestError(f"there is no {request.method} {request.path[:200]!r}; the routes are {known}", 404)
