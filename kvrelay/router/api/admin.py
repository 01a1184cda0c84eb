"""Guards the routes that are the operator's, and those that are the clients'."""

from dataclasses import dataclass, field

from aiohttp import web

from kvrelay.net.http import bears
from kvrelay.net.origins import is_direct
from kvrelay.protocol.errors import RequestError
from kvrelay.router.api.replies import Handler


@dataclass(frozen=True, slots=True)
class Admin:
    key: str | None = field(repr=False)
    on_loopback: bool

    def only(self, handler: Handler) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            self.check(request, "this route")
            return await handler(request)

        return handle

    def check(self, request: web.Request, what: str) -> None:
        if self.key:
            if not bears(request, self.key):
                raise RequestError(f"{what} needs the router's --admin-key as a bearer token", 401)
        elif not self.on_loopback:
            raise RequestError(f"a router that is not bound to loopback needs --admin-key to serve {what}", 403)
        elif not is_direct(request):
            cause = "is served only at a loopback address, and not through a proxy or to another site's page"
            raise RequestError(f"without --admin-key, {what} {cause}", 403)


def check_api_key(request: web.Request, key: str | None) -> None:
    if key and not bears(request, key):
        raise RequestError("this route needs the router's --api-key as a bearer token", 401)


def check_either_key(request: web.Request, api_key: str | None, admin: Admin) -> None:
    if not (admin.key and bears(request, admin.key)):
        check_api_key(request, api_key)
