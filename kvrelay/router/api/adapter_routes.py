"""SGLang's `/load_lora_adapter` and `/unload_lora_adapter`. Any worker can serve them."""

import asyncio
from collections.abc import Awaitable, Callable

from aiohttp import web
from msgspec import Struct

from kvrelay.checkpoint.lora.sources import names_of_base
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.wishes import AdapterName, AdapterPath
from kvrelay.router.api import bodies
from kvrelay.router.api.admin import Admin
from kvrelay.router.api.bodies import Json
from kvrelay.router.api.replies import Handler, json_reply
from kvrelay.router.api.uploads import admin_fields
from kvrelay.router.commands.adapters import AdapterChanges, Results

LOAD, UNLOAD = "/load_lora_adapter", "/unload_lora_adapter"


class LoadLora(Struct):
    lora_name: AdapterName
    lora_path: AdapterPath
    pinned: bool = False


class UnloadLora(Struct):
    lora_name: AdapterName


def routes(changes: AdapterChanges, model: str, admin: Admin) -> list[web.RouteDef]:
    async def load(fields: Json) -> Results:
        body = bodies.parse(fields, LoadLora, {})
        if body.lora_name in names_of_base(model):
            raise RequestError(f"`lora_name` {body.lora_name!r} is a name of the model itself")
        if not (results := await changes.load(body.lora_name, body.lora_path, body.pinned, admin.on_loopback)):
            raise RequestError("the nodes have stopped answering", 503)
        return results

    async def unload(fields: Json) -> Results:
        return await changes.unload(bodies.parse(fields, UnloadLora, {}).lora_name)

    def handler(change: Callable[[Json], Awaitable[Results]]) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            fields = await admin_fields(request)
            # A client that disconnects must not leave the change half done.
            return await asyncio.shield(reply(change(fields)))

        return admin.only(handle)

    async def reply(change: Awaitable[Results]) -> web.Response:
        try:
            results = sorted((node.record.id, error or "") for node, error in (await change).items())
            message = next((f"{node}: {error}" for node, error in results if error), "")
            status = 400 if message else 200
        except RequestError as error:
            results, message, status = [], str(error), error.status
        loaded = {
            name: {"lora_name": name, "lora_path": each.path, "lora_id": each.digest, "pinned": each.pinned}
            for name, each in changes.loaded.items()
        }
        nodes = [{"id": node, "success": not error, "error_message": error} for node, error in results]
        body = {"success": not message, "error_message": message, "loaded_adapters": loaded, "nodes": nodes}
        return json_reply(body, status)

    return [web.post(LOAD, handler(load)), web.post(UNLOAD, handler(unload))]
