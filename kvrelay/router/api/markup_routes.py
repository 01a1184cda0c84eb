"""SGLang's `/parse_function_call` and `/separate_reasoning`, for text that came from `/generate`."""

from collections.abc import Callable
from typing import Annotated, Literal, TypeVar

from aiohttp import web
from msgspec import Meta, Struct

from kvrelay.protocol.errors import RequestError
from kvrelay.router.api import bodies
from kvrelay.router.api.bodies import Json
from kvrelay.router.api.replies import Handler, json_reply
from kvrelay.router.api.uploads import Uploads
from kvrelay.router.markup.calls import CallParser
from kvrelay.router.markup.formats import FORMATS
from kvrelay.router.markup.habits import Habits
from kvrelay.router.markup.reasoning import STARTS, ReasoningParser
from kvrelay.router.markup.tools import Tools
from kvrelay.router.requests.service import Service

MAX_TEXT_CHARACTERS = 2**20


class _TextRequest(Struct):
    text: Annotated[str, Meta(max_length=MAX_TEXT_CHARACTERS)]


class ParseFunctionCall(_TextRequest):
    tools: Tools = []
    tool_call_parser: Literal["qwen25", "qwen", "llama3", "mistral"] | None = None


class SeparateReasoning(_TextRequest):
    reasoning_parser: Literal["qwen3", "qwen3-thinking", "deepseek-r1"]


T = TypeVar("T", bound=_TextRequest)


def routes(service: Service, uploads: Uploads, habits: Habits) -> list[web.RouteDef]:
    def parse_calls(body: ParseFunctionCall) -> Json:
        if not (body.tool_call_parser or habits.calls_freely):
            raise RequestError("`tool_call_parser` is needed, as this router has none of its own")
        call_format = FORMATS[body.tool_call_parser] if body.tool_call_parser else habits.call_format
        indices = {tool.function.name: at for at, tool in enumerate(body.tools)}
        text, parts = CallParser(call_format, indices, only_whole=True).feed(body.text, is_last=True)
        calls = [
            {"tool_index": indices[str(each.name)], "name": each.name, "parameters": each.arguments} for each in parts
        ]
        return {"normal_text": text, "calls": calls}

    def separate(body: SeparateReasoning) -> Json:
        thought, text = ReasoningParser(STARTS[body.reasoning_parser]).feed(body.text, is_last=True)
        return {"reasoning_text": thought, "text": text}

    def handler(kind: type[T], work: Callable[[T], Json]) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            async with uploads.read(request) as fields:
                body = bodies.parse(fields, kind, {})
                return json_reply(await service.off_loop(len(body.text), work, body))

        return handle

    return [
        web.post("/parse_function_call", handler(ParseFunctionCall, parse_calls)),
        web.post("/separate_reasoning", handler(SeparateReasoning, separate)),
    ]
