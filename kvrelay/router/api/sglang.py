"""SGLang's native route, `/generate`."""

from http import HTTPStatus
from typing import Annotated, Any, TypeVar

from aiohttp import web
from msgspec import Meta, Raw, Struct

from kvrelay.protocol.errors import MalformedRequest, RequestError
from kvrelay.protocol.messages import Priority
from kvrelay.router.api import bodies
from kvrelay.router.api.intake import Intake, Job
from kvrelay.router.api.replies import encode
from kvrelay.router.api.streams import Events
from kvrelay.router.choice import Ask, Choice
from kvrelay.router.options import Options
from kvrelay.router.service import Service

T = TypeVar("T")
Json = dict[str, Any]
Rid = Annotated[str, Meta(max_length=256)]  # every event repeats it

PATH = "/generate"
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
    text: str | Annotated[list[str], Meta(min_length=1)] | None = None
    input_ids: Any = None  # see `bodies.as_batch`
    sampling_params: Json | list[Json] | None = None
    rid: Rid | list[Rid] | None = None
    priority: Priority = 0
    stream: bool = False


class SglangRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service

    def routes(self, intake: Intake) -> list[web.RouteDef]:
        generate = intake.handler(self._generate, error_body)
        return [web.post(PATH, generate), web.put(PATH, generate)]

    async def _generate(self, fields: Json, request_id: str) -> Job:
        body = bodies.parse(fields, GenerateRequest, _UNSUPPORTED)
        if body.text is not None and body.input_ids is None:
            prompts, is_batch = bodies.as_batch(body.text, "text")
        elif body.input_ids is not None and body.text is None:
            if not isinstance(body.input_ids, Raw):
                raise MalformedRequest("`input_ids` is a list of ids, or a list of those; text goes in `text`")
            prompts, is_batch = bodies.as_batch(body.input_ids, "input_ids")
        else:
            raise RequestError("exactly one of `text` and `input_ids` is needed")
        given = body.sampling_params or {}
        if isinstance(given, list):
            params = [_params(each) for each in _one_each(given, len(prompts), "sampling_params")]
        else:
            params = [_params(given)] * len(prompts)
        rid = body.rid or request_id
        if isinstance(rid, list):
            ids = _one_each(rid, len(prompts), "rid")
        else:
            ids = [f"{rid}_{index}" for index in range(len(prompts))] if is_batch else [rid]
        asks = [Ask(p, each, each.max_new_tokens, each.grammar()) for p, each in zip(prompts, params, strict=True)]
        generation = await self._service.prepare(asks, body.priority)

        def describe(choice: Choice) -> Json:
            return _result(choice, ids[choice.index])

        def event(choice: Choice, _text: str) -> bytes:
            """It holds all of its choice so far."""
            return encode(describe(choice) | ({"index": choice.index} if is_batch else {}))

        def whole() -> Json | list[Json]:
            results = [describe(choice) for choice in generation.choices]
            return results if is_batch else results[0]

        return Job(generation, Events(event) if body.stream else None, whole)


def _params(fields: Json) -> SamplingParams:
    if unknown := fields.keys() - SamplingParams.__struct_fields__ - bodies.UNSUPPORTED_SAMPLING.keys():
        raise RequestError(f"`sampling_params` has no field {min(unknown)[:200]!r}")
    # Here alone, null differs from absent: it means as many tokens as fit.
    params = bodies.parse({"max_new_tokens": _DEFAULT_NEW_TOKENS} | fields, SamplingParams, bodies.UNSUPPORTED_SAMPLING)
    bodies.token_limit(params.max_new_tokens, "max_new_tokens")
    if params.sampling_seed is not None:
        params.seed = params.sampling_seed
    return params


def _one_each(value: list[T], prompts: int, name: str) -> list[T]:
    if len(value) != prompts:
        raise RequestError(f"`{name}` has {len(value)} entries for {prompts} prompts")
    return value


def _result(choice: Choice, rid: str) -> Json:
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
        timings = choice.timeline.breakdown()
        meta |= {"finish_reason": {"type": choice.finish, **detail}, "e2e_latency": timings.total, "timings": timings}
    return {"text": choice.text, "output_ids": choice.tokens, "meta_info": meta}


def error_body(error: RequestError) -> Json:
    """SGLang 1.0 puts a malformed body's cause straight under `error`; 0.5 has the flat fields. All are given."""
    fields = {"message": str(error), "type": HTTPStatus(error.status).phrase.replace(" ", ""), "code": error.status}
    retryable = error.status in (408, 429, 503)
    nested = str(error) if isinstance(error, MalformedRequest) else fields | {"retryable": retryable}
    return {"error": nested, "object": "error", **fields}
