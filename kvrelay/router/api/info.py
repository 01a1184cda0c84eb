"""The routes that describe the model and the server."""

import time

from aiohttp import web

from kvrelay.router.api.replies import json_reply
from kvrelay.router.service import Service


def routes(service: Service) -> list[web.RouteDef]:
    started = int(time.time())

    async def models(_request: web.Request) -> web.Response:
        model = {"id": service.model, "object": "model", "created": started, "owned_by": "kvrelay"}
        return json_reply({"object": "list", "data": [model]})

    return [web.get("/v1/models", models)]
