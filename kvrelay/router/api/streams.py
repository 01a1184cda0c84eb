"""Writes a reply as server-sent events."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from aiohttp import hdrs, web

from kvrelay.protocol.errors import RequestError
from kvrelay.router.api.replies import ErrorFormat
from kvrelay.router.choice import Choice
from kvrelay.router.generation import Generation, Reader

_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
_FRAMING = len(b"data: \n\n")

_encode = msgspec.json.Encoder().encode


@dataclass(frozen=True, slots=True)
class Events:
    """A route's way of streaming."""

    of_step: Callable[[Choice, str], object | None]  # given the text that the choice has gained; None sends nothing
    at_end: Callable[[], Iterable[object]] = tuple


class EventStream(Reader):
    """The headers wait for the first event, so that a failure before it still gets its HTTP status."""

    def __init__(self, request: web.Request, events: Events) -> None:
        self.is_ready = False
        self._request, self._response = request, web.StreamResponse(headers=_HEADERS)
        self._protocol, self._of_step, self._at_end = request.protocol, events.of_step, events.at_end
        self._held: bytes | None = None  # an event that came while it was not ready

    async def send(
        self, generation: Generation, error_format: ErrorFormat, on_error_event: Callable[[RequestError], None]
    ) -> web.StreamResponse:
        with suppress(ConnectionError):  # the client has left
            try:
                await generation.run(self)
                last = self._at_end()
            except RequestError as error:
                if not self._response.prepared:
                    raise
                on_error_event(error)
                last = [error_format(error)]
            await self._response.write_eof(b"".join(map(_event, [*map(_encode, last), b"[DONE]"])))
        return self._response

    def take(self, choice: Choice, text: str) -> None:
        if (event := self._of_step(choice, text)) is None:
            return
        data, transport = _encode(event), self._protocol.transport
        if self.is_ready and transport and not transport.is_closing():
            # One HTTP chunk. aiohttp can write it only from a task.
            transport.write(b"%x\r\ndata: %b\n\n\r\n" % (len(data) + _FRAMING, data))
            self.is_ready = not self._protocol.writing_paused
        else:
            self._held, self.is_ready = data, False

    async def catch_up(self) -> None:
        if self._held:
            await self._response.prepare(self._request)
            await self._response.write(_event(self._held))
            self._held = None
        if self._response.prepared:
            await self._request.writer.drain()
            self.is_ready = hdrs.TRANSFER_ENCODING in self._response.headers  # HTTP/1.0 has no chunks


def _event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data
