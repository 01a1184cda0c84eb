"""Puts the routes together, behind the API key."""

from contextlib import nullcontext

from aiohttp import web

from kvrelay.net.http import GUARDS_ITSELF, PROBE_PATHS, check_host, check_origin, has_bearer_token, parse_allowed_hosts
from kvrelay.protocol.errors import RequestError
from kvrelay.router.admin import cluster, log_config, lora, tuning
from kvrelay.router.chat.capabilities import ChatCapabilities
from kvrelay.router.generation.input_processor import InputProcessor
from kvrelay.router.generation.session_replicas import SessionReplicas
from kvrelay.router.generation.sessions import SessionManager
from kvrelay.router.http import monitoring, openapi
from kvrelay.router.http.admission import Admission, add_id_header
from kvrelay.router.http.openapi import COMMANDS
from kvrelay.router.http.responses import HttpHandler, WrongMethod, error_response, native_error, openai_error
from kvrelay.router.http.routes import AdminAuth, check_api_key, check_either_key
from kvrelay.router.native import abort, generate, info, text
from kvrelay.router.native import info as loads
from kvrelay.router.native import sessions as session_routes
from kvrelay.router.node_rpc import NodeRpcClient
from kvrelay.router.openai import chat, completions, embeddings

# Every other route needs the API key.
_OPEN = {"/health", monitoring.PATH, "/ready", "/metrics", "/dashboard", "/dashboard/{file}"}
_BEHIND_ADMIN_KEY = {
    "/cluster",
    "/cluster/nodes/{id}/drain",
    "/cluster/nodes/{id}/role",
    log_config.PATH,
    cluster.PATH,
    session_routes.LIST,
    session_routes.PURGE,
    *tuning.EXPERT_RECORD_PATHS.values(),
    lora.LOAD,
    lora.UNLOAD,
    *COMMANDS,
}
_WITHOUT_API_KEY = _OPEN | {abort.PATH}


def build_app(
    processor: InputProcessor,
    admission: Admission,
    node_rpc: NodeRpcClient,
    cluster_routes: list[web.RouteDef],
    api_key: str | None,
    admin: AdminAuth,
) -> web.Application:
    sessions, capabilities = (
        SessionManager(SessionReplicas(node_rpc)),
        ChatCapabilities(processor.tokenizer, processor.settings),
    )
    routes = [
        *chat.routes(processor, admission, capabilities),
        *completions.routes(processor, admission),
        *generate.routes(processor, admission, sessions),
        *embeddings.routes(processor, admission),
        *text.tokenize_routes(processor, admission.body_reader, capabilities),
        *text.parser_routes(processor, admission.body_reader, capabilities),
        *session_routes.routes(sessions, admission.body_reader),
        *abort.routes(node_rpc, admission, api_key, admin),
        *session_routes.admin_routes(sessions, admin),
        *tuning.expert_routes(node_rpc, admin),
        *monitoring.health_routes(processor),
        *info.routes(processor),
        *loads.load_routes(processor),
    ]
    sglang_paths = {route.path for route in routes if not route.path.startswith("/v1/")}
    sglang_paths |= {*COMMANDS, lora.LOAD, lora.UNLOAD}
    allowed_hosts = parse_allowed_hosts(processor.settings.allowed_hosts)

    def authorize(request: web.Request, path: str) -> None:
        if path in _BEHIND_ADMIN_KEY:
            admin.check(request, "this route")
            if not admin.key:  # an admin route is never more open than a client's
                check_api_key(request, api_key)
        elif api_key:
            if path not in _WITHOUT_API_KEY:
                check_api_key(request, api_key)
        elif path not in PROBE_PATHS and not (admin.key and has_bearer_token(request, admin.key)):
            check_host(request, admin.on_loopback, allowed_hosts)
            if not path.startswith("/dashboard"):  # another site may link to it
                check_origin(request, allowed_hosts)

    @web.middleware
    async def guard(request: web.Request, handler: HttpHandler) -> web.StreamResponse:
        match = request.match_info
        try:
            if (resource := match.route.resource) is None:
                check_either_key(request, api_key, admin)
                raise _unrouted(request)
            with admission.tracker.track(request) if match.handler in admission.handlers else nullcontext():
                authorize(request, resource.canonical)
                return await handler(request)
        except RequestError as error:
            error.__traceback__ = error.__context__ = None  # they can make a cycle, which would keep the body for long
            return error_response(error, native_error if request.path in sglang_paths else openai_error)

    app = web.Application(middlewares=[guard])
    app[GUARDS_ITSELF] = True
    app.on_cleanup.append(processor.media.close)
    app.on_response_prepare.append(add_id_header)
    app.add_routes([*routes, *cluster_routes, *monitoring.dashboard_routes(), *openapi.routes(_keys_of)])
    return app


def _unrouted(request: web.Request) -> RequestError:
    path = request.path[:200]
    if isinstance(refusal := request.match_info.http_exception, web.HTTPMethodNotAllowed):
        return WrongMethod(request.method, path, sorted(refusal.allowed_methods))
    known = ", ".join(f"{method} {path}" for path, method in openapi.served(request.app.router))
    return RequestError(f"there is no {request.method} {path!r}; the routes are {known}", 404)


def _keys_of(path: str) -> list[str]:
    if path == abort.PATH:
        return ["api-key", "admin-key"]
    return [] if path in _OPEN else ["admin-key" if path in _BEHIND_ADMIN_KEY else "api-key"]
