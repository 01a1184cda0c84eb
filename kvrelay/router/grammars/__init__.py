"""The options that constrain an answer, and the grammar that each stands for. Nodes compile it."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.extras import Grammar
from kvrelay.router.grammars import lark
from kvrelay.router.grammars.gbnf import from_gbnf, is_gbnf
from kvrelay.router.grammars.lark import Markers, Schema
from kvrelay.router.grammars.tags import from_tag

_FIELDS = ("json_schema", "regex", "ebnf", "structural_tag", "response_format")
_TAG_FIELDS = ("structures", "triggers", "format", "at_least_one")


class NamedSchema(Struct):
    """The `json_schema` of a `response_format`. It is enforced whatever `strict` says."""

    schema: Schema | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    schema: Schema | None = None  # where llama.cpp's clients put it
    structures: list[Any] | None = None
    triggers: list[Any] | None = None
    format: Any = None
    at_least_one: bool | None = None

    def to_lark(self, markers: Markers) -> str:
        if self.type == "structural_tag":
            return from_tag({name: getattr(self, name) for name in _TAG_FIELDS}, markers)
        schema = self.json_schema.schema if self.json_schema else self.schema
        if schema is None and self.type == "json_schema":
            raise ValueError("the type json_schema needs `json_schema.schema`")
        return "start: " + lark.json({"type": "object"} if schema is None else schema)


class Constraints(Struct, kw_only=True):
    """The structured output options of every generating route. At most one may be set; an empty string is unset."""

    json_schema: Schema | None = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: str | dict[str, Any] | None = None
    response_format: ResponseFormat | None = None

    def constraint(self) -> str | None:
        """The name of the one field that is set, if any."""
        if not (self.regex or self.ebnf or self.response_format) and self.json_schema is self.structural_tag is None:
            return None
        given = [name for name in _FIELDS if getattr(self, name) not in (None, "")]
        if self.response_format and self.response_format.type == "text":
            given.remove("response_format")
        if len(given) > 1:
            raise RequestError(f"only one of `{'` and `'.join(given)}` may be set")
        return given[0] if given else None

    def has_structural_tag(self) -> bool:
        return bool(self.structural_tag or (self.response_format and self.response_format.type == "structural_tag"))

    def constraint_size(self) -> int:
        """The constraint's size in bytes of JSON, with which the time to translate it grows."""
        return len(msgspec.json.encode([getattr(self, name) for name in _FIELDS]))

    def grammar(self, markers: Markers = lark.NO_MARKERS) -> Grammar | None:
        """The constraint as a Lark grammar. A large one takes a tenth of a second, so call this on a thread."""
        if (field := self.constraint()) is None:
            return None
        with lark.blaming(field):
            return Grammar(lark.within_limit(self._to_lark(field, markers)), field)

    def _to_lark(self, field: str, markers: Markers) -> str:
        value = getattr(self, field)
        if isinstance(value, str):
            value = lark.within_limit(value)
        match field:
            case "json_schema":
                return "start: " + lark.json(value)
            case "regex":
                return "start: " + lark.regex(value)
            case "ebnf":
                value = value.removeprefix("\N{BYTE ORDER MARK}")
                return from_gbnf(value) if is_gbnf(value) else lark.from_client(value)
            case "structural_tag":
                return from_tag(lark.as_object(value), markers)
        return ResponseFormat.to_lark(value, markers)
