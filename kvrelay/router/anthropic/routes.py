"""The routes of Anthropic's API, and what its clients need from the router's other routes."""

import secrets
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from aiohttp import web

from kvrelay.router.anthropic.request import CountTokensRequest, MessagesRequest, parse_body
from kvrelay.router.anthropic.response import MessageFormatter, MessageStreamer, anthropic_error
from kvrelay.router.anthropic.translation import Translator
from kvrelay.router.catalog import ModelCatalog
from kvrelay.router.chat.service import ChatService
from kvrelay.router.http.admission import Admission, PreparedRequest
from kvrelay.router.http.app import Route, RouteDoc
from kvrelay.router.http.bodies import Json
from kvrelay.router.http.responses import ErrorDialect, HttpHandler, json_response
from kvrelay.router.http.shared_fields import max_model_len
from kvrelay.router.observability.request_log import ID_HEADER
from kvrelay.router.openai.models import describe_all, describe_one
from kvrelay.router.served_model import ServedModel

_PATH = "/v1/messages"
_VERSION_HEADER = "anthropic-version"


def routes(service: ChatService, admission: Admission) -> list[Route]:
    translator = Translator(service)

    async def prepare(fields: Json, request_id: str) -> PreparedRequest:
        body = parse_body(fields, MessagesRequest)
        chat = await service.prepare(await translator.translate(body), clamps_max_tokens=True)
        formatter = (MessageStreamer if body.stream else MessageFormatter)(chat, body, request_id)
        events = formatter.sse_format() if isinstance(formatter, MessageStreamer) else None
        return PreparedRequest(chat.generation, events, formatter.message, is_plain=chat.parser_config.is_plain)

    async def count_tokens(request: web.Request) -> web.Response:
        async with admission.body_reader.read(request) as fields:
            chat = await translator.translate(parse_body(fields, CountTokensRequest))
            return json_response({"input_tokens": len(await service.tokenize(chat))})

    answer = RouteDoc("Answer a conversation with a message", [MessagesRequest])
    count = RouteDoc("Count the tokens of a conversation", [CountTokensRequest])
    return [
        admission.route("POST", _PATH, prepare, answer, errors=anthropic_error),
        Route(
            "POST", f"{_PATH}/count_tokens", count_tokens, count, errors=anthropic_error, track=admission.tracker.track
        ),
    ]


def with_model_info(openai_routes: list[Route], catalog: ModelCatalog) -> list[Route]:
    """Makes OpenAI's model routes answer Anthropic's clients, which use the same paths, in their shape."""

    async def handle(for_others: HttpHandler, request: web.Request) -> web.StreamResponse:
        if _VERSION_HEADER not in request.headers:
            return await for_others(request)
        if "id" in request.match_info:
            return json_response(describe_one(catalog, _model_info, request.match_info["id"]))
        data = describe_all(catalog, _model_info)
        first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
        return json_response({"data": data, "has_more": False, "first_id": first, "last_id": last})

    return [replace(route, handler=partial(handle, route.handler)) for route in openai_routes]


def _model_info(model: ServedModel, name: str) -> Json:
    return {
        "type": "model",
        "id": name,
        "display_name": name,
        "created_at": datetime.fromtimestamp(model.created, UTC),
        "lifecycle": "active",
        **dict.fromkeys(["max_input_tokens", "max_tokens"], max_model_len(model.processor)),
    }


def error_dialect(request: web.Request) -> ErrorDialect | None:
    """Anthropic's errors, for its paths and for its clients on any path, whether or not there is such a route."""
    return anthropic_error if _VERSION_HEADER in request.headers or request.path.startswith(_PATH) else None


async def add_request_id(request: web.Request, response: web.StreamResponse) -> None:
    """Repeats the request's id under the name that Anthropic's clients read."""
    if error_dialect(request):
        response.headers["request-id"] = response.headers.get(ID_HEADER) or secrets.token_hex(16)
