"""Takes a generation request in, if there is room for it, and sees it through to the last byte of its reply."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from multiprocessing.synchronize import Semaphore
from typing import Any

from aiohttp import web

from kvrelay.protocol.errors import RequestError
from kvrelay.router.api.replies import ErrorFormat, Handler, whole_reply
from kvrelay.router.api.streams import Events, EventStream, Outbox
from kvrelay.router.api.uploads import Uploads
from kvrelay.router.api.visits import VISIT, Visits
from kvrelay.router.generation import Generation, Reader


@dataclass(frozen=True, slots=True)
class Job:
    """A valid request, ready to start. It keeps nothing of the body, which may be far larger than what it asks."""

    generation: Generation
    events: Events | None  # if it is streamed
    whole: Callable[[], object]  # if it is not, the reply once all is generated


Plan = Callable[[dict[str, Any], str], Awaitable[Job]]  # a route's way of reading a body, given the request's id


class Intake:
    def __init__(self, max_requests: int, visits: Visits, places: Semaphore | None = None) -> None:
        """`places` counts the requests that several workers may still take between them."""
        self.requests, self.uploads, self.visits = 0, Uploads(), visits
        self._max_requests, self._outbox = max_requests, Outbox()
        self._places = places

    def handler(self, plan: Plan, error_format: ErrorFormat) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            if self.requests >= self._max_requests or (self._places and not self._places.acquire(block=False)):
                raise RequestError(f"the router has its limit of {self._max_requests} requests under way", 429)
            self.requests += 1
            try:
                job = await self._read(request, plan)
                self.visits.follow(request[VISIT], job.generation)
                async with job.generation:
                    if job.events:
                        stream = EventStream(request, job.events, self._outbox)
                        return await stream.send(job.generation, error_format, request[VISIT].fail)
                    await job.generation.run(Reader())
                return await whole_reply(request, job.whole())
            finally:
                self.requests -= 1
                if self._places:
                    self._places.release()

        return handle

    async def _read(self, request: web.Request, plan: Plan) -> Job:
        async with self.uploads.read(request) as fields:
            request[VISIT].name(fields.get("rid"))
            return await plan(fields, request[VISIT].id)
