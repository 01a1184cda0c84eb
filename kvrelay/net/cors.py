"""Cross-origin resource sharing (CORS): lets the pages of named origins call a server, and read its replies."""

import re
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from kvrelay.net.http import ALLOWED_ORIGINS
from kvrelay.protocol.errors import StartupError

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://(\[[0-9a-f:]+\]|[\w.-]+)(:\d{1,5})?/?", re.IGNORECASE)
_PREFLIGHT_SECONDS = 600  # for which a browser may reuse a preflight's answer


def parse_origins(text: str | None) -> frozenset[str]:
    """The origins in `--allowed-origins`, spelled as browsers send them."""
    return frozenset(map(_parse_origin, filter(None, map(str.strip, (text or "").split(",")))))


def _parse_origin(typed: str) -> str:
    try:
        if _ORIGIN.fullmatch(typed):
            return str(URL(typed).origin())  # in lower case and punycode, and without a default port
    except ValueError:
        pass
    raise StartupError(f"--allowed-origins takes origins like https://app.example.com, with no wildcard, not {typed!r}")


def allow_origins(app: web.Application, origins: frozenset[str]) -> None:
    """Cookies stay forbidden, as keys travel in headers."""
    if origins:
        app[ALLOWED_ORIGINS] = origins
        app.middlewares.insert(0, _answer_preflight)  # a preflight carries no key
        app.on_response_prepare.append(_add_headers)


@web.middleware
async def _answer_preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
    if not (request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers):
        return await handler(request)
    if not _is_allowed(request):
        return web.Response(status=HTTPStatus.FORBIDDEN, text="this origin is not in the router's --allowed-origins")
    asked = re.findall(r"[\w-]+", request.headers.get("Access-Control-Request-Headers", ""), re.ASCII)
    headers = {
        "Access-Control-Allow-Methods": "*",
        "Access-Control-Allow-Headers": ", ".join(asked),  # `*` would not cover `Authorization`
        "Access-Control-Max-Age": str(_PREFLIGHT_SECONDS),
    }
    return web.Response(status=HTTPStatus.NO_CONTENT, headers=headers)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.add("Vary", "Origin")
    if _is_allowed(request):
        response.headers["Access-Control-Allow-Origin"] = request.headers["Origin"]
        response.headers["Access-Control-Expose-Headers"] = "*"


def _is_allowed(request: web.Request) -> bool:
    return request.headers.get("Origin") in request.app[ALLOWED_ORIGINS]
