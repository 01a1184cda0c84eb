"""`/tokenize` and `/detokenize`, which need no node."""

from collections.abc import Awaitable, Callable, Sequence, Sized
from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta, Raw, Struct

from kvrelay.protocol.errors import MalformedRequest, RequestError
from kvrelay.router.api import bodies, other_servers
from kvrelay.router.api.bodies import Json
from kvrelay.router.api.chat_asks import chat_of
from kvrelay.router.api.chat_requests import ChatRequest, parse_chat
from kvrelay.router.api.info import max_model_len
from kvrelay.router.api.model_names import model_named
from kvrelay.router.api.replies import Handler, encode, json_reply
from kvrelay.router.api.salts import salts_of
from kvrelay.router.api.uploads import Uploads
from kvrelay.router.markup.habits import Habits
from kvrelay.router.markup.tools import offer_of
from kvrelay.router.media.items import NO_MEDIA
from kvrelay.router.media.prompts import PromptMedia
from kvrelay.router.requests.options import check_ids
from kvrelay.router.requests.service import Service
from kvrelay.router.text.ids import Ids
from kvrelay.router.text.tokenizer import Tokenizer

MAX_CHARACTERS = 2**21  # of a request's texts, or of its ids as JSON
_UNSUPPORTED: bodies.Unsupported = {**NO_MEDIA, **other_servers.TOKENIZE}


class TokenizeRequest(Struct):
    prompt: str | Annotated[list[str], Meta(max_length=bodies.MAX_PROMPTS)]
    model: str | None = None
    add_special_tokens: bool = True


class DetokenizeRequest(Struct):
    tokens: Any  # see `bodies.as_id_batch`
    model: str | None = None
    skip_special_tokens: bool = True


def routes(service: Service, uploads: Uploads, habits: Habits) -> list[web.RouteDef]:
    tokenizer = service.tokenizer

    def count_chat(body: ChatRequest, media: PromptMedia | None) -> Json:
        offer = offer_of(body.tools, body.tool_choice, body.parallel_tool_calls)
        chat = chat_of(body, offer, habits)
        _checked_size([chat], "messages")
        ids = media.encode(tokenizer, chat, MAX_CHARACTERS) if media else tokenizer.encode(chat, MAX_CHARACTERS)
        return {"tokens": ids, "count": len(ids)}

    async def tokenize_chat(fields: Json) -> Json:
        if fields.get("prompt") is not None:
            raise RequestError("only one of `prompt` and `messages` may be set")
        body = parse_chat(fields)
        model_named(service, body.model)
        body.calls()  # checks their size
        if media := body.media():
            await service.media.load([(media, salts_of(body, 1)[0])])
        return await service.off_loop(len(encode(body)), count_chat, body, media)

    async def tokenize_texts(fields: Json) -> Json:
        if isinstance(fields.get("prompt"), Raw):  # a list that starts with no text, which is left unparsed
            raise MalformedRequest("`prompt` is a text, or a list of one or more texts")
        body = other_servers.parse(fields, TokenizeRequest, _UNSUPPORTED, {"add_special": "add_special_tokens"})
        model_named(service, body.model)
        texts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
        ids = await service.off_loop(
            _checked_size(texts, "prompt"), _encode_texts, texts, tokenizer, body.add_special_tokens
        )
        each: Json = {"tokens": ids, "count": [*map(len, ids)]}
        return {name: values[0] for name, values in each.items()} if isinstance(body.prompt, str) else each

    async def tokenize(fields: Json) -> Json:
        counted = await (tokenize_texts if fields.get("messages") is None else tokenize_chat)(fields)
        return counted | {"max_model_len": max_model_len(service)}

    async def detokenize(fields: Json) -> Json:
        body = bodies.parse(fields, DetokenizeRequest, {})
        model_named(service, body.model)
        lists, is_batch = bodies.as_id_batch(body.tokens, "tokens")
        texts = await service.off_loop(
            _checked_size(lists, "tokens"), _decode_ids, lists, tokenizer, body.skip_special_tokens
        )
        return {"text": texts if is_batch else texts[0]}

    def handler(answer: Callable[[Json], Awaitable[Json]]) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            tokenizer.require_text(request.path)
            async with uploads.read(request) as fields:
                return json_reply(await answer(fields))

        return handle

    answers = {"tokenize": tokenize, "detokenize": detokenize}
    return [web.post(f"{root}/{name}", handler(answer)) for root in ("", "/v1") for name, answer in answers.items()]


def _checked_size(prompts: Sequence[Sized], name: str) -> int:
    if (size := sum(map(len, prompts))) > MAX_CHARACTERS:
        raise RequestError(f"`{name}` has {size} characters; the limit is {MAX_CHARACTERS}")
    return size


def _encode_texts(texts: list[str], tokenizer: Tokenizer, add_special_tokens: bool) -> list[list[int]]:
    """A text may be longer than the context: finding that out is what the route is for."""
    return [tokenizer.encode(text, MAX_CHARACTERS, add_special_tokens) for text in texts]


def _decode_ids(lists: list[Ids], tokenizer: Tokenizer, skip_special_tokens: bool) -> list[str]:
    batch = [each.decode(MAX_CHARACTERS) for each in lists]
    for ids in batch:
        check_ids(ids, "`tokens`", tokenizer)
    return tokenizer.decode_all(batch, skip_special_tokens)
