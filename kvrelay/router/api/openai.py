"""OpenAI's routes."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from aiohttp import web

from kvrelay.protocol.errors import RequestError
from kvrelay.router.api import bodies
from kvrelay.router.api.intake import Intake, Job
from kvrelay.router.api.openai_requests import UNSUPPORTED, ChatRequest, CompletionRequest, Request, StreamOptions
from kvrelay.router.api.replies import encode, json_reply
from kvrelay.router.api.streams import Events
from kvrelay.router.choice import Ask, Choice
from kvrelay.router.generation import Generation
from kvrelay.router.service import Service
from kvrelay.router.text.tokenizer import Chat

Json = dict[str, Any]

_GAP = "\0"
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class OpenAiRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._started = int(time.time())

    def routes(self, intake: Intake) -> list[web.RouteDef]:
        return [
            web.post("/v1/chat/completions", intake.handler(self._chat, error_body)),
            web.post("/v1/completions", intake.handler(self._complete, error_body)),
            web.get("/v1/models", self._models),
        ]

    async def _models(self, _request: web.Request) -> web.Response:
        model = {"id": self._service.model, "object": "model", "created": self._started, "owned_by": "kvrelay"}
        return json_reply({"object": "list", "data": [model]})

    async def _complete(self, fields: Json, request_id: str) -> Job:
        body = bodies.parse(fields, CompletionRequest, UNSUPPORTED)
        head = self._head(body, f"cmpl-{request_id}", "text_completion")
        prompts, _ = bodies.as_batch(body.prompt, "prompt")
        max_tokens = body.token_limit(default=16)
        generation = await self._service.prepare([Ask(prompt, body, max_tokens) for prompt in prompts], body.priority)
        return _job(generation, body, head, _text)

    async def _chat(self, fields: Json, request_id: str) -> Job:
        body = bodies.parse(fields, ChatRequest, UNSUPPORTED)
        head = self._head(body, f"chatcmpl-{request_id}", "chat.completion.chunk" if body.stream else "chat.completion")
        chat = Chat([message.for_template() for message in body.messages])
        generation = await self._service.prepare([Ask(chat, body, body.token_limit(default=None))], body.priority)
        return _job(generation, body, head, _delta if body.stream else _message)

    def _head(self, body: Request, reply_id: str, kind: str) -> Json:
        model = self._service.model
        if body.model and body.model not in (model, PurePosixPath(model).name, "default"):  # SGLang's clients say so
            raise RequestError(f"`model` {body.model[:200]!r} is not served here; {model!r} is", 404)
        return {"id": reply_id, "object": kind, "created": int(time.time()), "model": model}


Content = Callable[[Choice, str], Json]  # a route's way of putting text into a choice


def _text(_choice: Choice, text: str) -> Json:
    return {"text": text}


def _message(_choice: Choice, text: str) -> Json:
    return {"message": {"role": "assistant", "content": text}}


def _delta(choice: Choice, text: str) -> Json:
    is_first = len(text) == choice.characters
    return {"delta": {"role": "assistant", "content": text} if is_first else {"content": text}}


def _choice(choice: Choice, content: Json) -> Json:
    return {"index": choice.index, **content, "logprobs": None, "finish_reason": choice.finish}


def _timings(choices: list[Choice]) -> Json:
    """Beside `choices`, so that equal answers still have equal choices."""
    return {"choice_timings": [choice.timeline.breakdown() for choice in choices]}


def _job(generation: Generation, body: Request, head: Json, content: Content) -> Job:
    options = body.stream_options or StreamOptions()
    chunks = _chunks(generation.choices, options, head, content) if body.stream else None
    return Job(generation, chunks, partial(_whole, generation.choices, head, content))


def _whole(choices: list[Choice], head: Json, content: Content) -> Json:
    answers = [_choice(each, content(each, each.text)) for each in choices]
    return {**head, "choices": answers, "usage": _usage(choices), **_timings(choices)}


def _chunks(choices: list[Choice], options: StreamOptions, head: Json, content: Content) -> Events:
    moulds: dict[Choice, tuple[bytes, bytes]] = {}  # most of a choice's chunks differ only in their text

    def chunk(choice: Choice, text: str) -> bytes:
        usage = _usage([choice]) if options.continuous_usage_stats else None
        fields = {**head, "choices": [_choice(choice, content(choice, text))], "usage": usage}
        return encode(fields | _timings([choice]) if choice.finish else fields)

    def of_step(choice: Choice, text: str) -> bytes | None:
        if not (text or choice.finish):
            return None
        if choice.finish or options.continuous_usage_stats or len(text) == choice.characters:
            return chunk(choice, text)
        if choice not in moulds:
            before, _, after = chunk(choice, _GAP).rpartition(encode(_GAP))
            moulds[choice] = before, after
        return encode(text).join(moulds[choice])

    def at_end() -> list[bytes]:
        return [encode({**head, "choices": [], "usage": _usage(choices)})] if options.include_usage else []

    return Events(of_step, at_end)


def _usage(choices: list[Choice]) -> Json:
    prompt, completion = sum(len(c.prompt) for c in choices), sum(len(c.tokens) for c in choices)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in choices)},
    }


def error_body(error: RequestError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"error": {"message": str(error), "type": kind, "param": None, "code": None}}
