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
    """A valid request, ready to start. It keeps nothing of the body, which may be far larger than what it asks."""

    generation: Generation
    events: Events | None  # if it is streamed
    whole: Callable[[], object]  # if it is not, the reply once all is generated
    rids: Sequence[str] = ()  # of the choices, if they have their own
    keep: Callable[[], Awaitable[None]] | None = None  # a last step, such as saving a turn, before the reply ends
    is_plain: bool = True  # `whole` does not search the text for tool calls or reasoning

    @property
    def may_be_slow(self) -> bool:
        """Whether `whole` may take so long that it belongs on a thread."""
        choices = self.generation.choices
        if not self.is_plain and sum(choice.characters for choice in choices) > _QUICKLY_PARSED:
            return True
        return any(choice.readings for choice in choices)

    async def run(self, reader: Reader) -> None:
        await self.generation.run(reader)
        if self.keep:
            await self.keep()

    def prompt_of(self, rid: str) -> list[Choice]:
        """The choices of the prompts that have a choice of this name."""
        choices = self.generation.choices
        starts = {at - choices[at].sample for at, name in enumerate(self.rids) if name == rid}
        return [choice for start in starts for choice in choices[start : start + choices[start].samples]]


Plan = Callable[[dict[str, Any], str], Awaitable[Job]]  # a route's way of reading a body, given the request's id


class Intake:
    def __init__(self, max_requests: int, visits: Visits, places: Semaphore | None = None) -> None:
        """`places` counts the requests that several workers may still take between them."""
        self.requests, self.uploads, self.visits = 0, Uploads(), visits
        self._max_requests, self._outbox = max_requests, Outbox()
        self._places = places
        self.handlers: set[Handler] = set()  # of the routes that generate, whose requests are counted and logged
        self._running: dict[Job, tuple[str, ...]] = {}  # with the ids that name all of each
        self._early_aborts: OrderedDict[str, float] = OrderedDict()  # when each id was aborted that nothing had yet
        self._all_aborted_at = 0.0

    def handler(self, plan: Plan, error_format: ErrorFormat, file_as: str | None = None) -> Handler:
        """With `file_as`, the body is a form, and the JSON in its part `file` is that field."""

        async def handle(request: web.Request) -> web.StreamResponse:
            """A request takes its place only once its body is there, so that slow senders keep nobody out."""
            if self.requests >= self._max_requests or (self._places and not self._places.get_value()):
                raise self._full()
            has_place = False
            try:
                async with read_file(self.uploads, request, file_as) if file_as else self.uploads.read(request) as body:
                    request[VISIT].name(rid := body.get("rid"))
                    self._take_place()
                    has_place, request_id = True, request[VISIT].id
                    names = _names(request_id, rid)
                    job = await plan(body, request_id)
                del body, rid  # they may be far larger than the job
                return await self._serve(request, job, names, error_format)
            finally:
                if has_place:
                    self._release_place()

        self.handlers.add(handle)
        return handle

    def abort(self, rid: str | None) -> None:
        """With None, all. An id that several requests share aborts none, as they may be different clients'."""
        found = self.named(rid)
        if rid is None or len(found) == 1:
            for job, choices in found.items():
                job.generation.abort(choices)
        if rid is None:
            self._all_aborted_at = monotonic()
        elif not found:
            self._early_aborts[rid] = monotonic()
            self._early_aborts.move_to_end(rid)
            if len(self._early_aborts) > MAX_EARLY_ABORTS:
                self._early_aborts.popitem(last=False)

    def named(self, rid: str | None) -> dict[Job, list[Choice]]:
        """The running requests that have this id, each with the choices that it names."""
        return {job: choices for job, names in self._running.items() if (choices := _named(job, names, rid))}

    def _take_place(self) -> None:
        if self.requests >= self._max_requests or (self._places and not self._places.acquire(block=False)):
            raise self._full()
        self.requests += 1

    def _release_place(self) -> None:
        self.requests -= 1
        if self._places:
            self._places.release()

    def _full(self) -> RequestError:
        return RequestError(f"the router has its limit of {self._max_requests} requests under way", 429)

    def _apply_early_aborts(self, job: Job, names: tuple[str, ...], began: float) -> None:
        """Applies the aborts that came after the request's head, while it was read or tokenized."""
        if self._all_aborted_at > began:
            job.generation.abort(job.generation.choices)
        for rid in (*names, *job.rids):
            if self._early_aborts.pop(rid, 0.0) > began:
                job.generation.abort(_named(job, names, rid))

    async def _serve(
        self, request: web.Request, job: Job, names: tuple[str, ...], error_format: ErrorFormat
    ) -> web.StreamResponse:
        self.visits.follow(request[VISIT], job.generation)
        self._running[job] = names
        try:
            if self._early_aborts or self._all_aborted_at:
                self._apply_early_aborts(job, names, request[VISIT].began)
            async with job.generation:
                if job.events:
                    stream = EventStream(request, job.events, self._outbox)
                    return await stream.send(job.run, error_format, request[VISIT].fail)
                await job.run(Reader())
        finally:
            del self._running[job]
        return await whole_reply(request, await asyncio.to_thread(job.whole) if job.may_be_slow else job.whole())


def _names(request_id: str, rid: object) -> tuple[str, ...]:
    """The ids of a whole request: its own, those that OpenAI's replies make of it, and the body's `rid`."""
    names = request_id, f"cmpl-{request_id}", f"chatcmpl-{request_id}"
    return (*names, rid[:_LONGEST_RID]) if isinstance(rid, str) else names


def _named(job: Job, names: tuple[str, ...], rid: str | None) -> list[Choice]:
    """Only whole names count: by a short prefix, a client could end the requests of others."""
    if rid is None or rid in names:
        return job.generation.choices
    return job.prompt_of(rid) if rid in job.rids else []
