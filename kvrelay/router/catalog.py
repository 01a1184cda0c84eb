"""`ModelCatalog`: a router's models by name, and the choice of the one that serves a request."""

from collections.abc import Awaitable, Iterable
from contextlib import suppress
from dataclasses import replace
from http import HTTPStatus

from aiohttp import web

from kvrelay.checkpoint.lora import base_model_names
from kvrelay.protocol.errors import MalformedRequest, RequestError
from kvrelay.router.http.admission import REQUEST_CONTEXT
from kvrelay.router.http.app import Auth, Route
from kvrelay.router.http.bodies import MODEL, BodyReader
from kvrelay.router.http.responses import UnknownModel
from kvrelay.router.http.shared_fields import CLAUDE_MODEL, OPENAI_MODEL, resolve_model_name, served_adapters
from kvrelay.router.openai.responses.store import ResponseReplicas, id_prefix
from kvrelay.router.served_model import ServedModel
from kvrelay.router.tenants.tenant import current_tenant

LOADING = "it is being loaded"


class ModelCatalog:
    """The router's own model and the named ones. To a tenant, a model that it may not use does not exist."""

    def __init__(self, own: ServedModel, reader: BodyReader) -> None:
        self.own, self._reader = own, reader
        # `ModelDiscovery` keeps these three.
        self.named: dict[str, ServedModel] = {}  # one that has the name of `own` takes its place
        self.pending: dict[str, str] = {}  # why each is not served yet: `LOADING`, or an error for the operator
        self.retiring: set[ServedModel] = set()  # they only finish their requests

    @property
    def running(self) -> list[ServedModel]:
        """All models, whoever may use them."""
        return [self.own, *self.named.values()]

    def listed(self) -> list[ServedModel]:
        """The models that the current client is offered: those that have nodes, or else the router's own."""
        models = {model.name: model for model in self.running}.values()
        offered = [model for model in models if model.registry.members] or [self.own]
        return sorted((model for model in offered if _may_use(model.name)), key=self._listing_order)

    def names_of(self, model: ServedModel) -> list[str]:
        """The names under which a model and its adapters are listed."""
        prefix = "" if model.name == self._default_name() else f"{model.name}:"
        return [model.name, *(prefix + adapter for adapter in served_adapters(model.processor))]

    def for_client(self, asked: str | None) -> ServedModel:
        """The model for `NAME` or `NAME:ADAPTER`. Without a name, and for its other names, it is the default model."""
        if not asked:
            return self._get(self._default_name())
        for name in (asked, asked.rpartition(":")[0]):
            if self._exists(name):
                return self._get(name)
        if self._exists(self._default_name()):
            default = self._get(self._default_name())
            if CLAUDE_MODEL.match(asked) or OPENAI_MODEL.match(asked):  # the route decides whether it takes these
                return default
            if default in self.listed():
                with suppress(UnknownModel):
                    resolve_model_name(default.processor, asked)
                    return default
        raise self._unknown(asked)

    def for_operator(self, asked: str | None) -> ServedModel:
        """The model that an admin command acts on. No adapter's name stands for it."""
        if asked is None or (asked in base_model_names(self.own.name) and not self._exists(asked)):
            asked = self.own.name
        return self._get(asked)

    def named_in_query(self, request: web.Request) -> list[ServedModel]:
        """For a route that is about the whole cluster: all models, unless the query names one."""
        return [self.for_operator(request.query[MODEL])] if MODEL in request.query else self.running

    def replicas_of(self, response_id: str) -> ResponseReplicas:
        """Where a response is stored. Its id tells, as the routes that read it name no model."""
        for name in (*self.named, *self.pending):
            if response_id.startswith(id_prefix(name)):
                return self._loaded(name).responses
        return self.own.responses

    def dispatching(self, routes: Iterable[Route]) -> list[Route]:
        """Turns the routes of one model into those of the router, which pass each request to its own model's."""
        return [self._dispatching(route) for route in routes]

    def _dispatching(self, route: Route) -> Route:
        is_admin, name, own_handler = route.auth is Auth.ADMIN_KEY, route.name, route.handler

        async def for_admin(request: web.Request) -> web.StreamResponse:
            asked = request.query.get(MODEL)
            if not request.body_exists or request.content_type == route.raw_media_type:
                return await self.for_operator(asked).handlers[name](request)
            async with BodyReader().peek(request, MODEL, removes=True) as in_body:
                if in_body is not None and asked not in (None, in_body):
                    raise RequestError("`model` is in the query and in the body, and they differ")
                return await self.for_operator(asked if in_body is None else _as_name(in_body)).handlers[name](request)

        def for_client(request: web.Request) -> Awaitable[web.StreamResponse]:
            if not route.doc.bodies:
                return serve(request, request.query.get(MODEL))
            if not (self.named or self.pending or current_tenant.get()):  # then the handler checks the name itself
                return own_handler(request)
            return serve_by_body(request)

        async def serve_by_body(request: web.Request) -> web.StreamResponse:
            async with self._reader.peek(request, MODEL) as asked:
                return await serve(request, None if asked is None else _as_name(asked))

        async def serve(request: web.Request, asked: str | None) -> web.StreamResponse:
            model = self.for_client(asked)
            if REQUEST_CONTEXT in request and (self.named or current_tenant.get()):
                request[REQUEST_CONTEXT].model = model.name
            return await model.handlers[name](request)

        if is_admin or not route.doc.bodies:
            route = replace(route, doc=replace(route.doc, query=[*route.doc.query, MODEL]))
        return replace(route, handler=for_admin if is_admin else for_client)

    def _default_name(self) -> str:
        tenant = current_tenant.get()
        return tenant.models[0] if tenant and tenant.models else self.own.name

    def _listing_order(self, model: ServedModel) -> tuple[bool, str]:
        """Many clients take the first model that is listed."""
        return model.name != self._default_name(), model.name

    def _exists(self, name: str) -> bool:
        return name in self.named or name in self.pending or name == self.own.name

    def _get(self, name: str) -> ServedModel:
        if not (self._exists(name) and _may_use(name)):
            raise self._unknown(name)
        return self._loaded(name)

    def _loaded(self, name: str) -> ServedModel:
        if name in self.pending and name not in self.named:
            why = LOADING if self.pending[name] == LOADING else "it cannot be loaded, and /cluster says why"
            raise RequestError(f"the model {name!r} is not served yet: {why}", HTTPStatus.SERVICE_UNAVAILABLE)
        return self.named.get(name, self.own)

    def _unknown(self, asked: str) -> UnknownModel:
        return UnknownModel(asked, *(model.name for model in self.listed()))


def _may_use(model: str) -> bool:
    tenant = current_tenant.get()
    return tenant is None or tenant.may_use(model)


def _as_name(value: object) -> str:
    if not isinstance(value, str):
        raise MalformedRequest("`model` is the name of a model, as a string")
    return value
