"""Mounts a handler under several HTTP methods, as SGLang has many of its routes."""

from aiohttp import web

from kvrelay.router.api.replies import Handler


def routes_for(methods: str, path: str, handler: Handler) -> list[web.RouteDef]:
    """These GETs change things, so they do not come with the HEAD that aiohttp would add."""
    return [
        web.get(path, handler, allow_head=False) if method == "GET" else web.route(method, path, handler)
        for method in methods.split()
    ]
