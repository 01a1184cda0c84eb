"""Takes a generation request in, if there is room for it, and sees it through to the last byte of its reply."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from multiprocessing.synchronize import Semaphore
from time import monotonic
from typing import Any

from aiohttp import web

from kvrelay.protocol.errors import RequestError
from kvrelay.router.api.errors import ErrorFormat
from kvrelay.router.api.forms import read_file
from kvrelay.router.api.replies import Handler, whole_reply
from kvrelay.router.api.streams import Events, EventStream, Outbox
from kvrelay.router.api.uploads import Uploads
from kvrelay.router.api.visits import VISIT, Visits
from kvrelay.router.requests.choice import Choice
from kvrelay.router.requests.generation import Generation, Reader

MAX_EARLY_ABORTS = 4096

_LONGEST_RID = 512
_QUICKLY_PARSED = 2**12  # characters, in which finding tool calls takes some milliseconds at most


@dataclass(frozen=True, slots=True, eq=False)
class Job:
    """A validated request, ready to run. It holds no part of the body, which may be far larger."""

    generation: Generation
    events: Events | None  # None unless the response is streamed
    whole: Callable[[], object]  # builds the response of a request that is not streamed
    rids: Sequence[str] = ()  # of the choices, if they have their own
    keep: Callable[[], Awaitable[None]] | None = None  # runs before the response ends, as to save a session's turn
    is_plain: bool = True  # `full_response` does not parse tool calls or reasoning

    @property
    def may_be_slow(self) -> bool:
        """Whether `full_response` may take so long that it belongs on a thread."""
        choices = self.generation.choices
        if not self.is_plain and sum(choice.characters for choice in choices) > _QUICKLY_PARSED:
            return True
        return any(choice.readings for choice in choices)

    async def run(self, reader: Reader) -> None:
        await self.generation.run(reader)
        if self.keep:
            await self.keep()

    def prompt_of(self, rid: str) -> list[Choice]:
        """Returns all choices of the prompts that have a choice with this `rid`."""
        choices = self.generation.choices
        starts = {at - choices[at].sample for at, name in enumerate(self.rids) if name == rid}
        return [choice for start in starts for choice in choices[start : start + choices[start].samples]]


# A route's function from a body and a request id to a runnable request.
Plan = Callable[[dict[str, Any], str], Awaitable[Job]]


class Intake:
    """Admission control: enforces `--max-requests`, runs each admitted request to its last byte, and applies aborts."""

    def __init__(self, max_requests: int, visits: Visits, shared_slots: Semaphore | None = None) -> None:
        """`shared_slots` counts the requests that the workers of one router may still admit between them."""
        self.requests, self.uploads, self.visits = 0, Uploads(), visits
        self._max_requests, self._batcher = max_requests, Outbox()
        self._shared_slots = shared_slots
        self.handlers: set[Handler] = set()  # of the routes that generate, whose requests are counted and logged
        self._running: dict[Job, tuple[str, ...]] = {}  # with the ids of each whole request
        # when each id was aborted that no running request had
        self._early_aborts: OrderedDict[str, float] = OrderedDict()
        self._all_aborted_at = 0.0

    def handler(self, prepare: Plan, error_format: ErrorFormat, file_as: str | None = None) -> Handler:
        """With `file_as`, the body is a form, and the JSON in its part `file` is that field."""

        async def handle(request: web.Request) -> web.StreamResponse:
            """Takes a slot only once the body has arrived, so that slow senders keep nobody out."""
            if self.requests >= self._max_requests or (self._shared_slots and not self._shared_slots.get_value()):
                raise self._too_many_requests()
            has_slot = False
            try:
                async with read_file(self.uploads, request, file_as) if file_as else self.uploads.read(request) as body:
                    request[VISIT].name(rid := body.get("rid"))
                    self._take_slot()
                    has_slot, request_id = True, request[VISIT].id
                    ids = _request_ids(request_id, rid)
                    prepared = await prepare(body, request_id)
                del body, rid  # they may be far larger than the prepared request
                return await self._serve(request, prepared, ids, error_format)
            finally:
                if has_slot:
                    self._release_slot()

        self.handlers.add(handle)
        return handle

    def abort(self, rid: str | None) -> None:
        """Aborts a request, or with None all. A shared id aborts nothing, as the requests may be different clients'."""
        found = self.named(rid)
        if rid is None or len(found) == 1:
            for prepared, choices in found.items():
                prepared.generation.abort(choices)
        if rid is None:
            self._all_aborted_at = monotonic()
        elif not found:
            self._early_aborts[rid] = monotonic()
            self._early_aborts.move_to_end(rid)
            if len(self._early_aborts) > MAX_EARLY_ABORTS:
                self._early_aborts.popitem(last=False)

    def named(self, rid: str | None) -> dict[Job, list[Choice]]:
        """Returns the running requests that have this id, each with the choices that the id refers to."""
        return {
            prepared: choices
            for prepared, ids in self._running.items()
            if (choices := _matching_choices(prepared, ids, rid))
        }

    def _take_slot(self) -> None:
        if self.requests >= self._max_requests or (self._shared_slots and not self._shared_slots.acquire(block=False)):
            raise self._too_many_requests()
        self.requests += 1

    def _release_slot(self) -> None:
        self.requests -= 1
        if self._shared_slots:
            self._shared_slots.release()

    def _too_many_requests(self) -> RequestError:
        return RequestError(f"the router has its limit of {self._max_requests} requests under way", 429)

    def _apply_early_aborts(self, prepared: Job, ids: tuple[str, ...], began: float) -> None:
        """Applies the aborts that arrived after the request's headers, while its body was read or tokenized."""
        if self._all_aborted_at > began:
            prepared.generation.abort(prepared.generation.choices)
        for rid in (*ids, *prepared.rids):
            if self._early_aborts.pop(rid, 0.0) > began:
                prepared.generation.abort(_matching_choices(prepared, ids, rid))

    async def _serve(
        self, request: web.Request, prepared: Job, ids: tuple[str, ...], error_format: ErrorFormat
    ) -> web.StreamResponse:
        self.visits.follow(request[VISIT], prepared.generation)
        self._running[prepared] = ids
        try:
            if self._early_aborts or self._all_aborted_at:
                self._apply_early_aborts(prepared, ids, request[VISIT].began)
            async with prepared.generation:
                if prepared.events:
                    stream = EventStream(request, prepared.events, self._batcher)
                    return await stream.send(prepared.run, error_format, request[VISIT].fail)
                await prepared.run(Reader())
        finally:
            del self._running[prepared]
        return await whole_reply(
            request, await asyncio.to_thread(prepared.whole) if prepared.may_be_slow else prepared.whole()
        )


def _request_ids(request_id: str, rid: object) -> tuple[str, ...]:
    """Returns a request's ids: its own, the two that OpenAI responses derive from it, and the body's `rid`."""
    ids = request_id, f"cmpl-{request_id}", f"chatcmpl-{request_id}"
    return (*ids, rid[:_LONGEST_RID]) if isinstance(rid, str) else ids


def _matching_choices(prepared: Job, ids: tuple[str, ...], rid: str | None) -> list[Choice]:
    """Matches whole ids only: with a short prefix, a client could abort other clients' requests."""
    if rid is None or rid in ids:
        return prepared.generation.choices
    return prepared.prompt_of(rid) if rid in prepared.rids else []
