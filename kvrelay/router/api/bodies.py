"""Reads request bodies."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from kvrelay.protocol.errors import RequestError

T = TypeVar("T")

MAX_BODY_BYTES = 16 * 2**20
MAX_PROMPTS = 1024  # in one request

# Options that would change the answer but are not built, each with the values at which it changes nothing.
Unsupported = Mapping[str, tuple[object, ...]]

UNSUPPORTED_SAMPLING: Unsupported = {
    "n": (1,),
    "min_p": (0,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "min_new_tokens": (0,),
    "no_stop_trim": (False,),
    "spaces_between_special_tokens": (True,),
    "stream_interval": (1,),
    "stop_regex": ([],),
    **dict.fromkeys(["json_schema", "regex", "ebnf", "structural_tag", "custom_params"], ()),
}
UNSUPPORTED_ON_EVERY_ROUTE: Unsupported = {
    "return_hidden_states": (False,),
    "priority": (0,),
    **dict.fromkeys(["lora_path", "session_params", "custom_logit_processor", "cache_salt", "extra_key"], ()),
}


class MalformedRequest(RequestError):
    """The body is not JSON, or not of the route's shape."""


async def read_object(request: web.Request) -> dict[str, Any]:
    """The body as JSON, whatever its content type says: `curl -d` calls it a form."""
    try:
        return msgspec.json.decode((await request.read()).decode("utf-8-sig"), type=dict[str, Any])
    except web.HTTPRequestEntityTooLarge as error:
        raise RequestError(f"the body is over the limit of {MAX_BODY_BYTES // 2**20} MiB", 413) from error
    except RecursionError as error:
        raise MalformedRequest("the body's JSON is nested too deeply") from error
    except (ValueError, web.RequestPayloadError) as error:
        raise MalformedRequest(f"the body is not a JSON object in UTF-8: {error}") from error


def parse(fields: dict[str, Any], kind: type[T], unsupported: Unsupported) -> T:
    """A null means that the field is not set."""
    given = {name: value for name, value in fields.items() if value is not None}
    for name in sorted(given.keys() & unsupported.keys()):
        value = given[name]  # 0 is not false here: `logprobs: 0` asks for the chosen tokens' logprobs
        if not any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in unsupported[name]):
            raise RequestError(f"`{name}` is not supported")
    return convert(given, kind)


def convert(value: object, kind: type[T], name: str | None = None) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise MalformedRequest(f"`{name}`: {error}" if name else str(error)) from error


def as_batch(prompt: str | list[Any], name: str) -> tuple[list[str] | list[list[int]], bool]:
    """The prompts in a text, a list of ids, or a list of either; and whether it was such a list."""
    if isinstance(prompt, str):
        return [prompt], False
    if not prompt or not isinstance(prompt[0], str | list):
        return [convert(prompt, list[int], name)], False
    if len(prompt) > MAX_PROMPTS:
        raise RequestError(f"`{name}` has {len(prompt)} prompts; the limit is {MAX_PROMPTS}")
    if isinstance(prompt[0], str):
        return convert(prompt, list[str], name), True
    return convert(prompt, list[list[int]], name), True


def token_limit(value: int | None, name: str) -> int | None:
    if value is not None and value < 0:
        raise RequestError(f"`{name}` must be at least 0, not {value}")
    return value
