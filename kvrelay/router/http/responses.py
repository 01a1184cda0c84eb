"""JSON responses, and the error bodies of the OpenAI and native dialects."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from http import HTTPStatus
from math import ceil
from typing import NamedTuple

import msgspec
from aiohttp import HttpVersion11, web

from kvrelay.protocol.errors import MalformedRequest, PromptTooLong, RequestError
from kvrelay.router.http.bodies import Json
from kvrelay.router.request_batching import yield_to_batch

_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    409: {"X-Should-Retry": "false"},  # or OpenAI's client would send an aborted request again
    429: {"Retry-After": "1"},
}
# How an error's message names a field: at its start, or in one of the two ways of msgspec.
_LEADING_FIELD = re.compile(r"`([\w.\[\]]+)`(?! or `| and `| \(`)")
_MISSING_FIELD = re.compile(r"Object missing required field `(\w+)`")
_FIELD_PATH = re.compile(r" `\$\.([\w.\[\]]+?)(?:\[\.\.\.\])?`\Z")


HttpHandler = Callable[[web.Request], Awaitable[web.StreamResponse]]

encode = msgspec.json.Encoder().encode


class StreamedJsonList(NamedTuple):
    """A JSON response around one list, whose items are encoded only as fast as the client reads them."""

    opening: bytes  # up to and including the list's bracket
    items: Iterator[object]
    closing: bytes


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=encode(body), status=status, content_type="application/json")


async def write_json_response(request: web.Request, body: object) -> web.StreamResponse:
    """Returns only once the response is written, so that a slow reader's request keeps its admission slot."""
    if isinstance(body, StreamedJsonList):
        return await _write_long_list(request, body)
    response = json_response(body)
    with suppress(ConnectionError):  # the client has left
        await response.prepare(request)
        await yield_to_batch()
        await response.write_eof()
    return response


async def _write_long_list(request: web.Request, body: StreamedJsonList) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    if request.version < HttpVersion11:  # without chunks, only the connection's end marks the response's
        response.force_close()
    with suppress(ConnectionError):
        await response.prepare(request)
        await response.write(body.opening)
        for index, item in enumerate(body.items):
            await response.write(b"," * bool(index) + encode(item))
            await asyncio.sleep(0)  # a write lets other streams run only if the client is slow
        await response.write_eof(body.closing)
    return response


ErrorDialect = Callable[[RequestError], Json]


class UnknownModel(RequestError):
    def __init__(self, asked: str, *served: str) -> None:
        others = f"{', '.join(map(repr, served)) or 'none'} {'are' if len(served) > 1 else 'is'}"
        super().__init__(f"`model` {asked[:200]!r} is not served here; {others}", HTTPStatus.NOT_FOUND)


class RateLimited(RequestError):
    def __init__(self, message: str, seconds: float) -> None:
        """`seconds` is how long the client should wait."""
        self.retry_after = max(1, ceil(seconds))
        super().__init__(f"{message}; try again in {self.retry_after} s", HTTPStatus.TOO_MANY_REQUESTS)


class WrongMethod(RequestError):
    def __init__(self, method: str, path: str, allowed: list[str]) -> None:
        super().__init__(f"{path!r} takes {' or '.join(allowed)}, not {method}", HTTPStatus.METHOD_NOT_ALLOWED)
        self.allowed = allowed


def error_response(error: RequestError, error_dialect: ErrorDialect) -> web.Response:
    response = json_response(error_dialect(error), error.status)
    response.headers.update(_ERROR_HEADERS.get(error.status, {}))
    if isinstance(error, WrongMethod):
        response.headers["Allow"] = ", ".join(error.allowed)
    elif isinstance(error, RateLimited):
        response.headers["Retry-After"] = str(error.retry_after)
    return response


def openai_error(error: RequestError) -> Json:
    """OpenAI's error body. Frameworks act on `code`, for example by dropping a chat's oldest messages."""
    kind, code = "invalid_request_error" if error.status < 500 else "server_error", None
    match error:
        case PromptTooLong():
            code = "context_length_exceeded"
        case UnknownModel():
            code = "model_not_found"
        case RequestError(status=401):
            kind, code = "authentication_error", "invalid_api_key"
        case RequestError(status=429):
            kind, code = "rate_limit_error", "rate_limit_exceeded"
    return {"error": {"message": str(error), "type": kind, "param": _field_at_fault(str(error)), "code": code}}


def _field_at_fault(message: str) -> str | None:
    """The path of the one request field that an error's message is about, such as `messages[0].role`."""
    if leading := _LEADING_FIELD.match(message):
        return leading[1]
    return ".".join(found[1] for found in (_FIELD_PATH.search(message), _MISSING_FIELD.match(message)) if found) or None


def native_error(error: RequestError) -> Json:
    """SGLang's error body, for 0.5 (flat fields) and 1.0 (nested, or a string for a malformed body) at once."""
    fields = {"message": str(error), "type": HTTPStatus(error.status).phrase.replace(" ", ""), "code": error.status}
    retryable = error.status in (408, 429, 503)
    nested = str(error) if isinstance(error, MalformedRequest) else fields | {"retryable": retryable}
    return {"error": nested, "object": "error", **fields}
