"""`/abort_request`: a client may abort a request of its own whose id it knows. Only the operator may abort all."""

from http import HTTPStatus
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from kvrelay.protocol.errors import RequestError
from kvrelay.router.catalog import ModelCatalog
from kvrelay.router.http import bodies
from kvrelay.router.http.admission import Admission
from kvrelay.router.http.app import Auth, Authorizer, Route, RouteDoc
from kvrelay.router.http.responses import native_error
from kvrelay.router.tenants.tenant import scoped


class AbortRequest(Struct):
    rid: Annotated[str, Meta(max_length=512)] = ""
    abort_all: bool = False
    model: str | None = None  # limits `abort_all`


def route(catalog: ModelCatalog, admission: Admission, authorizer: Authorizer) -> Route:
    async def abort(request: web.Request) -> web.Response:
        async with admission.body_reader.read(request) as fields:
            body = bodies.parse(fields, AbortRequest, {})
        models = catalog.running
        if body.abort_all:
            authorizer.check_admin(request, "`abort_all`")
            models = catalog.named_in_query(request) if body.model is None else [catalog.for_operator(body.model)]
        elif not body.rid:
            raise RequestError("`rid` or `abort_all` is needed")
        elif (count := len(admission.find(scoped(body.rid)))) > 1:
            raise RequestError(
                f"{count} requests have this `rid`, so none is aborted; hang up to end your own", HTTPStatus.CONFLICT
            )
        for model in models:
            model.node_rpc.abort_everywhere(None if body.abort_all else scoped(body.rid))
        return web.Response()

    doc = RouteDoc("End a request, or with the admin key all of them", [AbortRequest], response=None)
    return Route("POST", "/abort_request", abort, doc, errors=native_error, auth=Auth.EITHER_KEY, is_rate_limited=False)
