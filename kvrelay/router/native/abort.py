"""`/abort_request`. A client may abort a request whose id it knows; only the operator may abort all requests."""

from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from kvrelay.protocol.errors import RequestError
from kvrelay.router.http import bodies
from kvrelay.router.http.admission import Admission
from kvrelay.router.http.routes import AdminAuth, check_either_key
from kvrelay.router.node_rpc import NodeRpcClient

PATH = "/abort_request"


class AbortRequest(Struct):
    rid: Annotated[str, Meta(max_length=512)] = ""
    abort_all: bool = False


def routes(node_rpc: NodeRpcClient, admission: Admission, api_key: str | None, admin: AdminAuth) -> list[web.RouteDef]:
    async def abort(request: web.Request) -> web.Response:
        check_either_key(request, api_key, admin)
        async with admission.body_reader.read(request) as fields:
            body = bodies.parse(fields, AbortRequest, {})
        if body.abort_all:
            admin.check(request, "`abort_all`")
        elif not body.rid:
            raise RequestError("`rid` or `abort_all` is needed")
        elif (count := len(admission.find(body.rid))) > 1:
            raise RequestError(f"{count} requests have this `rid`, so none is aborted; hang up to end your own", 409)
        node_rpc.abort_everywhere(None if body.abort_all else body.rid)
        return web.Response()

    return [web.post(PATH, abort)]
