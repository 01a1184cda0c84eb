"""Guards the routes that are the operator's, and those that are the clients'."""

# MERGED: Mounts a handler under several HTTP methods, as SGLang has many of its routes.

from dataclasses import dataclass, field

from aiohttp import web

from kvrelay.net.http import has_bearer_token, is_direct
from kvrelay.protocol.errors import RequestError
from kvrelay.router.http.responses import HttpHandler


@dataclass(frozen=True, slots=True)
class AdminAuth:
    key: str | None = field(repr=False)
    on_loopback: bool

    def only(self, handler: HttpHandler) -> HttpHandler:
        async def handle(request: web.Request) -> web.StreamResponse:
            self.check(request, "this route")
            return await handler(request)

        return handle

    def check(self, request: web.Request, what: str) -> None:
        if self.key:
            if not has_bearer_token(request, self.key):
                raise RequestError(f"{what} needs the router's --admin-key as a bearer token", 401)
        elif not self.on_loopback:
            raise RequestError(f"a router that is not bound to loopback needs --admin-key to serve {what}", 403)
        elif not is_direct(request):
            cause = "is served only at a loopback address, and not through a proxy or to another site's page"
            raise RequestError(f"without --admin-key, {what} {cause}", 403)


def check_api_key(request: web.Request, key: str | None) -> None:
    if key and not has_bearer_token(request, key):
        raise RequestError("this route needs the router's --api-key as a bearer token", 401)


def check_either_key(request: web.Request, api_key: str | None, admin: AdminAuth) -> None:
    if not (admin.key and has_bearer_token(request, admin.key)):
        check_api_key(request, api_key)


def routes_for(methods: str, path: str, handler: HttpHandler) -> list[web.RouteDef]:
    """These GETs change things, so they do not come with the HEAD that aiohttp would add."""
    return [
        web.get(path, handler, allow_head=False) if method == "GET" else web.route(method, path, handler)
        for method in methods.split()
    ]
