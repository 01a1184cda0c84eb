"""The grammar that holds a model to `tool_choice` and to its tools' schemas, in any `ToolCallFormat`."""

import re
from contextlib import suppress
from itertools import count
from typing import Any

from kvrelay.protocol.reply_formats import ParameterFormat, ToolCallFormat
from kvrelay.protocol.sampling_params import MAX_GRAMMAR_CHARACTERS
from kvrelay.router.chat.tool_arguments import (
    CDATA_END,
    CDATA_START,
    PlainString,
    constraints,
    json_types,
    key_pattern,
    lenient_reader,
    plain_string,
    without_null,
)
from kvrelay.router.chat.tool_choice import FunctionDefinition, ToolSelection
from kvrelay.router.grammar import lark
from kvrelay.router.grammar.json_schema.time_limit import check_time

_Schema = dict[str, Any]

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_ANY_OBJECT = lark.json({"type": "object"})
_OTHER_RULES_CHARACTERS = 4096  # an upper bound on the rules around the calls, those for reasoning included
_MAX_PARAMETERS = 256  # of a function whose grammar lists them one by one
_MAX_COUNTED_ITEMS = 2**10  # the highest `minItems` or `maxItems` of an array in a format's own syntax
_MAX_DEPTH = 4  # to which nested values are written in a format's own syntax, and not as JSON
_MAX_INLINED_CHARACTERS = 2**13  # of the schemas that a `$ref` is replaced by for that purpose
_DEFINITIONS = ("$defs", "definitions")
_IGNORED_KEYWORDS = {"title", "description", "default", "examples", "$schema", "$comment", *_DEFINITIONS}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", *_IGNORED_KEYWORDS}
_ARRAY_KEYWORDS = {"type", "items", "minItems", "maxItems", *_IGNORED_KEYWORDS}
_OTHER_REFERENCE = re.compile(r'"\$?ref":"(?!#/(?:\$defs|definitions)/)')
_NO_CDATA = f"~({lark.quoted(CDATA_START)} TEXT)"
_CALL_NUMBERS = {"{index}": "/[0-9]{1,4}/", "{id}": "/[a-zA-Z0-9]{9}/"}


def tool_call_grammar(
    selection: ToolSelection, call_format: ToolCallFormat, answer: str | None, markers: lark.Markers
) -> str:
    """The Lark grammar that enforces `tool_choice`. `answer` constrains a reply without calls, if given.

    A required call must come first: a model that may write text before it, but may not stop, runs to its token limit.
    """
    calls = _CallRules(call_format, markers)
    call = calls.any_of(selection, MAX_GRAMMAR_CHARACTERS - _OTHER_RULES_CHARACTERS - len(answer or ""))
    opener, lead, trail, closer = map(
        calls.literal, (call_format.opener, call_format.lead, call_format.trail, call_format.closer)
    )
    if call_format.lead == "[":  # some of Mistral's tokenizers put a space before the bracket
        lead = f'" "? {lead}'
    if call_format.header:  # it may hold the name, so each call's rule has it
        opener = lead = ""
    separator, block_separator = (
        (None, None) if selection.is_single else (call_format.separator, call_format.block_separator)
    )
    more = "" if separator is None else f"({calls.literal(separator)} call)*"
    more_blocks = "" if block_separator is None else f"({calls.literal(block_separator)} {opener} block)*"
    rules = [
        f"calls: {lead} call {more} {trail}",
        f"block: calls {closer}",
        f"blocks: {opener} block {more_blocks}",
        f"call: {call}",
        *calls.rules,
        lark.TEXT,
    ]
    bare = " | calls" if call_format.opener_is_optional else ""
    if selection.is_required:
        return "\n".join([f"start: blocks{bare}", *rules])
    if answer or call_format.header:
        return "\n".join(
            ["start: blocks | answer", *rules, lark.nested("answer", answer or f"start: TEXT\n{lark.TEXT}")]
        )
    text = "TEXT"
    if call_format.opener_is_optional:  # text must not start as a call does
        text = "PROSE"
        rules.append(rf"PROSE: /\s*([^{re.escape((call_format.lead or call_format.head)[0])}\s](?s:.*))?/")
    may_go_on = not (selection.is_single or bare) and (
        call_format.closer or call_format.trail or block_separator is not None
    )
    start = "(text block)* TEXT" if may_go_on else f"{text} | text block{bare}"
    return "\n".join([f"start: {start}", *rules, lark.text_until("text", call_format.opener, markers, text)])


class _CallRules:
    """Builds the Lark for calls. `rules` collects the definitions that it refers to."""

    def __init__(self, call_format: ToolCallFormat, markers: lark.Markers) -> None:
        self.rules: list[str] = []
        self._format, self._numbers, self.inlining_room = call_format, count(), _MAX_INLINED_CHARACTERS
        self._markers = {text: token for text, token in markers.items() if text in call_format.markup}
        self._any_arguments = _ANY_OBJECT
        if parameters := call_format.parameters:
            self._any_arguments = self._any_parameters(parameters)

    def any_of(self, selection: ToolSelection, room: int) -> str:
        """The rule for one call. A required call follows even a non-strict tool's schema, if that fits in `room`."""
        lark.within_limit(lark.quoted([each.parameters for each in selection.functions if each.strict]))
        calls = []
        for each in selection.functions:
            calls.append(self._call(each, self._arguments(each) if each.strict else self._any_arguments))
            if (room := room - len(calls[-1]) - len(" | ")) < -MAX_GRAMMAR_CHARACTERS:
                lark.within_limit("".join(calls))
        room -= len("\n".join(self.rules))
        for at, function in enumerate(selection.functions):
            if selection.is_required and not function.strict:
                kept = len(self.rules)
                with suppress(ValueError, RecursionError):
                    if (size := len(lark.quoted(_arguments_schema(function)))) > room:
                        continue
                    room -= size  # also if it fails, so that the work is bounded
                    call = self._call(function, self._arguments(function))
                    if (growth := len("\n".join([call, *self.rules[kept:]])) - len(calls[at]) - size) <= room:
                        calls[at], room, kept = call, room - growth, len(self.rules)
                del self.rules[kept:]
        return " | ".join(calls)

    def _call(self, function: FunctionDefinition, arguments: str) -> str:
        call_format = self._format
        head = call_format.head
        if call_format.header:
            head = call_format.header + call_format.opener + call_format.lead + head
        head = self.spelled(head.replace("{name}", "\0"), call_format.spelled_name(function.name), _CALL_NUMBERS)
        return f"{head} {arguments} {self.literal(call_format.tail)}"

    def _arguments(self, function: FunctionDefinition) -> str:
        """A strict schema that cannot be enforced parameter by parameter is enforced on one JSON object.

        Any error therefore comes from the whole schema, and gives the keyword's place in it.
        """
        schema, is_strict = _arguments_schema(function), bool(function.strict)
        if parameters := self._format.parameters:
            with suppress(ValueError):
                if (listed := _ParameterRules(self, parameters, schema, is_strict).listed(schema, depth=0)) is not None:
                    return listed
            if not is_strict:
                return self._any_arguments
        try:
            return lark.json(schema, is_strict)
        except ValueError as error:
            raise ValueError(f"in the function {function.name[:64]!r}, {error}") from None

    def string(self, string: PlainString, end: str) -> str:
        """The Lark for a string without quotes, and the markup that ends it."""
        if string.choices:
            return f"({' | '.join(map(lark.quoted, string.choices))}) {self.literal(end)}"
        if not string.min_length and string.max_length is None:
            return self.any_string
        name, most = f"rule_{next(self._numbers)}", "" if string.max_length is None else string.max_length
        body = f"/(?s:.{{{string.min_length},{most}}})/ & ~(TEXT {lark.quoted(end.strip())} TEXT)"
        body += f" & {_NO_CDATA}" if self._format.parameters and self._format.parameters.takes_cdata else ""
        self.rules += [f"{name.upper()}: {body}", lark.text_until(name, end.rstrip(), self._markers, name.upper())]
        return f"{name} {self.literal(end[len(end.rstrip()) :])}"

    def _any_parameters(self, parameters: ParameterFormat) -> str:
        """Defines the rules for a string and for arguments that no schema constrains."""
        end = parameters.end or parameters.quote or '"'
        if parameters.takes_cdata:
            self.rules += [
                f"any_text: bare | cdata\nBARE: TEXT & {_NO_CDATA}\nCDATA: {lark.quoted(CDATA_START)} TEXT",
                lark.text_until("bare", end, self._markers, "BARE"),
                lark.text_until("cdata", CDATA_END + end, self._markers, "CDATA"),
            ]
        else:
            self.rules.append(lark.text_until("any_text", end.strip(), self._markers))
        self.any_string = f"any_text {self.literal(end[len(end.rstrip()) :])}"
        fields = {"{key}": lark.regex(key_pattern(parameters)), "{is_string}": '("true" | "false")'}
        key = self.spelled(parameters.key, "", fields)
        if parameters.item_key:
            closing = self.spelled(parameters.closing_tag, "", fields)
            self.rules.append(f"any_element: {key} (any_text | any_element+ {self.literal(end)}) {closing}")
            return "any_element*"
        if parameters.end:
            return self.rule(f"({key} {self.any_string})*")
        string = r"""/"([^"\\]|\\.)*"/ | /'([^'\\]|\\.)*'/"""
        string += f" | {self.literal(parameters.quote)} any_text" if parameters.quote else ""
        self.rules += [
            rf"any_scalar: {string} | /true|false|null|True|False|None|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/",
            f"any_pair: ({key} | ({string}) /: ?/) any_value"
            if parameters.quote
            else f"any_pair: ({string}) /: ?/ any_value",
            'any_value: any_scalar | "[" (any_value (/, ?/ any_value)*)? "]" | "{" (any_pair (/, ?/ any_pair)*)? "}"',
        ]
        return self.rule(f"({key} any_value (/, ?/ {key} any_value)*)?")

    def spelled(self, markup: str, text: str, fields: dict[str, str] | None = None) -> str:
        """The Lark for markup, with a client's `text` in place of NUL, and the Lark in `fields` for its fields."""
        parts, escaped = re.split(r"(\{\w+\})", markup), lark.quoted(text)[1:-1]
        return " ".join((fields or {}).get(part) or self.literal(part).replace(r"\u0000", escaped) for part in parts)

    def literal(self, markup: str) -> str:
        """Where `end` also starts each tag, it is always a lexeme of its own: the lexer cannot go back to its end."""
        parameters = self._format.parameters
        parts = re.split(f"({re.escape(parameters.end)})", markup) if parameters and parameters.item_key else [markup]
        return " ".join(lark.literal(part, self._markers) for part in parts if part)

    def rule(self, body: str) -> str:
        self.rules.append(f"{(name := f'rule_{next(self._numbers)}')}: {body}")
        return name


class _ParameterRules:
    """Builds the Lark for one function's arguments, in a format that writes them one by one."""

    def __init__(self, calls: _CallRules, parameters: ParameterFormat, root: _Schema, is_strict: bool) -> None:
        self._calls, self._format, self._reader, self._is_strict = calls, parameters, lenient_reader(root), is_strict

    def listed(self, schema: _Schema, depth: int) -> str | None:
        """The Lark for an object's properties, in order. None if its schema does more than list them."""
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not (isinstance(properties, dict) and isinstance(required, list)) or len(properties) > _MAX_PARAMETERS:
            return None
        keys, text = key_pattern(self._format), lark.quoted(schema)
        definitions = len(lark.quoted([self._reader.root.get(key) for key in _DEFINITIONS]))
        if (
            (self._is_strict and not schema.keys() <= _OBJECT_KEYWORDS)
            or not (properties or schema.get("additionalProperties") is False)
            or not all(isinstance(key, str) and key in properties for key in required)
            or not all(re.fullmatch(keys, key) and isinstance(each, dict) for key, each in properties.items())
            or any(isinstance(each.get("required"), bool) or "optional" in each for each in properties.values())
            or _OTHER_REFERENCE.search(text)
            or text.count('"$ref"') * definitions > MAX_GRAMMAR_CHARACTERS // 4
        ):
            return None
        separator, listed, has_required = self._calls.literal(self._format.separator), "", False
        for key in sorted(properties, key=str.lower) if self._format.quote else properties:  # Gemma's are sorted
            parameter = self._parameter(key, properties[key], depth)
            if has_required or not separator:
                listed += f" {separator} {parameter}" if key in required else f" ({separator} {parameter})?"
            elif key in required:
                listed, has_required = f"({listed} {separator})? {parameter}" if listed else parameter, True
            else:  # so far, `listed` stands for at least one parameter
                parameter = self._calls.rule(parameter)
                listed = self._calls.rule(f"{listed} ({separator} {parameter})? | {parameter}") if listed else parameter
        return f"{listed}?" if listed and separator and not has_required else listed

    def _parameter(self, key: str, schema: _Schema, depth: int) -> str:
        check_time()
        closing = self._calls.spelled(self._format.closing_tag.replace("{key}", "\0"), key)
        return f"{self._key_and_value(key, schema, depth)} {closing}"

    def _key_and_value(self, key: str, schema: _Schema, depth: int) -> str:
        def before(is_string: bool) -> str:
            return self._calls.spelled(
                self._format.key.replace("{is_string}", lark.quoted(is_string)).replace("{key}", "\0"), key
            )

        if not self._format.end:
            return f"{before(False)} {self._literal_value(schema, depth)}"
        end = self._calls.literal(self._format.end)
        if not (string := self._string_of(schema)):
            nested = self._nested(schema, depth) if self._format.item_key else None
            return f"{before(False)} {nested or self._json(schema)} {end}"
        written = f"{before(True)} {self._calls.string(string, self._format.end)}"
        if "{is_string}" in self._format.key and not self._is_strict and len(json_types(schema, self._reader)) > 1:
            return f"({written} | {before(False)} {self._calls.any_string})"
        if string.is_nullable and ("{is_string}" in self._format.key or string != PlainString(None, 0, None, True)):
            return f'({written} | {before(False)} "null" {end})'
        return written

    def _literal_value(self, schema: _Schema, depth: int) -> str:
        if not self._format.quote or depth > _MAX_DEPTH:
            return self._json(schema)
        types = json_types(schema, self._reader)
        if not self._is_strict and "string" in types and types - {"string", "null"}:
            return "any_value"
        if string := self._string_of(schema):
            written = f"{self._calls.literal(self._format.quote)} {self._calls.string(string, self._format.quote)}"
            return f'({written} | "null")' if string.is_nullable else written
        return self._nested(schema, depth) or self._json(schema)

    def _nested(self, schema: _Schema, depth: int) -> str | None:
        """The Lark for a simple array or object in the format's own syntax. Other values are enforced as JSON."""
        if depth > _MAX_DEPTH:
            return None
        schema, is_nullable = without_null(schema)
        if "$ref" in schema and self._calls.inlining_room > 0:
            schema = constraints(schema, self._reader) or schema
            self._calls.inlining_room -= len(lark.quoted(schema))
        written = None
        if schema.get("type") == "array":
            written = self._array(schema, depth + 1)
        elif schema.get("type") == "object" and (listed := self.listed(schema, depth + 1)):
            written = listed if self._format.item_key else f'"{{" {listed} "}}"'
        return f'({written} | "null")' if written and is_nullable else written

    def _array(self, schema: _Schema, depth: int) -> str | None:
        """The Lark for an array whose schema only gives its items and their number, or else None."""
        keywords = _ARRAY_KEYWORDS if self._is_strict else {*_ARRAY_KEYWORDS, "uniqueItems"}  # which is then skipped
        items, low, high = schema.get("items"), schema.get("minItems", 0), schema.get("maxItems", _MAX_COUNTED_ITEMS)
        has_counts = type(low) is type(high) is int and 0 <= low <= high <= _MAX_COUNTED_ITEMS and high > 1
        if not (schema.keys() <= keywords and isinstance(items, dict) and has_counts):
            return None
        if self._format.item_key:
            item, separator = self._calls.rule(self._parameter(self._format.item_key, items, depth)), ""
        else:
            item, separator = self._calls.rule(self._literal_value(items, depth)), '","'
        more = f"{{{max(low - 1, 0)},{high - 1 if 'maxItems' in schema else ''}}}"
        listed = f"({item} ({separator} {item}){more}){'' if low else '?'}"
        return listed if self._format.item_key else f'"[" {listed} "]"'

    def _json(self, schema: _Schema) -> str:
        if schema.get("type") == "boolean" and schema.keys() - _IGNORED_KEYWORDS == {"type"}:
            return '("true" | "false" | "True" | "False")'  # many templates show a model Python's
        if '"$ref"' in lark.quoted(schema):
            schema = schema | {key: self._reader.root[key] for key in _DEFINITIONS if key in self._reader.root}
        return lark.json(schema, self._is_strict)

    def _string_of(self, schema: _Schema) -> PlainString | None:
        """How a value is enforced as a string without quotes. For a function that is not strict, any string can be."""
        string = plain_string(schema, self._reader, self._format)
        if self._is_strict or (string and string.choices):
            return string
        types = json_types(schema, self._reader)
        return PlainString(None, 0, None, "null" in types) if "string" in types else string


def _arguments_schema(function: FunctionDefinition) -> dict[str, Any]:
    """The JSON schema of a function's arguments, which are always an object, even if its own would allow null."""
    schema = {key: value for key, value in (function.parameters or {}).items() if not key.endswith("nullable")}
    if function.strict and "object" not in str(schema.get("type", "object")).lower():
        raise ValueError(f"the `parameters` of {function.name!r} are not of the type object")
    is_empty = not any(value for key, value in schema.items() if key not in ("type", "title", "description"))
    return _NO_ARGUMENTS if is_empty and schema.get("additionalProperties") != {} else schema | {"type": "object"}
