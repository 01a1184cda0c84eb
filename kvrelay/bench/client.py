"""Sends streamed requests to an OpenAI-compatible server, and watches that it keeps up itself."""

import asyncio
import gc
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp
import msgspec
import uvloop

from kvrelay.bench.settings import Targets
from kvrelay.bench.stream import Stream
from kvrelay.bench.summary import Summary, summarize
from kvrelay.protocol.errors import StartupError

_JSON = {"Content-Type": "application/json"}
_TICK_MS = 10
_PATIENCE = aiohttp.ClientTimeout(3600)
_KEEPALIVE_SECONDS = 2  # less than servers allow, so that none closes a connection just as it is reused


@dataclass(frozen=True, slots=True)
class Server:
    """The OpenAI-compatible server under test."""

    base: str  # as in http://host:8000/v1
    api_key: str | None = None
    timeout: float = 600.0
    vocab_size: int = 512  # if it is not known, ids that every model has

    def session(self) -> aiohttp.ClientSession:
        key = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_SECONDS),
            headers=_JSON | key,
            timeout=aiohttp.ClientTimeout(self.timeout),
        )

    async def models(self) -> list[str]:
        url = f"{self.base}/models"
        try:
            async with self.session() as session, session.get(url, allow_redirects=False) as reply:
                if reply.status != 200:
                    raise StartupError(f"{url} answered {await _refusal(reply)}; check --url and --api-key, or --model")
                return [model["id"] for model in msgspec.json.decode(await reply.read())["data"]]
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError, KeyError, TypeError) as error:
            raise StartupError(f"no list of models at {url}: {_named(error)}") from error


class Client:
    """Sends the streamed requests of one run, and measures its own lag. Times are in ms from the start of the run."""

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url = session, url
        self._started, self._started_cpu = time.perf_counter(), time.thread_time()
        self._late: list[float] = []

    def now(self) -> float:
        return 1000 * (time.perf_counter() - self._started)

    async def wait_until(self, due: float) -> None:
        await asyncio.sleep((due - self.now()) / 1000)
        self._late.append(max(0.0, self.now() - due))

    async def send(self, body: bytes, stream: Stream) -> None:
        stream.sent = self.now()
        try:
            async with self._session.post(self._url, data=body, allow_redirects=False) as reply:
                if reply.status != 200:
                    return stream.end(self.now(), await _refusal(reply))
                async for data in reply.content.iter_any():
                    stream.feed(data, self.now())
            stream.end(self.now())
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError, UnicodeError) as error:
            stream.end(self.now(), _named(error))

    def summarize(self, targets: Targets, level: float | None, groups: dict[str, list[Stream]]) -> list[Summary]:
        """A summary of the run so far for each named group of streams."""
        seconds, lag_ms = self.now() / 1000, self._late.copy()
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

    async def tick(self) -> None:
        """Samples the event loop's lag, which delays the timestamp of a token by just as much."""
        while True:
            await self.wait_until(self.now() + _TICK_MS)


@asynccontextmanager
async def connect(server: Server, route: str) -> AsyncIterator[Client]:
    gc.freeze()  # a collection that walks a whole dataset would look like a stall of the server
    async with server.session() as session:
        client = Client(session, f"{server.base}/{route}")
        ticking = asyncio.create_task(client.tick())
        try:
            yield client
        finally:
            ticking.cancel()
            gc.unfreeze()


async def post(session: aiohttp.ClientSession, url: str, body: bytes = b"") -> bytes:
    """A POST that must succeed. In a named workload, one failed request spoils the measurement and so ends the run."""
    try:
        async with session.post(url, data=body, headers=_JSON, timeout=_PATIENCE) as reply:
            if reply.status != 200:
                raise StartupError(f"{url} answered {await _refusal(reply)}")
            return await reply.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise StartupError(f"no whole answer from {url}: {_named(error)}") from error


def post_once(url: str, body: bytes = b"") -> bytes:
    """A `post` from outside an event loop."""

    async def once() -> bytes:
        async with aiohttp.ClientSession() as session:
            return await post(session, url, body)

    return uvloop.run(once())


def _gaps(streams: list[Stream]) -> list[float]:
    return [gap for stream in streams if not stream.error for gap in stream.gaps().tolist()]


async def _refusal(reply: aiohttp.ClientResponse) -> str:
    return f"HTTP {reply.status}: {' '.join((await reply.text(errors='replace')).split())[:300]}"


def _named(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")
