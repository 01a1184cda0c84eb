"""`structured_outputs`: vLLM's object for structured output, and the grammar that it stands for."""

import re
from typing import Annotated, Any

from msgspec import Meta, Struct

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.json_schemas import subschemas
from kvrelay.protocol.sampling_params import Grammar
from kvrelay.router.grammar import lark
from kvrelay.router.grammar.lark import Markers, SchemaInput
from kvrelay.router.grammar.structured_output import constraint_to_lark

MAX_CHOICES = 4096

_KINDS = "json", "json_object", "regex", "choice", "grammar", "structural_tag"
_OWN_NAMES = {"grammar": "ebnf"}
# A pattern that takes the empty string: one whitespace character, or a class of them, which may be left out.
_OPTIONAL_WHITESPACE = re.compile(r"(?:(?:\\[nrst]|[ \n\r\t])|\[(?:\\[nrst]|[ \n\r\t])+\])(?:[*?]|\{0?,\d{1,4}\})")


class StructuredOutputs(Struct):
    """Exactly one kind of constraint, and options for JSON. Another kind has no use for those."""

    json: SchemaInput | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1, max_length=MAX_CHOICES)] | None = None
    grammar: str | None = None
    structural_tag: str | dict[str, Any] | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    whitespace_pattern: Annotated[str, Meta(max_length=256)] | None = None

    @property
    def is_json(self) -> bool:
        return self.json is not None or bool(self.json_object)

    def to_grammar(self, markers: Markers) -> Grammar:
        given = [kind for kind in _KINDS if getattr(self, kind) is not None and getattr(self, kind) is not False]
        if len(given) != 1:
            raise RequestError(f"`structured_outputs` needs exactly one of {', '.join(_KINDS)}")
        kind, field = given[0], f"structured_outputs.{given[0]}"
        with lark.as_request_error(field):
            if self.is_json:
                text = "start: " + lark.json(self._schema(), is_compact=self._is_compact())
            elif self.choice:
                text = _choice_to_lark(self.choice, markers)
            else:
                if self.structural_tag and (self._is_compact() or self.disable_additional_properties):
                    raise ValueError("the options for whitespace and additional properties are not supported with it")
                text = constraint_to_lark(_OWN_NAMES.get(kind, kind), getattr(self, kind), markers)
            return Grammar(lark.within_limit(text), field)

    def _schema(self) -> SchemaInput:
        if self.json is None:
            return {"type": "object"}
        if not self.disable_additional_properties:
            return self.json
        schema = lark.as_object(self.json if isinstance(self.json, str) else lark.quoted(self.json))  # a copy
        for part in subschemas(schema):
            if "properties" in part or "patternProperties" in part:
                part.setdefault("additionalProperties", False)
        return schema

    def _is_compact(self) -> bool:
        """Whether JSON must do without the optional space after a comma or colon, which is its only whitespace."""
        if (pattern := self.whitespace_pattern) and not _OPTIONAL_WHITESPACE.fullmatch(pattern):
            raise RequestError(
                "`structured_outputs.whitespace_pattern` can only be empty, or optional whitespace such as `[ \\n]*`"
            )
        return bool(self.disable_any_whitespace) or (pattern is not None and not re.fullmatch(pattern, " "))


def _choice_to_lark(choices: list[str], markers: Markers) -> str:
    """Choices share one terminal, which is cheaper than a rule each. A terminal cannot hold a marker's token."""
    lark.within_limit("".join(choices))
    literals = [lark.literal(choice, markers) for choice in dict.fromkeys(choices) if choice]
    plain, marked = ([each for each in literals if ("<[" in each) == has_marker] for has_marker in (False, True))
    alternatives = [*marked, *["CHOICE"] * bool(plain), *['""'] * ("" in choices)]
    return f"start: {' | '.join(alternatives)}" + (f"\nCHOICE: {' | '.join(plain)}" if plain else "")
