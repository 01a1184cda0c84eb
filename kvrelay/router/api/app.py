"""Puts the routes together, behind the API key."""

from contextlib import nullcontext

from aiohttp import web

from kvrelay.net.http import GUARDS_ITSELF, bears
from kvrelay.net.origins import PROBE_PATHS, check_host, check_origin, parse_allowed_hosts
from kvrelay.protocol.errors import RequestError
from kvrelay.router.api import (
    aborts,
    adapter_routes,
    chat,
    completions,
    dashboard,
    embeddings,
    expert_routes,
    flushing,
    generate,
    health,
    info,
    loads,
    logging_route,
    markup_routes,
    openapi,
    session_routes,
    tokenizing,
)
from kvrelay.router.api.admin import Admin, check_api_key, check_either_key
from kvrelay.router.api.catalogue import COMMANDS
from kvrelay.router.api.errors import WrongMethod, error_reply, openai_error, sglang_error
from kvrelay.router.api.intake import Intake
from kvrelay.router.api.replies import Handler
from kvrelay.router.api.visits import add_id_header
from kvrelay.router.desks import Desks
from kvrelay.router.markup.habits import Habits
from kvrelay.router.requests.copies import Copies
from kvrelay.router.requests.service import Service
from kvrelay.router.requests.sessions import Sessions

# Every other route needs the API key.
_OPEN = {"/health", health.PATH, "/ready", "/metrics", "/dashboard", "/dashboard/{file}"}
_BEHIND_ADMIN_KEY = {
    "/cluster",
    "/cluster/nodes/{id}/drain",
    "/cluster/nodes/{id}/role",
    logging_route.PATH,
    flushing.PATH,
    session_routes.LIST,
    session_routes.PURGE,
    *expert_routes.PATHS.values(),
    adapter_routes.LOAD,
    adapter_routes.UNLOAD,
    *COMMANDS,
}
_WITHOUT_API_KEY = _OPEN | {aborts.PATH}


def build_app(
    service: Service,
    intake: Intake,
    desks: Desks,
    cluster_routes: list[web.RouteDef],
    api_key: str | None,
    admin: Admin,
) -> web.Application:
    sessions, habits = Sessions(Copies(desks)), Habits(service.tokenizer, service.settings)
    routes = [
        *chat.routes(service, intake, habits),
        *completions.routes(service, intake),
        *generate.routes(service, intake, sessions),
        *embeddings.routes(service, intake),
        *tokenizing.routes(service, intake.uploads, habits),
        *markup_routes.routes(service, intake.uploads, habits),
        *session_routes.routes(sessions, intake.uploads),
        *aborts.routes(desks, intake, api_key, admin),
        *session_routes.admin_routes(sessions, admin),
        *expert_routes.routes(desks, admin),
        *health.routes(service),
        *info.routes(service),
        *loads.routes(service),
    ]
    sglang_paths = {route.path for route in routes if not route.path.startswith("/v1/")}
    sglang_paths |= {*COMMANDS, adapter_routes.LOAD, adapter_routes.UNLOAD}
    allowed_hosts = parse_allowed_hosts(service.settings.allowed_hosts)

    def authorize(request: web.Request, path: str) -> None:
        if path in _BEHIND_ADMIN_KEY:
            admin.check(request, "this route")
            if not admin.key:  # an admin route is never more open than a client's
                check_api_key(request, api_key)
        elif api_key:
            if path not in _WITHOUT_API_KEY:
                check_api_key(request, api_key)
        elif path not in PROBE_PATHS and not (admin.key and bears(request, admin.key)):
            check_host(request, admin.on_loopback, allowed_hosts)
            if not path.startswith("/dashboard"):  # another site may link to it
                check_origin(request, allowed_hosts)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        match = request.match_info
        try:
            if (resource := match.route.resource) is None:
                check_either_key(request, api_key, admin)
                raise _unrouted(request)
            with intake.visits.of(request) if match.handler in intake.handlers else nullcontext():
                authorize(request, resource.canonical)
                return await handler(request)
        except RequestError as error:
            error.__traceback__ = error.__context__ = None  # they can make a cycle, which would keep the body for long
            return error_reply(error, sglang_error if request.path in sglang_paths else openai_error)

    app = web.Application(middlewares=[guard])
    app[GUARDS_ITSELF] = True
    app.on_cleanup.append(service.media.close)
    app.on_response_prepare.append(add_id_header)
    app.add_routes([*routes, *cluster_routes, *dashboard.routes(), *openapi.routes(_keys_of)])
    return app


def _unrouted(request: web.Request) -> RequestError:
    path = request.path[:200]
    if isinstance(refusal := request.match_info.http_exception, web.HTTPMethodNotAllowed):
        return WrongMethod(request.method, path, sorted(refusal.allowed_methods))
    known = ", ".join(f"{method} {path}" for path, method in openapi.served(request.app.router))
    return RequestError(f"there is no {request.method} {path!r}; the routes are {known}", 404)


def _keys_of(path: str) -> list[str]:
    if path == aborts.PATH:
        return ["api-key", "admin-key"]
    return [] if path in _OPEN else ["admin-key" if path in _BEHIND_ADMIN_KEY else "api-key"]
