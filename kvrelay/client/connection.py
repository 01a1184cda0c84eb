"""HTTP to a router: keys, bodies, deadlines, and its errors as exceptions."""

import asyncio
import io
import json
import os
import resource
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import msgspec

from kvrelay.client.background import Background
from kvrelay.client.starting import running
from kvrelay.protocol.addresses import one_http_url
from kvrelay.protocol.errors import RequestError, StartupError

Json = dict[str, Any]

MAX_IN_FLIGHT = 8192  # generation requests, each of which has a socket
_CONNECT_SECONDS = 30.0
GRACE_SECONDS = 60.0  # for the router to report that an admin command's own deadline has passed
_MAX_EVENT_BYTES = 2**28


class ControlError(RequestError):
    """An admin command has failed. `nodes` has each node's result, and is empty if the router gave none."""

    def __init__(self, message: str, status: int = 400, nodes: list[Json] | None = None) -> None:
        super().__init__(message, status)
        self.nodes = nodes or []


class Full(RequestError):
    """The router answered 429, and may accept the request later."""


class Connection:
    """An HTTP client for one router, whose coroutines run on `loop`.

    When it is garbage-collected it closes, and stops a cluster that it started.
    """

    url: str
    flags: Json | None = None  # of a cluster that it started

    def __init__(self, api_key: str | None, admin_key: str | None, timeout: float) -> None:
        self.api_key, self.admin_key, self.timeout = api_key, admin_key, timeout
        self.background = Background()
        self._places = asyncio.Semaphore(_room_for_sockets())  # for generation only, so admin commands never wait
        weakref.finalize(self, self.background.close)

    async def start(self, flags: Json) -> None:
        self.flags, keys = flags, {"api_key": self.api_key, "admin_key": self.admin_key}
        await self.aim_at(await self.background.exits.enter_async_context(running(flags | keys, self.timeout)))

    async def aim_at(self, url: str) -> None:
        """Opens the HTTP session. Unlike `join`, it does not check that a router answers."""
        self.url = one_http_url(url, "`url`")
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        self._session = await self.background.exits.enter_async_context(session)

    async def join(self, url: str) -> None:
        await self.aim_at(url)
        try:
            async with self._request("/health", None, None, min(self.timeout, _CONNECT_SECONDS)):
                pass
        except RequestError as error:
            raise StartupError(f"cannot join {url}: {error}") from None

    async def ask(self, path: str, body: Json | None = None) -> Any:
        """Calls a route with the API key. Without a body it is a GET."""
        async with self._request(path, body, self.api_key, self.timeout) as reply:
            return await _content(reply)

    async def infer(self, path: str, body: Json) -> Any:
        async with self._places:
            return await self.ask(path, body)

    async def stream(self, path: str, body: Json, take: Callable[[Json], Awaitable[None]]) -> None:
        async with self._places, self._request(path, body | {"stream": True}, self.api_key, self.timeout) as reply:
            while line := await reply.content.readline(max_line_length=_MAX_EVENT_BYTES):
                if line.startswith(b"data: [DONE]"):
                    return
                if data := line.removeprefix(b"data: ").strip():
                    event = msgspec.json.decode(data)
                    if "error" in event:
                        raise RequestError(_cause(event), event["code"])
                    await take(event)
        raise RequestError("the stream was cut short", 503)

    async def control(self, path: str, fields: Json | None = None, data: bytes | None = None) -> Any:
        """Calls an admin route. With `data` as the body, the fields go in the query string."""
        key = self.admin_key or self.api_key  # a router without an admin key asks for its API key
        try:
            async with self._request(path, fields, key, self.control_seconds(fields or {}), data) as reply:
                return await _content(reply)
        except RequestError as error:
            raise ControlError(f"{path}: {error}", error.status, getattr(error, "nodes", None)) from None

    def control_seconds(self, fields: Json) -> float:
        own = fields.get("timeout")
        return max(self.timeout, own + GRACE_SECONDS) if isinstance(own, int | float) else self.timeout

    @asynccontextmanager
    async def _request(
        self, path: str, fields: Json | None, key: str | None, seconds: float, data: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Leaving the block before the reply's end closes the socket, which aborts the request."""
        given = {name: value for name, value in (fields or {}).items() if value is not None}
        headers = {"Content-Type": "application/json" if data is None else "application/octet-stream"}
        try:
            async with asyncio.timeout(seconds):
                reply = await self._session.request(
                    "GET" if fields is None else "POST",
                    self.url + path,
                    params=None if data is None else {name: _spelt(value) for name, value in given.items()},
                    data=io.BytesIO(data) if data else None if fields is None else aiohttp.BytesPayload(encode(given)),
                    headers=headers | ({"Authorization": f"Bearer {key}"} if key else {}),
                    timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=seconds),
                    allow_redirects=False,
                )
            async with reply:
                if reply.status >= 300:
                    raise _refusal(reply.status, await _content(reply))
                yield reply
        except TimeoutError:
            raise RequestError(f"the router at {self.url} did not answer in time", 504) from None
        except aiohttp.ClientError as error:
            raise RequestError(f"no answer from the router at {self.url}: {error!r}", 503) from None


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # an array or a tensor
        return value.tolist()
    raise RequestError(f"a {type(value).__name__} cannot be sent as JSON")


def encode(value: object) -> bytes:
    """JSON that rejects NaN and infinity. msgspec would write null, which the router takes for an unset option."""
    try:
        plain = msgspec.to_builtins(value, enc_hook=_plain)
        return json.dumps(plain, allow_nan=False, ensure_ascii=False, separators=(",", ":")).encode()
    except (ValueError, TypeError) as error:
        raise RequestError(f"the arguments cannot be sent as JSON: {error}") from error


def _spelt(value: object) -> str:
    return value if isinstance(value, str) else encode(value).decode()


async def _content(reply: aiohttp.ClientResponse) -> Any:
    body = await reply.read()
    return msgspec.json.decode(body) if reply.content_type == "application/json" else body.decode(errors="replace")


def _refusal(status: int, body: Any) -> RequestError:
    if isinstance(body, dict) and "nodes" in body:
        return ControlError(_cause(body), status, body["nodes"])
    return (Full if status == 429 else RequestError)(_cause(body) or f"status {status}", status)


def _cause(body: Any) -> str:
    if isinstance(body, dict):
        return _cause(body.get("message") or body.get("error_message") or body.get("error") or "")
    return str(body).strip()


def _room_for_sockets() -> int:
    """Returns how many requests may be in flight. Half of the open files are left to the rest of the process.

    The usual limit of 1,024 would leave a cluster idle.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(hard, 2 * MAX_IN_FLIGHT))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return min(MAX_IN_FLIGHT, soft // 2)
