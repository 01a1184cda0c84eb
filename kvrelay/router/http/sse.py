"""Streams a response as server-sent events (SSE), and paces the events."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from aiohttp import HttpVersion11, hdrs, web
from msgspec import Struct

from kvrelay.protocol.errors import RequestError
from kvrelay.router.generation.output_processor import Choice, OutputConsumer
from kvrelay.router.http.bodies import Json
from kvrelay.router.http.responses import ErrorDialect, encode
from kvrelay.router.request_batching import yield_to_batch

FREE_BYTES = 2**20  # The start of a cumulative stream, in which every step gets an event.
BYTES_PER_TOKEN = 2**10  # After that, the stream may take this much per token, besides the repetitions.
REPETITIONS = 8  # How often each token's text, id and logprobs may be repeated.
PING_SECONDS = 15.0  # well within the read timeouts of proxies and clients

_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
_DATA_EVENT = b"data: %b\n\n"
_FEW_TOKENS = 16


StepEncoder = Callable[[Choice, str], bytes | None]
_Run = Callable[[OutputConsumer], Awaitable[None]]


def with_stream_interval(encode_step: StepEncoder, choices: list[Choice]) -> StepEncoder:
    """Merges steps into one event per `stream_interval` tokens. A choice's first and last tokens never wait."""
    if all(choice.stream_interval == 1 for choice in choices):
        return encode_step
    waiting: dict[Choice, list[str]] = {choice: [] for choice in choices}
    due = dict.fromkeys(choices, 0)  # in tokens

    def encode_steps(choice: Choice, text: str) -> bytes | None:
        waiting[choice].append(text)
        if len(choice.tokens) < due[choice] and not choice.finish:
            return None
        text, waiting[choice], due[choice] = "".join(waiting[choice]), [], len(choice.tokens) + choice.stream_interval
        return encode_step(choice, text)

    return encode_steps


class CumulativePacer:
    """Spaces out the events of a cumulative stream, so that the stream's size is linear in the output's.

    After an event, a choice waits for enough tokens to pay for that event's bytes. It waits at most until its output
    has doubled, as an event may be large only because of the prompt's logprobs.
    """

    def __init__(self, encode_cumulative: Callable[[Choice], bytes]) -> None:
        self._encode_cumulative, self._sent_bytes = encode_cumulative, 0
        self._first: dict[Choice, tuple[int, int]] = {}  # the tokens and bytes of each choice's first event
        self._last: dict[Choice, tuple[int, int]] = {}  # the tokens of its last event, and at which the next is due

    def is_due(self, choice: Choice) -> bool:
        """A choice's first and last steps are always due."""
        return choice not in self._last or len(choice.tokens) >= self._last[choice][1] or bool(choice.finish)

    def event(self, choice: Choice, _text: str) -> bytes:
        event, tokens, gap = self._encode_cumulative(choice), len(choice.tokens), 0
        first_tokens, first_bytes = self._first.setdefault(choice, (tokens, len(event)))
        self._sent_bytes += len(event)
        if self._sent_bytes > FREE_BYTES:
            growth = max(0, len(event) - first_bytes) // max(1, tokens - first_tokens)  # in bytes per token
            gap = min(tokens, len(event) // (BYTES_PER_TOKEN + REPETITIONS * growth))
        self._last[choice] = tokens, tokens + max(gap, choice.stream_interval)
        return event

    def unsent(self) -> list[Choice]:
        """The choices that have tokens which no event has shown yet."""
        return [choice for choice, (tokens, _) in self._last.items() if len(choice.tokens) > tokens]


class SseFormat(Struct, frozen=True, kw_only=True):
    """How a route encodes its stream. Each function returns whole events, with their framing."""

    encode_step: StepEncoder  # given the text that the choice has gained
    encode_end: Callable[[], bytes]
    encode_error: Callable[[RequestError], bytes]  # ends a stream that has begun, in place of `encode_end`
    pacer: CumulativePacer | None = None  # says which steps get no event
    encode_ping: Callable[[], bytes] | None = None  # sent every `PING_SECONDS`, also before the first step


def data_events(
    encode_json: StepEncoder,
    errors: ErrorDialect,
    *,
    final_events: Callable[[], Iterable[bytes]] = tuple,
    pacer: CumulativePacer | None = None,
) -> SseFormat:
    """The stream of the chat, completions and native APIs: an unnamed JSON event for each step, and then `[DONE]`."""

    def encode_step(choice: Choice, text: str) -> bytes | None:
        return None if (event := encode_json(choice, text)) is None else _DATA_EVENT % event

    return SseFormat(
        encode_step=encode_step,
        encode_end=lambda: _with_done(final_events()),
        encode_error=lambda error: _with_done([encode(errors(error))]),
        pacer=pacer,
    )


def _with_done(events: Iterable[bytes]) -> bytes:
    return b"".join([_DATA_EVENT % event for event in (*events, b"[DONE]")])


def named_event(event: Json) -> bytes:
    """An event that is named by its `type`, as in the Responses and Messages APIs."""
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event))


class WriteBatcher:
    """Makes the socket writes of one iteration of the event loop back to back.

    If the interpreter and the kernel's network code alternate for each token, both run from cold CPU caches.
    """

    def __init__(self) -> None:
        self._writes: list[tuple[asyncio.Transport, bytes]] = []

    def put(self, transport: asyncio.Transport, data: bytes) -> None:
        if not self._writes:
            asyncio.get_running_loop().call_soon(self.flush)
        self._writes.append((transport, data))

    def flush(self) -> None:
        writes, self._writes = self._writes, []
        for transport, data in writes:
            if not transport.is_closing():
                transport.write(data)


class SseStream(OutputConsumer):
    """Writes one response as server-sent events.

    While the client keeps up, `on_text` writes each event straight to the transport, without waking the request's task.
    The headers wait for the first event, so that a failure before it still gets its HTTP status. A ping is an
    event too.
    """

    def __init__(self, request: web.Request, events: SseFormat, batcher: WriteBatcher) -> None:
        self.is_ready = False
        self._request, self._protocol, self._batcher = request, request.protocol, batcher
        self._response = _new_response(request)
        self._format, self._encode_step, self._pacer = events, events.encode_step, events.pacer
        self._held: list[bytes] = []  # events that the request's task must write, as they could not go at once
        self._large: tuple[Choice, str] | None = None  # a step for the task to encode on a thread
        self._tokens_sent: dict[Choice, int] = {}  # for choices with logprobs or hidden states

    async def send(self, run: _Run, on_error_event: Callable[[RequestError], None]) -> web.StreamResponse:
        with suppress(ConnectionError):  # the client has left
            try:
                await (self._run_with_pings(run, ping) if (ping := self._format.encode_ping) else run(self))
                await self._encode_large()
                self._held.append(self._format.encode_end())
            except RequestError as error:
                if not self._response.prepared:
                    raise
                on_error_event(error)
                for choice in self._pacer.unsent() if self._pacer else ():
                    self._large = choice, ""
                    await self._encode_large()
                self._held.append(self._format.encode_error(error))
            await self._response.prepare(self._request)
            await yield_to_batch()  # so that streams that end together write back to back, as with `WriteBatcher`
            await self._request.writer.write_eof(await self._release())
        return self._response

    def on_text(self, choice: Choice, text: str) -> None:
        if self._pacer and not self._pacer.is_due(choice):
            return
        if choice.aux_outputs and self._may_be_large(choice):
            self._large, self.is_ready = (choice, text), False
            return
        if not (event := self._encode_step(choice, text)):  # an empty HTTP chunk would end the response
            return
        protocol = self._protocol
        if self.is_ready and not choice.finish and protocol.transport and not protocol.writing_paused:
            # One HTTP chunk. aiohttp can write it only from a task.
            self._batcher.put(protocol.transport, b"%x\r\n%b\r\n" % (len(event), event))
        else:
            self._held.append(event)
            self.is_ready = False

    async def catch_up(self) -> None:
        await self._encode_large()
        if self._held:
            await self._response.write(await self._release())
            await self._request.writer.drain()
            self.is_ready = hdrs.TRANSFER_ENCODING in self._response.headers  # HTTP/1.0 has no chunks

    async def _run_with_pings(self, run: _Run, encode_ping: Callable[[], bytes]) -> None:
        pinging = asyncio.create_task(self._ping(encode_ping))
        try:
            await run(self)
        finally:
            pinging.cancel()

    async def _ping(self, encode_ping: Callable[[], bytes]) -> None:
        """Keeps a client from timing out in a queue or a long prefill. One with events left to read needs no ping."""
        with suppress(ConnectionError):
            while True:
                await asyncio.sleep(PING_SECONDS)
                if not (self._held or self._large or self._protocol.writing_paused):
                    self._held.append(encode_ping())
                    await self._response.write(await self._release())

    def _may_be_large(self, choice: Choice) -> bool:
        """The first event has the prompt's logprobs, the last has hidden states, and a slow reader's has many steps."""
        before, self._tokens_sent[choice] = self._tokens_sent.get(choice), len(choice.tokens)
        return before is None or bool(choice.finish) or len(choice.tokens) - before > _FEW_TOKENS

    async def _encode_large(self) -> None:
        """Encodes the deferred step on a thread. No choice changes meanwhile, as the stream is not ready."""
        if self._large and (event := await asyncio.to_thread(self._encode_step, *self._large)) is not None:
            self._held.append(event)
        self._large = None  # only now, so that no ping is encoded beside the step

    async def _release(self) -> bytes:
        """Takes the held events, once the headers and the batcher's earlier writes are on their way."""
        await self._response.prepare(self._request)
        self._batcher.flush()
        held, self._held = self._held, []
        return b"".join(held)


def _new_response(request: web.Request) -> web.StreamResponse:
    """A chunked `Response` sends its headers in one write with the first event; a `StreamResponse` takes two writes."""
    if request.version < HttpVersion11:  # Without chunks, only the connection's end marks the response's.
        response = web.StreamResponse(headers=_HEADERS)
        response.force_close()
    else:
        response = web.Response(headers=_HEADERS)
        response.enable_chunked_encoding()
    return response
