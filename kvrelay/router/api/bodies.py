"""Decodes and checks the fields of a request's body."""

import codecs
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from kvrelay.protocol.errors import MalformedRequest, RequestError
from kvrelay.router.api.numbers import with_whole_numbers
from kvrelay.router.text.embeds import Embeds
from kvrelay.router.text.ids import Ids

T = TypeVar("T")
Json = dict[str, Any]

MAX_PROMPTS = 2048  # in one request, as for OpenAI's embeddings
_MAY_HOLD_IDS = ("prompt", "input_ids", "input_embeds", "input", "tokens")
_LIST_OF_LISTS = re.compile(rb"\[\s*+\[")
_LIST_OF_TABLES = re.compile(rb"\[\s*+\[\s*+\[")
_LIST_OF_NO_TEXTS = re.compile(rb'\[\s*+[^"]')
_decode_object = msgspec.json.Decoder(dict[str, Raw]).decode

# Fields that would change the output but are not implemented, each with the values at which it has no effect.
Unsupported = Mapping[str, tuple[object, ...]]


def decode_fields(body: bytearray) -> Json:
    """Decodes a JSON object. A list that may hold token ids or embeddings stays raw, to be decoded per prompt."""
    try:
        fields = _decode_object(memoryview(body)[3 * body.startswith(codecs.BOM_UTF8) :])
        return {name: raw if _holds_ids(name, raw) else msgspec.json.decode(raw) for name, raw in fields.items()}
    except ValueError as error:
        raise MalformedRequest(f"the body is not a JSON object in UTF-8: {error}") from None


def _holds_ids(name: str, raw: Raw) -> bool:
    return name in _MAY_HOLD_IDS and bool(_LIST_OF_NO_TEXTS.match(raw))


def parse(fields: Json, kind: type[T], unsupported: Unsupported) -> T:
    """Rejects `unsupported` fields, and validates the rest against the struct. A null counts as an absent field."""
    given = {name: value for name, value in fields.items() if value is not None}
    refuse(given, unsupported)
    return convert(given, kind)


def refuse(fields: Json, unsupported: Unsupported, place: str = "") -> None:
    """Raises if an unsupported field has a value with an effect. `place` is the object's path in the body."""
    for name in sorted(fields.keys() & unsupported.keys()):
        value = fields[name]  # 0 is not false here: `logprobs: 0` asks for the chosen tokens' logprobs
        neutral = (None, *unsupported[name])
        if not any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in neutral):
            raise RequestError(f"`{place}{name}` is not supported")


def convert(value: object, kind: type[T], name: str | None = None) -> T:
    """Like `msgspec.convert`, but accepts 2.0 for 2, and reports a validation error as the client's."""
    try:
        try:
            return msgspec.convert(value, kind, str_keys=True)
        except msgspec.ValidationError as error:
            if "got `float`" not in str(error):
                raise
            return msgspec.convert(with_whole_numbers(value, kind, MAX_PROMPTS), kind, str_keys=True)
    except msgspec.ValidationError as error:
        cause = str(error)
        if len(cause) > 400:  # The message can quote a value of any length, and ends with the field's path.
            cause = f"{cause[:200]}...{cause[-200:]}"
        raise MalformedRequest(f"`{name}`: {cause}" if name else cause) from error


def as_batch(prompt: object, name: str) -> tuple[Sequence[str | Ids], bool]:
    """Returns the prompts in a text, a list of token ids, or a list of either, and whether they came as a batch."""
    if isinstance(prompt, str):
        return [prompt], False
    if isinstance(prompt, list):
        return convert(_within_limit(prompt, name), list[str], name), True
    if not isinstance(prompt, Raw):
        raise MalformedRequest(f"`{name}` is a text, a list of token ids, or a list of either")
    if _LIST_OF_LISTS.match(prompt):
        return [Ids(each, name) for each in _within_limit(msgspec.json.decode(prompt, type=list[Raw]), name)], True
    return [Ids(prompt, name)], False


def as_id_batch(value: object, name: str) -> tuple[Sequence[str | Ids], bool]:
    """Like `as_batch`, for a field that takes no text."""
    if not isinstance(value, Raw):
        raise MalformedRequest(f"`{name}` is a list of token ids, or a list of those, and not text")
    return as_batch(value, name)


def as_embeds(value: object, name: str) -> tuple[Sequence[Embeds], bool]:
    """Returns the prompts in a list of embedding rows, or in a list of those, and whether they came as a batch."""
    if not isinstance(value, Raw):
        raise MalformedRequest(f"`{name}` is a list of rows of numbers, or a list of those")
    if _LIST_OF_TABLES.match(value):
        return [Embeds(each, name) for each in _within_limit(msgspec.json.decode(value, type=list[Raw]), name)], True
    return [Embeds(value, name)], False


def _within_limit(prompts: list[T], name: str) -> list[T]:
    if len(prompts) > MAX_PROMPTS:
        raise RequestError(f"`{name}` has {len(prompts)} prompts; the limit is {MAX_PROMPTS}")
    return prompts


def per_prompt(value: object, prompts: int, name: str) -> list[Any]:
    """Returns a value for each prompt, from a field that holds one for all prompts or a list with one for each."""
    if not isinstance(value, list):
        return [value] * prompts
    if len(value) != prompts:
        raise RequestError(f"`{name}` has {len(value)} entries for {prompts} prompts")
    return value


def token_limit(value: int | None, name: str) -> int | None:
    if value is not None and value < 0:
        raise RequestError(f"`{name}` must be at least 0, not {value}")
    return value
