"""OpenAI's routes."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Callable
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from aiohttp import web
from msgspec import Meta, Struct

from kvrelay.protocol.errors import RequestError
from kvrelay.router.api import bodies
from kvrelay.router.api.replies import event_stream, json_reply, with_errors
from kvrelay.router.choice import Ask, Choice
from kvrelay.router.generation import Generation, Service
from kvrelay.router.options import Options

Json = dict[str, Any]

_UNSUPPORTED: bodies.Unsupported = {
    **bodies.UNSUPPORTED_SAMPLING,
    **bodies.UNSUPPORTED_ON_EVERY_ROUTE,
    **dict.fromkeys(["echo", "continue_final_message", "include_stop_str_in_output"], (False,)),
    **dict.fromkeys(["tools", "functions"], ([],)),
    **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
    **dict.fromkeys(["audio", "chat_template", "reasoning_effort", "prompt_logprobs", "web_search_options"], ()),
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"], ()),
    **dict.fromkeys(["bad_words", "allowed_token_ids"], ([],)),
    **dict.fromkeys(["add_special_tokens", "truncate_prompt_tokens"], ()),
    "use_beam_search": (False,),
    "logprobs": (False,),
    "best_of": (1,),
    "min_tokens": (0,),
    "top_logprobs": (0,),
    "suffix": ("",),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
}


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Request(Options, kw_only=True):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None

    def token_limit(self, default: int | None) -> int | None:
        for name in ("max_completion_tokens", "max_tokens"):
            if getattr(self, name) is not None:
                return bodies.token_limit(getattr(self, name), name)
        return default


class CompletionRequest(Request, kw_only=True):
    prompt: str | list[Any]


class TextPart(Struct):
    type: Literal["text"]
    text: str


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[Any] | None = None

    def for_template(self) -> dict[str, str]:
        if self.tool_calls:
            raise RequestError("`tool_calls` is not supported")
        if self.content is None and self.role != "assistant":
            raise RequestError(f"a {self.role} message needs `content`")
        text = "\n".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        message = {"role": "system" if self.role == "developer" else self.role, "content": text or ""}
        return message | ({"name": self.name} if self.name else {})


class ChatRequest(Request, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]


class OpenAiRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._started = int(time.time())

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/chat/completions", with_errors(self._chat, error_body)),
            web.post("/v1/completions", with_errors(self._complete, error_body)),
            web.get("/v1/models", self._models),
        ]

    async def _models(self, _request: web.Request) -> web.Response:
        model = {"id": self._service.model, "object": "model", "created": self._started, "owned_by": "kvrelay"}
        return json_reply({"object": "list", "data": [model]})

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body = bodies.parse(await bodies.read_object(request), CompletionRequest, _UNSUPPORTED)
        head = self._head(body, "cmpl", "text_completion")
        prompts, _ = bodies.as_batch(body.prompt, "prompt")
        max_tokens = body.token_limit(default=16)
        asks = [Ask(prompt, body, max_tokens) for prompt in await self._service.encode(prompts)]
        with self._service.generate(asks) as generation:
            if body.stream:
                return await event_stream(request, _chunks(generation, body, head, _text), error_body)
            return await _whole(generation, head, _text)

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        body = bodies.parse(await bodies.read_object(request), ChatRequest, _UNSUPPORTED)
        head = self._head(body, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")
        max_tokens = body.token_limit(default=None)
        messages = [message.for_template() for message in body.messages]
        prompt = await asyncio.to_thread(self._service.tokenizer.encode_chat, messages)
        with self._service.generate([Ask(prompt, body, max_tokens, continues_prompt=False)]) as generation:
            if body.stream:
                return await event_stream(request, _chunks(generation, body, head, _delta), error_body)
            return await _whole(generation, head, _message)

    def _head(self, body: Request, id_prefix: str, kind: str) -> Json:
        model = self._service.model
        if body.model and body.model not in (model, PurePosixPath(model).name, "default"):  # SGLang's clients say so
            raise RequestError(f"`model` {body.model[:200]!r} is not served here; {model!r} is", 404)
        return {"id": f"{id_prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


Content = Callable[[Choice, str], Json]  # a route's way of putting text into a choice


def _text(_choice: Choice, text: str) -> Json:
    return {"text": text}


def _message(_choice: Choice, text: str) -> Json:
    return {"message": {"role": "assistant", "content": text}}


def _delta(choice: Choice, text: str) -> Json:
    is_first = len(text) == len(choice.text)
    return {"delta": {"role": "assistant", "content": text} if is_first else {"content": text}}


def _choice(choice: Choice, content: Json) -> Json:
    return {"index": choice.index, **content, "logprobs": None, "finish_reason": choice.finish}


async def _whole(generation: Generation, head: Json, content: Content) -> web.Response:
    await generation.finish()
    choices = [_choice(choice, content(choice, choice.text)) for choice in generation.choices]
    return json_reply({**head, "choices": choices, "usage": _usage(generation.choices)})


async def _chunks(generation: Generation, body: Request, head: Json, content: Content) -> AsyncGenerator[Json, None]:
    options = body.stream_options or StreamOptions()
    async for choice, text in generation:
        if text or choice.finish:
            usage = _usage([choice]) if options.continuous_usage_stats else None
            yield {**head, "choices": [_choice(choice, content(choice, text))], "usage": usage}
    if options.include_usage:
        yield {**head, "choices": [], "usage": _usage(generation.choices)}


def _usage(choices: list[Choice]) -> Json:
    prompt, completion = sum(len(c.prompt) for c in choices), sum(len(c.tokens) for c in choices)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in choices)},
    }


def error_body(error: RequestError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"error": {"message": str(error), "type": kind, "param": None, "code": None}}
