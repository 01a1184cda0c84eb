"""The text routes that need no node: `/tokenize`, `/detokenize`, `/parse_function_call`, `/separate_reasoning`."""

from collections.abc import Awaitable, Callable, Sequence, Sized
from typing import Annotated, Any, TypeVar

from aiohttp import web
from msgspec import Meta, Raw, Struct

from kvrelay.protocol.errors import MalformedRequest, RequestError
from kvrelay.protocol.reply_formats import REASONING_FORMATS, TOOL_CALL_FORMATS, ReasoningParserName, ToolCallParserName
from kvrelay.router.chat.capabilities import ChatCapabilities
from kvrelay.router.chat.reasoning_parser import ReasoningParser
from kvrelay.router.chat.request import ChatRequest, parse_chat
from kvrelay.router.chat.service import MAX_TOKENIZED_CHARACTERS, ChatService
from kvrelay.router.chat.tool_call_parser import parse_whole_reply
from kvrelay.router.chat.tool_choice import Tools
from kvrelay.router.generation.input_processor import InputProcessor
from kvrelay.router.generation.options import check_token_ids
from kvrelay.router.http import bodies, shared_fields
from kvrelay.router.http.app import Route, RouteDoc
from kvrelay.router.http.bodies import BodyReader, Json
from kvrelay.router.http.responses import HttpHandler, json_response, native_error, openai_error
from kvrelay.router.http.shared_fields import max_model_len, resolve_model_name
from kvrelay.router.media.inputs import NO_MEDIA
from kvrelay.router.tokenizer import TokenIdsPrompt, Tokenizer

MAX_CHARACTERS = MAX_TOKENIZED_CHARACTERS  # of a request's texts, or of its ids as JSON
_UNSUPPORTED: bodies.Unsupported = {**NO_MEDIA, **shared_fields.UNSUPPORTED_IN_TOKENIZE}


MAX_TEXT_CHARACTERS = 2**20


class TokenizeRequest(Struct):
    prompt: str | Annotated[list[str], Meta(max_length=bodies.MAX_PROMPTS)]
    model: str | None = None
    add_special_tokens: bool = True


class DetokenizeRequest(Struct):
    tokens: Any  # see `bodies.as_id_batch`
    model: str | None = None
    skip_special_tokens: bool | None = None  # by default SGLang's `text` skips them, and vLLM's `prompt` does not


def tokenize_routes(service: ChatService, reader: BodyReader) -> list[Route]:
    processor, tokenizer = service.processor, service.processor.tokenizer

    async def tokenize_chat(fields: Json) -> Json:
        if fields.get("prompt") is not None:
            raise RequestError("only one of `prompt` and `messages` may be set")
        ids = await service.tokenize(parse_chat(fields))
        return {"tokens": ids, "count": len(ids)}

    async def tokenize_texts(fields: Json) -> Json:
        if isinstance(fields.get("prompt"), Raw):  # a list that starts with no text, which is left unparsed
            raise MalformedRequest("`prompt` is a text, or a list of one or more texts")
        body = shared_fields.parse_with_aliases(
            fields, TokenizeRequest, _UNSUPPORTED, {"add_special": "add_special_tokens"}
        )
        resolve_model_name(processor, body.model)
        texts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
        ids = await processor.run_in_thread(
            _checked_size(texts, "prompt"), _encode_texts, texts, tokenizer, body.add_special_tokens
        )
        each: Json = {"tokens": ids, "count": [*map(len, ids)]}
        return {name: values[0] for name, values in each.items()} if isinstance(body.prompt, str) else each

    async def tokenize(fields: Json) -> Json:
        counted = await (tokenize_texts if fields.get("messages") is None else tokenize_chat)(fields)
        return counted | {"max_model_len": max_model_len(processor)}

    async def detokenize(fields: Json) -> Json:
        body = bodies.parse(fields, DetokenizeRequest, {})
        resolve_model_name(processor, body.model)
        lists, is_batch = bodies.as_id_batch(body.tokens, "tokens")
        each = await processor.run_in_thread(
            _checked_size(lists, "tokens"), _decode_ids, lists, tokenizer, body.skip_special_tokens
        )
        return each if is_batch else {name: texts[0] for name, texts in each.items()}

    def handler(answer: Callable[[Json], Awaitable[Json]]) -> HttpHandler:
        async def handle(request: web.Request) -> web.Response:
            tokenizer.require_text(request.path)
            async with reader.read(request) as fields:
                return json_response(await answer(fields))

        return handle

    tokenize_doc = RouteDoc("Turn texts or a chat into token ids", [TokenizeRequest, ChatRequest])
    detokenize_doc = RouteDoc(
        "Turn token ids into text", [DetokenizeRequest], field_types={"tokens": bodies.TOKEN_IDS_TYPES}
    )
    return [
        Route("POST", "/tokenize", handler(tokenize), tokenize_doc, errors=native_error),
        Route("POST", "/v1/tokenize", handler(tokenize), tokenize_doc, errors=openai_error),
        Route("POST", "/detokenize", handler(detokenize), detokenize_doc, errors=native_error),
        Route("POST", "/v1/detokenize", handler(detokenize), detokenize_doc, errors=openai_error),
    ]


def _checked_size(prompts: Sequence[Sized], name: str) -> int:
    if (size := sum(map(len, prompts))) > MAX_CHARACTERS:
        raise RequestError(f"`{name}` has {size} characters; the limit is {MAX_CHARACTERS}")
    return size


def _encode_texts(texts: list[str], tokenizer: Tokenizer, add_special_tokens: bool) -> list[list[int]]:
    """A text may be longer than the context: finding that out is what the route is for."""
    return [tokenizer.encode(text, MAX_CHARACTERS, add_special_tokens) for text in texts]


def _decode_ids(lists: list[TokenIdsPrompt], tokenizer: Tokenizer, skip_special_tokens: bool | None) -> Json:
    batch = [each.decode(MAX_CHARACTERS) for each in lists]
    for ids in batch:
        check_token_ids(ids, "`tokens`", tokenizer)
    text = tokenizer.decode_batch(batch, skip_special_tokens is not False)
    return {"text": text, "prompt": tokenizer.decode_batch(batch, False) if skip_special_tokens is None else text}


class _TextRequest(Struct):
    text: Annotated[str, Meta(max_length=MAX_TEXT_CHARACTERS)]


class ParseFunctionCallRequest(_TextRequest):
    tools: Tools = []
    tool_call_parser: ToolCallParserName | None = None


class SeparateReasoningRequest(_TextRequest):
    reasoning_parser: ReasoningParserName


_T = TypeVar("_T", bound=_TextRequest)


def parser_routes(processor: InputProcessor, reader: BodyReader, capabilities: ChatCapabilities) -> list[Route]:
    def parse_calls(body: ParseFunctionCallRequest) -> Json:
        if not (body.tool_call_parser or capabilities.supports_auto_tool_choice):
            raise RequestError("`tool_call_parser` is needed, as this router has none of its own")
        indices = {tool.function.name: at for at, tool in enumerate(body.tools)}
        for call_format in TOOL_CALL_FORMATS.get(body.tool_call_parser or "", [capabilities.call_format]):
            parts = parse_whole_reply(body.text, call_format, body.tools)
            if not all(isinstance(each, str) for each in parts):
                break
        calls = [
            {"tool_index": indices[str(each.name)], "name": each.name, "parameters": each.arguments}
            for each in parts
            if not isinstance(each, str)
        ]
        return {"normal_text": "".join(each for each in parts if isinstance(each, str)), "calls": calls}

    def separate(body: SeparateReasoningRequest) -> Json:
        tags = REASONING_FORMATS[body.reasoning_parser]
        pieces = ReasoningParser(tags, tags.start).feed(body.text, is_last=True)
        reasoning, text = ("".join(piece for kind, piece in pieces if kind == wanted) for wanted in (True, False))
        return {"reasoning_text": reasoning, "text": text}

    def route(path: str, summary: str, kind: type[_T], work: Callable[[_T], Json]) -> Route:
        async def handle(request: web.Request) -> web.Response:
            async with reader.read(request) as fields:
                body = bodies.parse(fields, kind, {})
                return json_response(await processor.run_in_thread(len(body.text), work, body))

        return Route("POST", path, handle, RouteDoc(summary, [kind]), errors=native_error)

    return [
        route("/parse_function_call", "Find the tool calls in a text", ParseFunctionCallRequest, parse_calls),
        route("/separate_reasoning", "Part a text's reasoning from its answer", SeparateReasoningRequest, separate),
    ]
