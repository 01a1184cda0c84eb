"""Turns an error into a reply, in OpenAI's form or in SGLang's."""

from collections.abc import Callable
from http import HTTPStatus

from aiohttp import web

from kvrelay.protocol.errors import MalformedRequest, PromptTooLong, RequestError
from kvrelay.router.api.bodies import Json
from kvrelay.router.api.replies import json_reply

ErrorFormat = Callable[[RequestError], Json]

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    409: {"X-Should-Retry": "false"},  # or OpenAI's client would send an aborted request again
    429: {"Retry-After": "1"},
}


class UnknownModel(RequestError):
    def __init__(self, asked: str, served: str) -> None:
        super().__init__(f"`model` {asked[:200]!r} is not served here; {served!r} is", 404)


class WrongMethod(RequestError):
    def __init__(self, method: str, path: str, allowed: list[str]) -> None:
        super().__init__(f"{path!r} takes {' or '.join(allowed)}, not {method}", 405)
        self.allowed = allowed


def error_reply(error: RequestError, error_format: ErrorFormat) -> web.Response:
    response = json_reply(error_format(error), error.status)
    response.headers.update(_HEADERS.get(error.status, {}))
    if isinstance(error, WrongMethod):
        response.headers["Allow"] = ", ".join(error.allowed)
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
    return {"error": {"message": str(error), "type": kind, "param": None, "code": code}}


def sglang_error(error: RequestError) -> Json:
    """SGLang's error body, for 0.5 (flat fields) and 1.0 (nested, or a string for a malformed body) at once."""
    fields = {"message": str(error), "type": HTTPStatus(error.status).phrase.replace(" ", ""), "code": error.status}
    retryable = error.status in (408, 429, 503)
    nested = str(error) if isinstance(error, MalformedRequest) else fields | {"retryable": retryable}
    return {"error": nested, "object": "error", **fields}
