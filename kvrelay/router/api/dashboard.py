"""Serves the live page. Its files hold no data: it reads `/metrics` and sends prompts as any client would."""

from importlib.resources import files
from pathlib import PurePosixPath

from aiohttp import web

from kvrelay.protocol.errors import RequestError

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # With Trusted Types the browser refuses to make markup of any string, be it a node's id or a model's words.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def routes() -> list[web.RouteDef]:
    folder = files(__package__) / "static"
    types = {file.name: kind for file in folder.iterdir() if (kind := _TYPES.get(PurePosixPath(file.name).suffix))}
    bodies = {name: (folder / name).read_bytes() for name in types}

    async def serve(request: web.Request) -> web.Response:
        name = request.match_info.get("file", "index.html")
        if not name:
            raise web.HTTPFound("../dashboard")  # every link is relative, so that a proxy may add a prefix
        if name not in bodies:
            raise RequestError(f"the page has no file {name[:200]!r}", 404)
        return web.Response(body=bodies[name], content_type=types[name], charset="utf-8", headers=_HEADERS)

    return [web.get("/dashboard", serve), web.get("/dashboard/{file:[^/]*}", serve)]
