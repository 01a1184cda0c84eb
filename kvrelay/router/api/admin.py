"""Guards the routes that are the operator's."""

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
            if self.key and not bears(request, self.key):
                raise RequestError("this route needs the router's --admin-key as a bearer token", 401)
            if not self.key and not self.on_loopback:
                raise RequestError("a router that is not bound to loopback needs --admin-key to serve this route", 403)
            return await handler(request)

        return handle
