"""Serves the live page. Its files hold no data: it reads `/metrics` and sends prompts as any client would."""

from importlib.resources import files
from pathlib import PurePosixPath

from aiohttp import web

from kvrelay.protocol.errors import RequestError

_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_DASHBOARD_HEADERS = {
    # With Trusted Types the browser refuses to turn any string into markup, be it a node's id or model output.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def routes() -> list[web.RouteDef]:
    """Serves the dashboard's static files. The page reads `/metrics` and sends prompts like any other client."""
    folder = files(__package__) / "static"
    types = {
        file.name: kind for file in folder.iterdir() if (kind := _CONTENT_TYPES.get(PurePosixPath(file.name).suffix))
    }
    contents = {name: (folder / name).read_bytes() for name in types}

    async def serve(request: web.Request) -> web.Response:
        name = request.match_info.get("file", "index.html")
        if not name:
            raise web.HTTPFound("../dashboard")  # every link is relative, so that a proxy may add a prefix
        if name not in contents:
            raise RequestError(f"the page has no file {name[:200]!r}", 404)
        return web.Response(body=contents[name], content_type=types[name], charset="utf-8", headers=_DASHBOARD_HEADERS)

    return [web.get("/dashboard", serve), web.get("/dashboard/{file:[^/]*}", serve)]
