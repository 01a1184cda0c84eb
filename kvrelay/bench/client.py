"""The HTTP client of the load generator: builds requests, streams their replies, and times each token."""

import asyncio
import gc
import ssl
import time
from bisect import bisect_left, bisect_right
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec
import numpy as np
import uvloop
from msgspec import Struct

from kvrelay.bench.datasets import BLOCK_TOKENS, TraceRequest
from kvrelay.bench.results import LoadSummary, RequestOutcome, summarize
from kvrelay.bench.settings import PromptFormat, SloTargets
from kvrelay.protocol.errors import StartupError

GREEDY_STREAM = {"temperature": 0, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
# A token that is part of a character is streamed with the next one. Without counts, the two would look like a stall.
USAGE_PER_CHUNK = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
# Short and common, so that each is one token after a space, whatever the tokenizer.
_WORDS = np.array(
    "the and for are but not you all any can had her was one our out day get has him his how man new now old see two "  # noqa: SIM905
    "way who boy did its let put say she too use air big car cut end eye far few job key law lot low map may off own "
    "pay red run sea set sun top try".split(),
    dtype=object,
)
LOAD_TIMEOUT, WORKLOAD_TIMEOUT = 600.0, 3600.0  # seconds for a request; a named workload sends a whole batch at once
_JSON = {"Content-Type": "application/json"}
_TICK_MS = 10
_KEEPALIVE_SECONDS = 2  # less than servers allow, so that none closes a connection just as it is reused


@dataclass(frozen=True, slots=True)
class TargetServer:
    """The OpenAI-compatible server under test."""

    base: str  # as in http://host:8000/v1
    api_key: str | None = None
    timeout: float = WORKLOAD_TIMEOUT
    vocab_size: int = 512  # if it is not known, ids that every model has
    tls: ssl.SSLContext | None = None

    def session(self) -> aiohttp.ClientSession:
        key = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_SECONDS, ssl=self.tls or True),
            headers=_JSON | key,
            timeout=aiohttp.ClientTimeout(self.timeout),
        )

    async def models(self) -> list[str]:
        url = f"{self.base}/models"
        try:
            async with self.session() as session, session.get(url, allow_redirects=False) as reply:
                if reply.status != 200:
                    raise StartupError(
                        f"{url} answered {await _describe_http_error(reply)}; check --url and --api-key, or --model"
                    )
                return [model["id"] for model in msgspec.json.decode(await reply.read())["data"]]
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError, KeyError, TypeError) as error:
            raise StartupError(f"no list of models at {url}: {_describe_exception(error)}") from error


class BodyBuilder:
    """Builds the JSON body of an OpenAI-compatible request from its lengths."""

    def __init__(
        self, prompt_format: PromptFormat, vocab_size: int, fields: dict[str, Any], seed: tuple[int, ...]
    ) -> None:
        """Prompts of different seeds share no prefix. `fields` are added to each body, and a None removes a field."""
        self.route = "chat/completions" if prompt_format == "chat" else "completions"
        self._format, self._fields, self._seed = prompt_format, fields, seed
        self._vocab_size = vocab_size if prompt_format == "ids" else len(_WORDS)
        self._rng = np.random.default_rng([*seed, 1])

    def __call__(self, request: TraceRequest) -> bytes:
        prompt = request.text or self._synthetic_prompt(request)
        body = {"messages": [{"role": "user", "content": prompt}]} if self._format == "chat" else {"prompt": prompt}
        fields = body | {"max_tokens": request.output_tokens} | GREEDY_STREAM | self._fields
        return msgspec.json.encode({name: value for name, value in fields.items() if value is not None})

    def _synthetic_prompt(self, request: TraceRequest) -> Any:
        sources = [np.random.default_rng([*self._seed, 2, block % 2**64]) for block in request.blocks]
        shared = [source.integers(self._vocab_size, size=BLOCK_TOKENS) for source in sources]
        own = self._rng.integers(self._vocab_size, size=max(0, request.prompt_tokens - BLOCK_TOKENS * len(shared)))
        tokens = np.concatenate([*shared, own])[: request.prompt_tokens]
        return tokens.tolist() if self._format == "ids" else " ".join(_WORDS[tokens].tolist())


def random_words(rng: np.random.Generator, count: int) -> str:
    """Text of about `count` tokens that can follow other text."""
    return " ".join(["", *rng.choice(_WORDS, count)])


class _Delta(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None

    @property
    def generated_text(self) -> str | None:
        return self.delta.content or self.delta.reasoning or self.delta.reasoning_content if self.delta else self.text


class _PromptDetails(Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None

    @property
    def cached_tokens(self) -> int | None:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode


class StreamRecorder:
    """Records when the tokens of one streamed reply arrive. Times are in ms, on the client's clock."""

    def __init__(self, wanted_tokens: int, keep_text: bool = False) -> None:
        self.sent = self.ended = 0.0
        self.error: str | None = None
        self.begun = asyncio.Event()  # set by the first token, or by the end
        self._wanted_tokens, self._usage, self._finish = wanted_tokens, _Usage(), ""
        self._partial_line, self._keep_text = b"", keep_text
        self.text: list[str] = []  # of each chunk, if it is kept
        self.times: list[float] = []  # arrival of each chunk that has text
        self._counts: list[int] = []  # tokens so far, from servers that put usage in every chunk
        self._ended_tokens = 0  # of the choices that have ended, from servers that give each its own usage
        self._first_steady = 0  # the chunk from which gaps count

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (event := line[5:].strip()) not in (b"", b"[DONE]"):
                self._record_chunk(_decode(event), now)

    def end(self, now: float, error: str | None = None) -> None:
        is_complete = self._finish not in ("", "abort", "error")
        self.error = self.error or error or (None if is_complete else "the reply was not a whole stream of tokens")
        self.ended = now
        self.begun.set()

    def check_whole(self) -> None:
        """Raises unless the stream brought all its tokens, without which a named workload's figure would be wrong."""
        wanted, tokens = self._wanted_tokens, self._usage.completion_tokens
        if self.error:
            raise StartupError(f"a request failed: {self.error}")
        if tokens is None:
            raise StartupError("a reply ended without usage; the server must apply `stream_options.include_usage`")
        if wanted not in (tokens, self._ended_tokens):
            raise StartupError(f"a request for {wanted} tokens got {tokens}; are `ignore_eos` and `n` applied?")

    def cut_short(self, now: float) -> None:
        """Ends a stream of which the client wants no more."""
        self._finish, self._wanted_tokens = "length", len(self.times)
        self.end(now)

    def forget_gaps(self) -> None:
        """Leaves the gaps so far out of `gaps` and of the outcome."""
        self._first_steady = max(0, len(self.times) - 1)

    def gaps(self) -> np.ndarray:
        """Inter-token latencies (ITL). Where the server counted a chunk's tokens, they share its gap equally."""
        gaps = np.diff(self.times[self._first_steady :])
        if len(self._counts) < len(self.times) or not len(gaps):
            return gaps
        tokens = np.diff(self._counts[self._first_steady :]).clip(1)
        return np.repeat(gaps / tokens, tokens)

    def progress(self, start: float, end: float) -> tuple[float, int]:
        """The time and the tokens from the first to the last of the chunks that arrived between `start` and `end`."""
        first, last = bisect_left(self.times, start), bisect_right(self.times, end) - 1
        if last <= first:
            return 0.0, 0
        first = bisect_right(self.times, self.times[first]) - 1  # some may have been read at once
        return self.times[last] - self.times[first], self._counts[last] - self._counts[first]

    def outcome(self) -> RequestOutcome:
        if self.error:
            return RequestOutcome(self.sent, self.ended - self.sent, self._wanted_tokens, error=self.error)
        usage, gaps = self._usage, self.gaps()
        tokens = usage.completion_tokens or len(self.times)
        intervals = len(gaps) if len(self._counts) == len(self.times) else tokens - 1
        return RequestOutcome(
            self.sent,
            self.ended - self.sent,
            self._wanted_tokens,
            ttft_ms=self.times[0] - self.sent,
            tpot_ms=float(gaps.sum()) / intervals if len(gaps) and intervals else None,
            longest_gap_ms=float(gaps.max()) if len(gaps) else None,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            output_tokens=tokens,
            chunks=len(self.times),
        )

    def _record_chunk(self, chunk: _Chunk, now: float) -> None:
        self._usage = chunk.usage or self._usage
        if chunk.error:
            self.error = f"in the stream: {chunk.error}"
        for choice in chunk.choices or ():
            self._finish = choice.finish_reason or self._finish
            if choice.finish_reason and chunk.usage:
                self._ended_tokens += chunk.usage.completion_tokens or 0
            if choice.generated_text or (choice.finish_reason and not self.times):  # tokens can decode to nothing
                self.times.append(now)
                self.begun.set()
                if self._keep_text:
                    self.text.append(choice.generated_text or "")
                if chunk.usage and chunk.usage.completion_tokens:
                    self._counts.append(chunk.usage.completion_tokens)


class LoadClient:
    """Sends the streamed requests of one run, and measures its own lag. Times are in ms from the start of the run."""

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url = session, url
        self._started, self._started_cpu = time.perf_counter(), time.thread_time()
        self._lag_ms: list[float] = []

    def now(self) -> float:
        return 1000 * (time.perf_counter() - self._started)

    async def wait_until(self, due: float) -> None:
        await asyncio.sleep((due - self.now()) / 1000)
        self._lag_ms.append(max(0.0, self.now() - due))

    async def send(self, body: bytes, stream: StreamRecorder) -> None:
        stream.sent = self.now()
        try:
            async with self._session.post(self._url, data=body, allow_redirects=False) as reply:
                if reply.status != 200:
                    return stream.end(self.now(), await _describe_http_error(reply))
                async for data in reply.content.iter_any():
                    stream.feed(data, self.now())
            stream.end(self.now())
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError, UnicodeError) as error:
            stream.end(self.now(), _describe_exception(error))

    def summarize(
        self, targets: SloTargets, level: float | None, groups: dict[str, list[StreamRecorder]]
    ) -> list[LoadSummary]:
        """A summary of the run so far for each named group of streams."""
        seconds, lag_ms = self.now() / 1000, self._lag_ms.copy()
        cpu = (time.thread_time() - self._started_cpu) / seconds
        return [
            summarize(
                name,
                [stream.outcome() for stream in streams],
                seconds,
                targets,
                level=level,
                gaps=_gaps(streams),
                client_lag_ms=lag_ms,
                client_cpu=cpu,
            )
            for name, streams in groups.items()
        ]

    async def measure_loop_lag(self) -> None:
        """Samples the event loop's lag, which delays the timestamp of a token by just as much."""
        while True:
            await self.wait_until(self.now() + _TICK_MS)


@asynccontextmanager
async def connect(server: TargetServer, route: str) -> AsyncIterator[LoadClient]:
    gc.freeze()  # a collection that walks a whole dataset would look like a stall of the server
    async with server.session() as session:
        client = LoadClient(session, f"{server.base}/{route}")
        ticking = asyncio.create_task(client.measure_loop_lag())
        try:
            yield client
        finally:
            ticking.cancel()
            gc.unfreeze()


async def post(session: aiohttp.ClientSession, url: str, body: bytes = b"") -> bytes:
    """A POST that must succeed. In a named workload, one failed request spoils the measurement and so ends the run."""
    try:
        async with session.post(url, data=body, allow_redirects=False) as reply:
            if reply.status != 200:
                raise StartupError(f"{url} answered {await _describe_http_error(reply)}")
            return await reply.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise StartupError(f"no whole answer from {url}: {_describe_exception(error)}") from error


def post_once(url: str, body: bytes = b"") -> bytes:
    """A `post` from outside an event loop."""

    async def once() -> bytes:
        async with TargetServer(url).session() as session:
            return await post(session, url, body)

    return uvloop.run(once())


def post_json(url: str, path: str, body: dict[str, Any]) -> Any:
    """A `post_once` to a route that takes and returns JSON."""
    return msgspec.json.decode(post_once(url + path, msgspec.json.encode(body)))


def read_whole_stream(events: bytes, wanted_tokens: int) -> RequestOutcome:
    """Checks a stream that was read without parsing it, so that the client kept up. The outcome has no times."""
    stream = StreamRecorder(wanted_tokens)
    try:
        stream.feed(events + b"\n", 0.0)
        stream.end(0.0)
    except (msgspec.DecodeError, UnicodeError) as error:
        stream.end(0.0, _describe_exception(error))
    stream.check_whole()
    return stream.outcome()


def _gaps(streams: list[StreamRecorder]) -> list[float]:
    return [gap for stream in streams if not stream.error for gap in stream.gaps().tolist()]


async def _describe_http_error(reply: aiohttp.ClientResponse) -> str:
    return f"HTTP {reply.status}: {' '.join((await reply.text(errors='replace')).split())[:300]}"


def _describe_exception(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")
