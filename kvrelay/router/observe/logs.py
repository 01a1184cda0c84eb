"""Says what became of a request, in as much detail as is wanted."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from kvrelay.protocol.extras import Extras
from kvrelay.router.observe.visit import Visit
from kvrelay.router.requests.choice import Choice
from kvrelay.router.routing.courses import Leg

log = logging.getLogger(__name__)

Json = dict[str, Any]
Decode = Callable[[list[int]], str]

EVERYTHING = 3
_SHORT = 2048  # characters


@dataclass(slots=True)
class RequestLog:
    """Logs failed attempts and, with `--log-requests`, every request."""

    decode: Decode
    is_on: bool
    level: int

    def observe(self, visit: Visit) -> None:
        for choice in visit.choices:
            for number, attempt in enumerate(choice.timeline.legs, 1):
                if attempt.failure and visit.status != 429:  # an overloaded cluster needs no flood of lines as well
                    fields = {
                        "request_id": visit.id,
                        "sequence": choice.index,
                        "attempt": number,
                        **_describe_attempt(attempt),
                    }
                    log.warning("an attempt failed", extra={"fields": fields})
        if self.is_on:
            log.info("a request ended", extra={"fields": describe(visit, self.level, self.decode)})


def describe(visit: Visit, level: int, decode: Decode) -> Json:
    """The levels are SGLang's: 0 is metadata, 1 adds sampling parameters, 2 adds shortened texts, and 3 full texts."""
    return {
        "request_id": visit.id,
        "route": visit.route,
        "status": visit.status,
        "error": visit.error if level >= 2 else visit.redacted_error,
        "began": round(visit.unix_time, 6),
        "seconds": round(visit.ended - visit.began, 6),
        "sequences": [_describe_sequence(choice, level, decode) for choice in visit.choices],
    }


def _describe_sequence(choice: Choice, level: int, decode: Decode) -> Json:
    fields: Json = {
        "prompt_tokens": len(choice.prompt),
        "cached_tokens": choice.cached_tokens,
        "completion_tokens": len(choice.tokens),
        "finish_reason": choice.finish,
        "timings": msgspec.to_builtins(choice.timeline.breakdown()) if choice.timeline.last_token else None,
        "attempts": [_describe_attempt(attempt) for attempt in choice.timeline.legs],
    }
    if level >= 1:
        fields["sampling"] = msgspec.to_builtins(choice.sampling) | {"stop": choice.stops, "n": choice.samples}
        if choice.extras:
            fields["sampling"] |= _describe_options(choice.extras, level)
    prompt = [] if choice.extras and choice.extras.embeds else choice.prompt  # their ids stand for no text
    if level == 2:
        ids = prompt if len(prompt) <= 2 * _SHORT else prompt[:_SHORT] + prompt[-_SHORT:]
        fields |= {"prompt": _shorten(decode(ids)), "text": _shorten(choice.text)}
    if level == EVERYTHING:
        fields |= {"prompt": decode(prompt), "text": choice.text}
        fields |= {"input_ids": prompt, "output_ids": choice.tokens}
    return fields


def _describe_options(extras: Extras, level: int) -> Json:
    """A grammar and a plug-in's parameters are a client's own text, so they appear only with the full prompt."""
    fields: Json = {"input_embeds": True} if extras.embeds else {}
    if extras.media:
        fields["media_tokens"] = sum(piece.rows for piece in extras.media)
    if extras.shaping:
        fields |= msgspec.to_builtins(extras.shaping, str_keys=True)
        if fields.pop("processor_params", None) and level == EVERYTHING:
            fields["processor_params"] = extras.shaping.processor_params.decode()
    if extras.grammar:
        fields["grammar"] = (
            msgspec.to_builtins(extras.grammar) if level == EVERYTHING else {"field": extras.grammar.field}
        )
    if extras.wanted:
        fields["wanted"] = msgspec.to_builtins(extras.wanted)
    return fields


def _describe_attempt(attempt: Leg) -> Json:
    return {
        "room": str(attempt.room),  # most readers of JSON would round it
        "decode_node": attempt.decode,
        "prefill_node": attempt.prefill,
        "seconds": attempt.ended and round(attempt.ended - attempt.started, 6),
        "failure": attempt.failure,
    }


def _shorten(text: str) -> str:
    return text if len(text) <= _SHORT else f"{text[: _SHORT // 2]} ... {text[-_SHORT // 2 :]}"
