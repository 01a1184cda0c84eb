"""Guards the routes that are the operator's, and those that are the clients'."""

from dataclasses import dataclass, field

from aiohttp import web

from kvrelay.net.http import bears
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
        if self.key and not bears(request, self.key):
            raise RequestError(f"{what} needs the router's --admin-key as a bearer token", 401)
        if not self.key and request.headers.get("Sec-Fetch-Site") == "cross-site":
            raise RequestError(f"without --admin-key, {what} is not served to another site's page", 403)
        if not self.key and not self.on_loopback:
            raise RequestError(f"a router that is not bound to loopback needs --admin-key to serve {what}", 403)


def check_api_key(request: web.Request, key: str | None) -> None:
    if key and not bears(request, key):
        raise RequestError("this route needs the router's --api-key as a bearer token", 401)


def check_either_key(request: web.Request, api_key: str | None, admin: Admin) -> None:
    if not (admin.key and bears(request, admin.key)):
        check_api_key(request, api_key)
