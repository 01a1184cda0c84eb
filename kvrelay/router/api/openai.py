"""What OpenAI's generating routes share: the reply around its choices, whole or in chunks."""

import time
from abc import ABC, abstractmethod
from functools import partial

from kvrelay.router.api.bodies import Json
from kvrelay.router.api.intake import Job
from kvrelay.router.api.openai_requests import Request, StreamOptions
from kvrelay.router.api.pacing import paced
from kvrelay.router.api.replies import encode
from kvrelay.router.api.streams import Events
from kvrelay.router.requests.choice import Choice
from kvrelay.router.requests.generation import Generation

_PLACEHOLDER = "\0"  # placeholder for the text in a chunk template


class Form(ABC):
    """Formats one request's choices for a route. A result may set `logprobs` and `finish_reason`."""

    is_plain = True  # The chunks between the first and the last differ only in their text, which is never empty.

    @abstractmethod
    def whole(self, choice: Choice) -> Json: ...

    @abstractmethod
    def step(self, choice: Choice, text: str) -> Json | None:
        """Formats the text that the choice has just gained. Returns None if there is nothing to send yet."""


def head_of(model: str, reply_id: str, kind: str) -> Json:
    return {"id": reply_id, "object": kind, "created": int(time.time()), "model": model}


def job_of(generation: Generation, body: Request, head: Json, formatter: Form) -> Job:
    options = body.stream_options or StreamOptions()
    chunks = _sse_format(generation.choices, options, head, formatter) if body.stream else None
    return Job(
        generation, chunks, partial(_full_response, generation.choices, head, formatter), is_plain=formatter.is_plain
    )


def _choice_json(choice: Choice, content: Json) -> Json:
    fields = {"index": choice.index, "logprobs": None, "finish_reason": choice.finish, **content}
    return fields | {"matched_stop": choice.matched} if choice.finish else fields


def _timings(choices: list[Choice]) -> Json:
    """Timings stand outside `choices`, so that equal outputs still have equal choices."""
    return {"choice_timings": [choice.timeline.breakdown() for choice in choices]}


def _full_response(choices: list[Choice], head: Json, formatter: Form) -> Json:
    answers = [_choice_json(each, formatter.whole(each)) for each in choices]
    return {**head, "choices": answers, "usage": _usage(choices), **_timings(choices)}


def _sse_format(choices: list[Choice], options: StreamOptions, head: Json, formatter: Form) -> Events:
    chunk_templates: dict[
        Choice, tuple[bytes, bytes]
    ] = {}  # the JSON before and after the text, which most chunks share

    def chunk(choice: Choice, text: str) -> bytes | None:
        if (content := formatter.step(choice, text)) is None:
            return None
        usage = _usage([choice]) if options.continuous_usage_stats else None
        fields = {**head, "choices": [_choice_json(choice, content)], "usage": usage}
        return encode(fields | _timings([choice]) if choice.finish else fields)

    def plain_chunk(choice: Choice, text: str) -> bytes | None:
        if not (text or choice.finish):
            return None
        if choice.finish or options.continuous_usage_stats or len(text) == choice.characters:
            return chunk(choice, text)
        if choice not in chunk_templates:
            before, _, after = (chunk(choice, _PLACEHOLDER) or b"").rpartition(encode(_PLACEHOLDER))
            chunk_templates[choice] = before, after
        return encode(text).join(chunk_templates[choice])

    def at_end() -> list[bytes]:
        return [encode({**head, "choices": [], "usage": _usage(choices)})] if options.include_usage else []

    return Events(paced(plain_chunk if formatter.is_plain else chunk, choices), at_end)


def _usage(choices: list[Choice]) -> Json:
    """Counts a prompt once, however many choices it has."""
    firsts = choices[:: choices[0].samples]
    prompt, completion = sum(len(c.prompt) for c in firsts), sum(len(c.tokens) for c in choices)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in firsts)},
    }
