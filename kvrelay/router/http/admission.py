"""Admission control, and the life of a generation request from its headers to the last byte of its response."""

import asyncio
import logging
from asyncio import CancelledError
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from http import HTTPStatus
from multiprocessing.synchronize import Semaphore
from time import monotonic
from typing import NamedTuple

from aiohttp import web
from msgspec import Struct

from kvrelay.net.redaction import redact_exception
from kvrelay.protocol.errors import RequestError
from kvrelay.router.generation.output_processor import Choice, Generation, OutputConsumer
from kvrelay.router.http.app import Route, RouteDoc
from kvrelay.router.http.bodies import BodyReader, Json, read_multipart_file
from kvrelay.router.http.responses import ErrorDialect, write_json_response
from kvrelay.router.http.sse import SseFormat, SseStream, WriteBatcher
from kvrelay.router.observability.metrics import RouterMetrics
from kvrelay.router.observability.request_log import CLIENT_LEFT, ID_HEADER, RequestContext
from kvrelay.router.request_batching import RequestBatcher
from kvrelay.router.tenants.limits import TenantLimits
from kvrelay.router.tenants.tenant import current_tenant, scoped

log = logging.getLogger(__name__)
log.addFilter(redact_exception)

REQUEST_CONTEXT = web.RequestKey("context", RequestContext)
_REQUEST_ID = web.RequestKey("id", str)  # outlives the context, as an error response does

_CLIENT_DISCONNECTED = RequestError("the client has left", CLIENT_LEFT)


MAX_EARLY_ABORTS = 4096

_NOT_SERVED = HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE
_LONGEST_RID = 512
_QUICKLY_PARSED = 2**12  # characters, in which finding tool calls takes some milliseconds at most

RequestObserver = Callable[[RequestContext], None]  # called as each request ends


class RequestTracker:
    """The one place where a generation request begins and ends, for metrics, logs and traces."""

    def __init__(self, metrics: RouterMetrics, observers: Sequence[RequestObserver] = ()) -> None:
        self._metrics, self._observers = metrics, [metrics.count, *observers]

    def track(self, request: web.Request) -> AbstractContextManager[None]:
        return _TrackedRequest(self, request)

    def begin(self, request: web.Request) -> None:
        context = request[REQUEST_CONTEXT] = RequestContext(request.method, request.path, request.headers)
        context.adopt_client_id()
        self._metrics.in_flight += 1

    def attach(self, context: RequestContext, generation: Generation) -> None:
        context.choices = generation.choices
        generation.start_timelines(context.began, self._metrics.ttft, self._metrics.itl)

    def end(self, request: web.Request, error: BaseException | None) -> None:
        context = request.pop(REQUEST_CONTEXT)  # an idle connection keeps its last request
        request[_REQUEST_ID] = context.id
        if error is None:
            if not (transport := request.transport) or transport.is_closing():
                context.fail(_CLIENT_DISCONNECTED)
        elif isinstance(error, RequestError):
            context.fail(error)
        elif isinstance(error, CancelledError | ConnectionError):
            context.fail(_CLIENT_DISCONNECTED)
        elif isinstance(error, Exception):
            context.fail(RequestError(type(error).__name__, HTTPStatus.INTERNAL_SERVER_ERROR))
            log.error("a request broke", exc_info=error, extra={"fields": {"request_id": context.id}})
        self._record(context)

    def _record(self, context: RequestContext) -> None:
        context.end()
        if tenant := current_tenant.get():
            context.tenant = tenant.name
        for observe in self._observers:
            try:
                observe(context)
            except Exception:  # neither the client nor the other observers should suffer
                log.exception("a request could not be recorded", extra={"fields": {"request_id": context.id}})
        context.headers = {}  # A dump keeps the context for a while, and the headers hold the API key.
        self._metrics.in_flight -= 1


class _TrackedRequest(Struct):
    tracker: RequestTracker
    request: web.Request

    def __enter__(self) -> None:
        self.tracker.begin(self.request)

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self.tracker.end(self.request, error)


async def add_id_header(request: web.Request, response: web.StreamResponse) -> None:
    if request_id := context.id if (context := request.get(REQUEST_CONTEXT)) else request.get(_REQUEST_ID):
        response.headers[ID_HEADER] = request_id


class PreparedRequest(Struct, frozen=True, eq=False):
    """A validated request, ready to run. It holds no more of the body than it must, as that may be far larger."""

    generation: Generation
    events: SseFormat | None  # None unless the response is streamed
    full_response: Callable[[], object]  # builds the response of a request that is not streamed
    rids: Sequence[str] = ()  # of the choices, if they have their own
    finalize: Callable[[], Awaitable[None]] | None = None  # runs before the response ends, as to save a session's turn
    is_plain: bool = True  # `full_response` does not parse tool calls or reasoning
    held_bytes: int = 0  # of the body that it does hold, which go on counting against the budget for bodies

    @property
    def may_be_slow(self) -> bool:
        """Whether `full_response` may take so long that it belongs on a thread."""
        choices = self.generation.choices
        if not self.is_plain and sum(choice.text_length for choice in choices) > _QUICKLY_PARSED:
            return True
        return any(choice.aux_outputs for choice in choices)

    async def run(self, consumer: OutputConsumer) -> None:
        await self.generation.run(consumer)
        if self.finalize:
            await self.finalize()

    def choices_of(self, rid: str) -> list[Choice]:
        """Returns all choices of the prompts that have a choice with this `rid`."""
        choices = self.generation.choices
        starts = {at - choices[at].sample_index for at, name in enumerate(self.rids) if name == rid}
        return [choice for start in starts for choice in choices[start : start + choices[start].num_samples]]


# A route's function from a body and a request id to a runnable request.
PrepareRequest = Callable[[Json, str], Awaitable[PreparedRequest]]


class _RequestIds(NamedTuple):
    """The ids by which a whole request can be aborted. They, and those of its choices, count only behind `scope`."""

    scope: str  # as from `scoped`
    ids: tuple[str, ...]


class Admission:
    """Admission control: enforces `--max-requests`, runs each admitted request to its last byte, and applies aborts."""

    def __init__(
        self,
        max_requests: int,
        tracker: RequestTracker,
        shared_slots: Semaphore | None = None,
        limits: TenantLimits | None = None,
    ) -> None:
        """`shared_slots` counts the requests that the workers of one router may still admit between them."""
        self.requests, self.body_reader, self.tracker = 0, BodyReader(), tracker
        self._max_requests = max_requests
        self._request_batcher, self._write_batcher = RequestBatcher(), WriteBatcher()
        self._shared_slots, self._limits = shared_slots, limits
        self._running: dict[PreparedRequest, _RequestIds] = {}
        # when each id was aborted that no running request had
        self._early_aborts: OrderedDict[str, float] = OrderedDict()
        self._all_aborted_at: dict[str, float] = {}  # by model

    def route(
        self,
        methods: str,
        path: str,
        prepare: PrepareRequest,
        doc: RouteDoc,
        *,
        errors: ErrorDialect,
        file_as: str | None = None,
    ) -> Route:
        """Declares a route that generates. With `file_as`, the body is a form, whose part `file` is that field."""

        async def handle(request: web.Request) -> web.StreamResponse:
            """Takes a slot only once the body has arrived, so that slow senders keep nobody out."""
            await self._request_batcher.wait_for_turn()
            if not self._free_slots():
                raise self._too_many_requests()
            context, has_slot, tenant, quota = request[REQUEST_CONTEXT], False, current_tenant.get(), None
            try:
                reader = self.body_reader
                async with read_multipart_file(reader, request, file_as) if file_as else reader.read(request) as body:
                    if rid := body.get("rid"):
                        context.adopt_client_id(rid)
                    self._take_slot()
                    has_slot = True
                    if tenant and self._limits:
                        quota = self._limits.admit(tenant, self._free_slots() + 1)
                    ids = _request_ids(context.id, rid)
                    prepared = await prepare(body, context.id)
                del body, rid  # they may be far larger than the prepared request
                with reader.reserving() as reserve:
                    reserve(prepared.held_bytes)
                    if quota:
                        quota.count_prompts(prepared.generation.choices)
                    return await self._serve(request, context, prepared, ids)
            except RequestError as error:
                if quota and error.status in _NOT_SERVED:
                    quota.refund()
                raise
            finally:
                if quota:
                    quota.release()
                if has_slot:
                    self._release_slot()

        return Route(methods, path, handle, doc, errors=errors, track=self.tracker.track)

    def abort(self, rid: str | None, model: str) -> None:
        """Aborts a request by its scoped id, or with None all of the model's.

        A shared id aborts nothing, as the requests may be different clients'.
        """
        found = self.find(rid)
        is_shared = rid is not None and len(found) > 1
        for prepared, choices in found.items():
            if prepared.generation.model == model and not is_shared:
                prepared.generation.abort(choices)
        if rid is None:
            self._all_aborted_at[model] = monotonic()
        elif not found:
            self._early_aborts[rid] = monotonic()
            self._early_aborts.move_to_end(rid)
            if len(self._early_aborts) > MAX_EARLY_ABORTS:
                self._early_aborts.popitem(last=False)

    def find(self, rid: str | None) -> dict[PreparedRequest, list[Choice]]:
        """Returns the running requests that have this id, each with the choices that the id refers to."""
        return {
            prepared: choices
            for prepared, ids in self._running.items()
            if (choices := _matching_choices(prepared, ids, rid))
        }

    def _free_slots(self) -> int:
        return self._shared_slots.get_value() if self._shared_slots else self._max_requests - self.requests

    def _take_slot(self) -> None:
        if self.requests >= self._max_requests or (self._shared_slots and not self._shared_slots.acquire(block=False)):
            raise self._too_many_requests()
        self.requests += 1

    def _release_slot(self) -> None:
        self.requests -= 1
        if self._shared_slots:
            self._shared_slots.release()

    def _too_many_requests(self) -> RequestError:
        return RequestError(
            f"the router has its limit of {self._max_requests} requests under way", HTTPStatus.TOO_MANY_REQUESTS
        )

    def _apply_early_aborts(self, prepared: PreparedRequest, ids: _RequestIds, began: float) -> None:
        """Applies the aborts that arrived after the request's headers, while its body was read or tokenized."""
        if self._all_aborted_at.get(prepared.generation.model, 0.0) > began:
            prepared.generation.abort(prepared.generation.choices)
        for rid in (ids.scope + each for each in (*ids.ids, *prepared.rids)):
            if self._early_aborts.pop(rid, 0.0) > began:
                prepared.generation.abort(_matching_choices(prepared, ids, rid))

    async def _serve(
        self, request: web.Request, context: RequestContext, prepared: PreparedRequest, ids: _RequestIds
    ) -> web.StreamResponse:
        self.tracker.attach(context, prepared.generation)
        self._running[prepared] = ids
        try:
            if self._early_aborts or self._all_aborted_at:
                self._apply_early_aborts(prepared, ids, context.began)
            async with prepared.generation:
                if prepared.events:
                    stream = SseStream(request, prepared.events, self._write_batcher)
                    return await stream.send(prepared.run, context.fail)
                await prepared.run(OutputConsumer())
        finally:
            del self._running[prepared]
        body = await asyncio.to_thread(prepared.full_response) if prepared.may_be_slow else prepared.full_response()
        return await write_json_response(request, body)


def _request_ids(request_id: str, rid: object) -> _RequestIds:
    """Returns a request's ids: its own, those that responses derive from it, and the body's `rid`."""
    ids = request_id, f"cmpl-{request_id}", f"chatcmpl-{request_id}", f"msg_{request_id}"
    return _RequestIds(scoped(""), (*ids, rid[:_LONGEST_RID]) if isinstance(rid, str) else ids)


def _matching_choices(prepared: PreparedRequest, ids: _RequestIds, rid: str | None) -> list[Choice]:
    """Matches whole ids only: with a short prefix, a client could abort other clients' requests."""
    if rid is None:
        return prepared.generation.choices
    if not rid.startswith(ids.scope):
        return []
    if (rid := rid.removeprefix(ids.scope)) in ids.ids:
        return prepared.generation.choices
    return prepared.choices_of(rid) if rid in prepared.rids else []
