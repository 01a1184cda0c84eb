"""SGLang's native route, `/generate`."""

import time
import uuid
from collections.abc import AsyncGenerator, Callable
from http import HTTPStatus
from typing import Any, TypeVar

from aiohttp import web
from msgspec import Struct

from kvrelay.protocol.errors import RequestError
from kvrelay.router.api import bodies
from kvrelay.router.api.replies import event_stream, json_reply, with_errors
from kvrelay.router.choice import Ask, Choice
from kvrelay.router.generation import Generation, Service
from kvrelay.router.options import Options

T = TypeVar("T")
Json = dict[str, Any]

_DEFAULT_NEW_TOKENS = 128
_UNSUPPORTED: bodies.Unsupported = {
    **bodies.UNSUPPORTED_ON_EVERY_ROUTE,
    **dict.fromkeys(["return_logprob", "return_prompt_token_ids", "background"], (False,)),
    **dict.fromkeys(["input_embeds", "token_ids_logprob", "image_data", "video_data", "audio_data"], ([],)),
    **dict.fromkeys(["data_parallel_rank", "routed_dp_rank", "disagg_prefill_dp_rank", "session_id"], ()),
    "top_logprobs_num": (0,),
}


class SamplingParams(Options, kw_only=True):
    max_new_tokens: int | None = None
    sampling_seed: int | None = None


class GenerateRequest(Struct):
    text: str | list[str] | None = None
    input_ids: list[Any] | None = None
    sampling_params: Json | list[Json] | None = None
    rid: str | list[str] | None = None
    stream: bool = False


class SglangRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service

    def routes(self) -> list[web.RouteDef]:
        generate = with_errors(self._generate, error_body)
        return [web.post("/generate", generate), web.put("/generate", generate)]

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        started = time.monotonic()
        body = bodies.parse(await bodies.read_object(request), GenerateRequest, _UNSUPPORTED)
        if body.text is not None and body.input_ids is None:
            prompts, is_batch = bodies.as_batch(body.text, "text")
        elif body.input_ids is not None and body.text is None:
            if any(isinstance(item, str) for item in body.input_ids[:1]):
                raise bodies.MalformedRequest("`input_ids` holds a string; text goes in `text`")
            prompts, is_batch = bodies.as_batch(body.input_ids, "input_ids")
        else:
            raise RequestError("exactly one of `text` and `input_ids` is needed")
        params = [
            _params(fields) for fields in _per_prompt(body.sampling_params or {}, len(prompts), "sampling_params")
        ]
        ids = _per_prompt(body.rid or uuid.uuid4().hex, len(prompts), "rid")
        if is_batch and not isinstance(body.rid, list):
            ids = [f"{rid}_{index}" for index, rid in enumerate(ids)]
        encoded = await self._service.encode(prompts)
        asks = [Ask(prompt, each, each.max_new_tokens) for prompt, each in zip(encoded, params, strict=True)]

        def describe(choice: Choice) -> Json:
            return _result(choice, ids[choice.index], started)

        with self._service.generate(asks) as generation:
            if body.stream:
                return await event_stream(request, _events(generation, describe, is_batch), error_body)
            await generation.finish()
        results = [describe(choice) for choice in generation.choices]
        return json_reply(results if is_batch else results[0])


def _params(fields: Json) -> SamplingParams:
    if unknown := fields.keys() - SamplingParams.__struct_fields__ - bodies.UNSUPPORTED_SAMPLING.keys():
        raise RequestError(f"`sampling_params` has no field {min(unknown)[:200]!r}")
    # Here alone, null differs from absent: it means as many tokens as fit.
    params = bodies.parse({"max_new_tokens": _DEFAULT_NEW_TOKENS} | fields, SamplingParams, bodies.UNSUPPORTED_SAMPLING)
    bodies.token_limit(params.max_new_tokens, "max_new_tokens")
    if params.sampling_seed is not None:
        params.seed = params.sampling_seed
    return params


def _per_prompt(value: T | list[T], prompts: int, name: str) -> list[T]:
    if not isinstance(value, list):
        return [value] * prompts
    if len(value) != prompts:
        raise RequestError(f"`{name}` has {len(value)} entries for {prompts} prompts")
    return value


async def _events(
    generation: Generation, describe: Callable[[Choice], Json], is_batch: bool
) -> AsyncGenerator[Json, None]:
    """Each event holds all of its choice so far."""
    async for choice, _ in generation:
        yield describe(choice) | ({"index": choice.index} if is_batch else {})


def _result(choice: Choice, rid: str, started: float) -> Json:
    meta: Json = {
        "id": rid,
        "finish_reason": None,
        "prompt_tokens": len(choice.prompt),
        "completion_tokens": len(choice.tokens),
        "cached_tokens": choice.cached_tokens,
        "weight_version": "default",
    }
    if choice.finish:
        detail = {"matched": choice.matched} if choice.finish == "stop" else {"length": len(choice.tokens)}
        meta |= {"finish_reason": {"type": choice.finish, **detail}, "e2e_latency": time.monotonic() - started}
    return {"text": choice.text, "output_ids": choice.tokens, "meta_info": meta}


def error_body(error: RequestError) -> Json:
    """SGLang 1.0 puts a malformed body's cause straight under `error`; 0.5 has the flat fields. All are given."""
    fields = {"message": str(error), "type": HTTPStatus(error.status).phrase.replace(" ", ""), "code": error.status}
    nested = str(error) if isinstance(error, bodies.MalformedRequest) else fields | {"retryable": error.status == 503}
    return {"error": nested, "object": "error", **fields}
