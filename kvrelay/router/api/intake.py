"""Takes a generation request in, if there is room for it, and sees it through to the last byte of its reply."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from multiprocessing.synchronize import Semaphore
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

_LONGEST_RID = 512
_REPLY_PREFIX = re.compile(r"\A(chat)?cmpl-")  # that the `id` of an OpenAI reply has before the request's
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
        self._running: dict[Job, tuple[str, ...]] = {}  # with each one's request id, and then its `rid` if any

    def handler(self, plan: Plan, error_format: ErrorFormat, file_as: str | None = None) -> Handler:
        """With `file_as`, the body is a form, and the JSON in its part `file` is that field."""

        async def handle(request: web.Request) -> web.StreamResponse:
            if self.requests >= self._max_requests or (self._places and not self._places.acquire(block=False)):
                raise RequestError(f"the router has its limit of {self._max_requests} requests under way", 429)
            self.requests += 1
            try:
                return await self._serve(request, *await self._read(request, plan, file_as), error_format)
            finally:
                self.requests -= 1
                if self._places:
                    self._places.release()

        self.handlers.add(handle)
        return handle

    def abort(self, rid: str | None) -> None:
        """With None, all. Only whole names count: by a short prefix, a client could end the requests of others."""
        request_id = rid and _REPLY_PREFIX.sub("", rid)
        for job, names in self._running.items():
            if rid is None or rid in names or request_id == names[0]:
                job.generation.abort(job.generation.choices)
            elif rid in job.rids:
                job.generation.abort(job.prompt_of(rid))

    async def _read(self, request: web.Request, plan: Plan, file_as: str | None) -> tuple[Job, tuple[str, ...]]:
        visit = request[VISIT]
        async with read_file(self.uploads, request, file_as) if file_as else self.uploads.read(request) as fields:
            visit.name(rid := fields.get("rid"))
            names = (visit.id, rid[:_LONGEST_RID]) if isinstance(rid, str) else (visit.id,)
            return await plan(fields, visit.id), names

    async def _serve(
        self, request: web.Request, job: Job, names: tuple[str, ...], error_format: ErrorFormat
    ) -> web.StreamResponse:
        self.visits.follow(request[VISIT], job.generation)
        self._running[job] = names
        try:
            async with job.generation:
                if job.events:
                    stream = EventStream(request, job.events, self._outbox)
                    return await stream.send(job.run, error_format, request[VISIT].fail)
                await job.run(Reader())
        finally:
            del self._running[job]
        return await whole_reply(request, await asyncio.to_thread(job.whole) if job.may_be_slow else job.whole())
