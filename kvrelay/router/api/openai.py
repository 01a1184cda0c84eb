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

_GAP = "\0"  # stands for the text in a mould


class Form(ABC):
    """A route's way of showing one request's choices. What it returns may set `logprobs` and `finish_reason`."""

    is_plain = True  # between the first and the last, chunks differ only in their text, and none is without

    @abstractmethod
    def whole(self, choice: Choice) -> Json: ...

    @abstractmethod
    def step(self, choice: Choice, text: str) -> Json | None:
        """The choice has just gained this text. None if there is nothing to send yet."""


def head_of(model: str, reply_id: str, kind: str) -> Json:
    return {"id": reply_id, "object": kind, "created": int(time.time()), "model": model}


def job_of(generation: Generation, body: Request, head: Json, form: Form) -> Job:
    options = body.stream_options or StreamOptions()
    chunks = _chunks(generation.choices, options, head, form) if body.stream else None
    return Job(generation, chunks, partial(_whole, generation.choices, head, form), is_plain=form.is_plain)


def _choice(choice: Choice, content: Json) -> Json:
    fields = {"index": choice.index, "logprobs": None, "finish_reason": choice.finish, **content}
    return fields | {"matched_stop": choice.matched} if choice.finish else fields


def _timings(choices: list[Choice]) -> Json:
    """They stand outside `choices`, so that equal answers still have equal choices."""
    return {"choice_timings": [choice.timeline.breakdown() for choice in choices]}


def _whole(choices: list[Choice], head: Json, form: Form) -> Json:
    answers = [_choice(each, form.whole(each)) for each in choices]
    return {**head, "choices": answers, "usage": _usage(choices), **_timings(choices)}


def _chunks(choices: list[Choice], options: StreamOptions, head: Json, form: Form) -> Events:
    moulds: dict[Choice, tuple[bytes, bytes]] = {}  # the JSON before and after the text, which most chunks share

    def chunk(choice: Choice, text: str) -> bytes | None:
        if (content := form.step(choice, text)) is None:
            return None
        usage = _usage([choice]) if options.continuous_usage_stats else None
        fields = {**head, "choices": [_choice(choice, content)], "usage": usage}
        return encode(fields | _timings([choice]) if choice.finish else fields)

    def of_plain_step(choice: Choice, text: str) -> bytes | None:
        if not (text or choice.finish):
            return None
        if choice.finish or options.continuous_usage_stats or len(text) == choice.characters:
            return chunk(choice, text)
        if choice not in moulds:
            before, _, after = (chunk(choice, _GAP) or b"").rpartition(encode(_GAP))
            moulds[choice] = before, after
        return encode(text).join(moulds[choice])

    def at_end() -> list[bytes]:
        return [encode({**head, "choices": [], "usage": _usage(choices)})] if options.include_usage else []

    return Events(paced(of_plain_step if form.is_plain else chunk, choices), at_end)


def _usage(choices: list[Choice]) -> Json:
    """A prompt counts once, however many choices it has."""
    firsts = choices[:: choices[0].samples]
    prompt, completion = sum(len(c.prompt) for c in firsts), sum(len(c.tokens) for c in choices)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in firsts)},
    }
