"""The engine's HTTP connection to a router: its I/O thread, keys, deadlines, and errors as exceptions."""

import asyncio
import io
import json
import os
import resource
import ssl
import sys
import threading
import weakref
from base64 import b64encode
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from io import BytesIO
from typing import Any, TypeVar

import aiohttp
import msgspec

from kvrelay.client.local_cluster import run_local_cluster
from kvrelay.net.tls import own_child_context
from kvrelay.protocol.addresses import one_http_url
from kvrelay.protocol.errors import RequestError, StartupError

T = TypeVar("T")
_SHUT_DOWN = "the engine has been shut down"
_PNG_MODES = "1", "L", "LA", "P", "RGB", "RGBA", "I;16"
MAX_IN_FLIGHT = 8192  # generation requests, each of which has a socket
_CONNECT_SECONDS = 30.0
GRACE_SECONDS = 60.0  # for the router to report that an admin command's own deadline has passed
_MAX_EVENT_BYTES = 2**28
JsonDict = dict[str, Any]


class ControlError(RequestError):
    """An admin command has failed. `nodes` has each node's result, and is empty if the router gave none."""

    def __init__(self, message: str, status: int = 400, nodes: list[JsonDict] | None = None) -> None:
        super().__init__(message, status)
        self.nodes = nodes or []


class ClusterFullError(RequestError):
    """The router answered 429, and may accept the request later."""


class EventLoopThread:
    """The event loop that does an engine's I/O, on its own thread, so that any thread or loop may call it.

    A local cluster is started from this thread too, because the kernel kills it when the thread that started it ends.
    """

    def __init__(self) -> None:
        self.exit_stack = AsyncExitStack()  # unwound on the thread, after all work has been cancelled
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self._lock, self._is_open, self._pid = threading.Lock(), True, os.getpid()
        self._thread = threading.Thread(target=self._run, name="kvrelay-engine", daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if os.getpid() != self._pid:
            work.close()
            raise RequestError("an engine does not survive a fork; join its cluster with Engine(url=...)")
        with self._lock:
            if self._is_open:
                return asyncio.run_coroutine_threadsafe(self._until_closed(work), self._loop)
        work.close()
        raise RequestError(_SHUT_DOWN, 503)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        future = self.submit(work)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    async def run_async(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(self.submit(work))

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._is_open:
                self._is_open = False
                self._loop.call_soon_threadsafe(self._closing.set)
        if threading.current_thread() is not self._thread:  # the garbage collector calls on any thread
            self._thread.join()

    async def _until_closed(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return await work
        except asyncio.CancelledError:
            if self._closing.is_set():
                raise RequestError(_SHUT_DOWN, 503) from None
            raise

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._run_until_closed())

    async def _run_until_closed(self) -> None:
        async with self.exit_stack:
            await self._closing.wait()
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


class RouterConnection:
    """An HTTP client for one router, whose coroutines run on `loop`.

    When it is garbage-collected it closes, and stops a cluster that it started.
    """

    url: str
    flags: JsonDict | None = None  # of a cluster that it started
    model_name: str | None = None  # that every call is for; by default the router's own model

    def __init__(
        self, api_key: str | None, admin_key: str | None, timeout: float, tls: ssl.SSLContext | None = None
    ) -> None:
        self.api_key, self.admin_key, self.timeout, self._tls = api_key, admin_key, timeout, tls
        self.loop = EventLoopThread()
        self._in_flight = asyncio.Semaphore(
            _raise_open_file_limit()
        )  # for generation only, so admin commands never wait
        weakref.finalize(self, self.loop.close)

    async def start(self, flags: JsonDict) -> None:
        self.flags, keys = flags, {"api_key": self.api_key, "admin_key": self.admin_key}
        if flags.get("key_file"):  # the API key is then a tenant's
            del keys["api_key"]
        self._tls = own_child_context()
        await self.open_session(
            await self.loop.exit_stack.enter_async_context(run_local_cluster(flags | keys, self.timeout))
        )

    async def open_session(self, url: str) -> None:
        """Opens the HTTP session. Unlike `join`, it does not check that a router answers."""
        self.url = one_http_url(url, "`url`")
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, ssl=self._tls or True))
        self._session = await self.loop.exit_stack.enter_async_context(session)

    async def join(self, url: str) -> None:
        await self.open_session(url)
        try:
            async with self._request("/health", None, None, min(self.timeout, _CONNECT_SECONDS)):
                pass
        except RequestError as error:
            raise StartupError(f"cannot join {url}: {error}") from None

    async def call(self, path: str, body: JsonDict | None = None) -> Any:
        """Calls a route with the API key. Without a body it is a GET."""
        async with self._request(path, body, self.api_key, self.timeout) as reply:
            return await _read_body(reply)

    async def infer(self, path: str, body: JsonDict) -> Any:
        async with self._in_flight:
            return await self.call(path, body)

    async def stream(self, path: str, body: JsonDict, take: Callable[[JsonDict], Awaitable[None]]) -> None:
        async with self._in_flight, self._request(path, body | {"stream": True}, self.api_key, self.timeout) as reply:
            while line := await reply.content.readline(max_line_length=_MAX_EVENT_BYTES):
                if line.startswith(b"data: [DONE]"):
                    return
                if data := line.removeprefix(b"data: ").strip():
                    event = msgspec.json.decode(data)
                    if "error" in event:
                        raise RequestError(_error_message(event), event["code"])
                    await take(event)
        raise RequestError("the stream was cut short", 503)

    async def control(self, path: str, fields: JsonDict | None = None, data: bytes | None = None) -> Any:
        """Calls an admin route. With `data` as the body, the fields go in the query string."""
        key = self.admin_key or self.api_key  # a router without an admin key asks for its API key
        try:
            async with self._request(path, fields, key, self.control_seconds(fields or {}), data) as reply:
                return await _read_body(reply)
        except RequestError as error:
            raise ControlError(f"{path}: {error}", error.status, getattr(error, "nodes", None)) from None

    def call_sync(self, path: str, body: JsonDict | None = None) -> Any:
        return self.loop.run(self.call(path, body))

    def control_sync(self, path: str, fields: JsonDict | None = None, data: bytes | None = None) -> Any:
        return self.loop.run(self.control(path, fields, data))

    def control_seconds(self, fields: JsonDict) -> float:
        own = fields.get("timeout")
        return max(self.timeout, own + GRACE_SECONDS) if isinstance(own, int | float) else self.timeout

    @asynccontextmanager
    async def _request(
        self, path: str, fields: JsonDict | None, key: str | None, seconds: float, data: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Leaving the block before the reply's end closes the socket, which aborts the request."""
        given = {
            name: value for name, value in {"model": self.model_name, **(fields or {})}.items() if value is not None
        }
        in_query = given if fields is None or data is not None else {}
        headers = {"Content-Type": "application/json" if data is None else "application/octet-stream"}
        try:
            async with asyncio.timeout(seconds):
                reply = await self._session.request(
                    "GET" if fields is None else "POST",
                    self.url + path,
                    params={name: _query_value(value) for name, value in in_query.items()},
                    data=io.BytesIO(data)
                    if data
                    else None
                    if fields is None
                    else aiohttp.BytesPayload(encode_json(given)),
                    headers=headers | ({"Authorization": f"Bearer {key}"} if key else {}),
                    timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=seconds),
                    allow_redirects=False,
                )
            async with reply:
                if reply.status >= 300:
                    raise _http_error(reply.status, await _read_body(reply))
                yield reply
        except TimeoutError:
            raise RequestError(f"the router at {self.url} did not answer in time", 504) from None
        except aiohttp.ClientError as error:
            raise RequestError(f"no answer from the router at {self.url}: {error!r}", 503) from None


async def begin_update(connection: RouterConnection, options: JsonDict) -> Any:
    """Opens a weight update of several calls.

    If this is cancelled, the router still opens the update. It is then abandoned, or it would block all requests.
    """
    opening = asyncio.create_task(connection.control("/begin_weight_update", options))
    try:
        return await asyncio.shield(opening)
    except asyncio.CancelledError:
        with suppress(RequestError):
            await abandon_update(connection, (await opening)["update_id"])
        raise


async def abandon_update(connection: RouterConnection, update_id: str) -> None:
    with suppress(RequestError):  # the router may have abandoned it already, after a failure
        await connection.control("/end_weight_update", {"update_id": update_id, "abandon": True})


def encode_json(value: object) -> bytes:
    """JSON that rejects NaN and infinity. msgspec would write null, which the router takes for an unset option."""
    try:
        plain = msgspec.to_builtins(value, enc_hook=_to_builtin)
        return json.dumps(plain, allow_nan=False, ensure_ascii=False, separators=(",", ":")).encode()
    except (ValueError, TypeError, OSError) as error:
        raise RequestError(f"the arguments cannot be sent as JSON: {error}") from error


def _to_builtin(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # an array or a tensor
        return value.tolist()
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(value, pillow.Image):
        return _image_url(value)
    raise RequestError(f"a {type(value).__name__} cannot be sent as JSON")


def _image_url(image: Any) -> str:
    """A PIL image as the data URL of a PNG file, with its EXIF orientation."""
    file = BytesIO()
    storable = image if image.mode in _PNG_MODES else image.convert("RGBA" if image.has_transparency_data else "RGB")
    storable.save(file, "PNG", compress_level=1, exif=image.getexif())
    return f"data:image/png;base64,{b64encode(file.getvalue()).decode()}"


def _query_value(value: object) -> str:
    return value if isinstance(value, str) else encode_json(value).decode()


async def _read_body(reply: aiohttp.ClientResponse) -> Any:
    body = await reply.read()
    return msgspec.json.decode(body) if reply.content_type == "application/json" else body.decode(errors="replace")


def _http_error(status: int, body: Any) -> RequestError:
    if isinstance(body, dict) and "nodes" in body:
        return ControlError(_error_message(body), status, body["nodes"])
    return (ClusterFullError if status == 429 else RequestError)(_error_message(body) or f"status {status}", status)


def _error_message(body: Any) -> str:
    if isinstance(body, dict):
        return _error_message(body.get("message") or body.get("error_message") or body.get("error") or "")
    return str(body).strip()


def _raise_open_file_limit() -> int:
    """Returns how many requests may be in flight. Half of the open files are left to the rest of the process.

    The usual limit of 1,024 would leave a cluster idle.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(hard, 2 * MAX_IN_FLIGHT))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return min(MAX_IN_FLIGHT, soft // 2)
