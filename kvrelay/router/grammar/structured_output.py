"""Structured output (guided or constrained decoding): the grammar that each kind of constraint stands for.

A JSON schema, regex, EBNF grammar, structural tag or `response_format` becomes Lark here. Decode nodes compile that.
"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from kvrelay.protocol.sampling_params import Grammar
from kvrelay.router.grammar import lark
from kvrelay.router.grammar.gbnf import gbnf_to_lark, is_gbnf
from kvrelay.router.grammar.lark import Markers, SchemaInput

MAX_STRUCTURES = 256
_TAG_FIELDS = ("structures", "triggers", "format", "at_least_one")


class NamedSchema(Struct):
    """The `json_schema` of a `response_format`. It is enforced whatever `strict` says."""

    schema: SchemaInput | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    schema: SchemaInput | None = None  # where llama.cpp's clients put it
    structures: list[Any] | None = None
    triggers: list[Any] | None = None
    format: Any = None
    at_least_one: bool | None = None

    def to_lark(self, markers: Markers) -> str:
        if self.type == "structural_tag":
            return _structural_tag_to_lark({name: getattr(self, name) for name in _TAG_FIELDS}, markers)
        schema = self.json_schema.schema if self.json_schema else self.schema
        if schema is None and self.type == "json_schema":
            raise ValueError("the type json_schema needs `json_schema.schema`")
        return "start: " + lark.json({"type": "object"} if schema is None else schema)


def constraint_to_grammar(field: str, value: Any, markers: Markers) -> Grammar:
    """Translates the value of a request's structured output field."""
    with lark.as_request_error(field):
        return Grammar(lark.within_limit(constraint_to_lark(field, value, markers)), field)


def constraint_to_lark(field: str, value: Any, markers: Markers) -> str:
    if isinstance(value, str):
        value = lark.within_limit(value)
    match field:
        case "json_schema":
            return "start: " + lark.json(value)
        case "regex":
            return "start: " + lark.regex(value)
        case "ebnf":
            value = value.removeprefix("\N{BYTE ORDER MARK}")
            return gbnf_to_lark(value) if is_gbnf(value) else lark.sanitize(value)
        case "structural_tag":
            return _structural_tag_to_lark(lark.as_object(value), markers)
    return ResponseFormat.to_lark(value, markers)


_Delimiter = Annotated[str, Meta(max_length=1024)]


class _Structure(Struct):
    begin: _Delimiter
    schema: lark.SchemaInput
    end: _Delimiter


class _StructuralTag(Struct):
    """Free text, in which a trigger commits the model to one of the structures."""

    structures: Annotated[list[_Structure], Meta(min_length=1, max_length=MAX_STRUCTURES)]
    triggers: Annotated[list[_Delimiter], Meta(min_length=1, max_length=MAX_STRUCTURES)]


def _structural_tag_to_lark(fields: dict[str, Any], markers: lark.Markers) -> str:
    if fields.get("format") is not None:
        raise ValueError("`format` is not supported; give `structures` and `triggers`")
    if fields.get("at_least_one"):
        raise ValueError("`at_least_one` is not supported")
    lark.within_limit(lark.quoted(fields))
    tag = msgspec.convert(fields, _StructuralTag)
    triggers = list(dict.fromkeys(tag.triggers))
    for trigger in triggers:
        if not (trigger and any(each.begin.startswith(trigger) for each in tag.structures)):
            raise ValueError(f"the trigger {trigger!r} is empty, or starts no `begin`")
    rules = [f"trigger_{at}[lazy]: TEXT {lark.quoted(trigger)}" for at, trigger in enumerate(triggers)]
    alternatives = []
    for index, each in enumerate(tag.structures):
        matching = [at for at, trigger in enumerate(triggers) if each.begin.startswith(trigger)]
        if len(matching) != 1:
            raise ValueError(f"the `begin` {each.begin!r} must start with exactly one of `triggers`")
        rules.append(f"body_{index}: {lark.json(each.schema)} {lark.literal(each.end, markers)}")
        rest = each.begin.removeprefix(triggers[matching[0]])
        alternatives.append(f"trigger_{matching[0]} {lark.literal(rest, markers)} body_{index}")
        if each.begin.startswith(tuple(markers)):
            alternatives.append(f"TEXT {lark.literal(each.begin, markers)} body_{index}")
    return "\n".join([f"start: ({' | '.join(alternatives)})* TEXT", lark.TEXT, *rules])
