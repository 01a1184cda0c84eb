"""Tool arguments that a model writes one by one: their types by the tool's schema, and their translation to JSON."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from typing import Any

import msgspec

from kvrelay.protocol.reply_formats import ParameterFormat, ToolCallFormat
from kvrelay.router.chat.stream_cursor import Parsing, StreamCursor, is_json
from kvrelay.router.grammar.json_schema.reader import SchemaReader, read_types
from kvrelay.router.grammar.json_schema.time_limit import check_time

_Schema = dict[str, Any]
Types = frozenset[str]  # of JSON; "number" stands for those that are not written as integers

ANY_TYPE: Types = frozenset(("string", "integer", "number", "boolean", "null", "object", "array"))
NAME = r"""[^\s<>"(){}\[\]]{1,256}"""  # of a function, unless it is written as a JSON string
SPACE = r"\s{0,64}"

_MAX_BRANCHES = 64  # of one schema, that are looked at
_MAX_NESTING = 32  # of parameters; deeper ones are read as text
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "readOnly", "writeOnly"}
_TYPES_BY_START = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}
_TYPES_BY_CLASS = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object", list: "array"}
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_SCALAR = r"(?:[Tt]rue|[Ff]alse|null|None|-?[0-9][0-9.eE+-]{0,400})"
_WORD = re.compile(r"[^,:=()\[\]{}<]*")
_BRACKETS = {"{": "{", "[": "[", "(": "[", "}": "}", "]": "]", ")": "]"}
_ESCAPE = r"(?s)\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|[^uxU])"
_AFTER_STRING = SPACE + r"[,:)\]}]"
CDATA_START, CDATA_END = "<![CDATA[", "]]>"


@dataclass(frozen=True, slots=True)
class PlainString:
    """A schema for a string, or null, that is simple enough to be enforced on a string without quotes."""

    choices: list[str] | None
    min_length: int
    max_length: int | None
    is_nullable: bool


@dataclass(frozen=True, slots=True, eq=False)
class Signature:
    """What the parser needs of the schema of a function's arguments, or of one value. A recursive one has cycles."""

    types: Types = ANY_TYPE
    parameters: dict[str | None, "Signature"] = field(default_factory=dict)  # None is for those that are not listed

    def of(self, key: str) -> "Signature":
        return self.parameters.get(key) or self.parameters.get(None) or Signature()


def lenient_reader(root: _Schema) -> SchemaReader:
    """Reads a function's schema as its grammar does, but leaves it to the grammar to refuse a bad one."""
    return SchemaReader(root, is_strict=False, may_have_ids=b'id"' in msgspec.json.encode(root))


def signature(root: _Schema, is_strict: bool, parameters: ParameterFormat | None) -> Signature:
    """A strict function's grammar puts a string in quotes, as JSON, unless it is a `PlainString`."""
    if parameters is None or (is_strict and not parameters.end):
        return Signature()
    reader = lenient_reader(root)

    def types_of(schema: object) -> Types:
        check_time()
        if not is_strict:
            return json_types(schema, reader)
        if string := plain_string(schema, reader, parameters):
            return frozenset({"string", "null"} if string.is_nullable else {"string"})
        return json_types(schema, reader) - {"string"}

    function = Signature()
    pending: list[tuple[Signature, list[object]]] = [(function, [root])]
    known: dict[tuple[int, ...], Signature] = {}
    for outer, outer_schemas in pending:
        check_time()
        for key, schemas in _parameter_schemas(outer_schemas, reader, parameters.item_key).items():
            if (ids := tuple(map(id, schemas))) not in known:
                known[ids] = Signature(frozenset().union(*map(types_of, schemas)))
                pending += [(known[ids], schemas)] if parameters.item_key else []
            outer.parameters[key] = known[ids]
    return function


def _parameter_schemas(schemas: list[object], reader: SchemaReader, item_key: str) -> dict[str | None, list[object]]:
    """The schemas that each parameter has in any branch of the schemas, with the keys of `Signature.parameters`."""
    found = defaultdict[str | None, list[object]](list)
    for branch in _branches(schemas, reader):
        for key, inner in given.items() if isinstance(given := branch.get("properties"), dict) else ():
            found[key].append(inner)
        if item_key and "items" in branch:
            found[item_key].append(branch["items"])
        if isinstance(others := branch.get("additionalProperties"), dict):
            found[None].append(others)
    return found


def key_pattern(parameters: ParameterFormat) -> str:
    """The regular expression for the name of a parameter."""
    if not parameters.end:
        return r"""[^\s\x00-\x1f<>"'(){}\[\],:=]{1,256}"""  # Python, unlike llguidance, takes U+001C for whitespace
    return r'[^<>"\n/][^<>"\n]{0,255}' if parameters.closing_tag else r'[^<>"\n]{1,256}'


def json_types(schema: object, reader: SchemaReader) -> Types:
    """The types of the values that a schema may allow."""
    types: set[str] = set()
    branches = [*_branches([schema], reader)]
    for branch in branches:
        if isinstance(values := [branch["const"]] if "const" in branch else branch.get("enum"), list):
            types.update(_TYPES_BY_CLASS.get(type(value), "null") for value in values[:_MAX_BRANCHES])
        else:
            for name in given[:_MAX_BRANCHES] if isinstance(given := branch.get("type"), list) else [given]:
                with suppress(ValueError):
                    types.update("number" if each == "fraction" else each for each in read_types(name))
    types |= {"integer"} if "number" in types else set()  # also for the values of an `enum`
    is_nullable = any(branch.get("nullable") is True for branch in branches)
    return frozenset(types | {"null"} if is_nullable else types) if types else ANY_TYPE


def plain_string(schema: object, reader: SchemaReader, parameters: ParameterFormat) -> PlainString | None:
    schema, is_nullable = without_null(constraints(schema, reader))
    schema = constraints(schema, reader)
    names, low, high = schema.get("type", "string"), schema.get("minLength", 0), schema.get("maxLength")
    if names not in ("string", ["string"], ["string", "null"], ["null", "string"]):
        return None
    if "type" in schema and schema.keys() <= {"type", "minLength", "maxLength"}:
        has_lengths = type(low) is int and low >= 0 and (high is None or (type(high) is int and low <= high < 2**31))
        return PlainString(None, low, high, is_nullable or "null" in names) if has_lengths and low < 2**31 else None
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    if len(schema.keys() - {"type"}) != 1 or not isinstance(choices, list):
        return None
    is_nullable |= None in choices and ("null" in names or "type" not in schema)
    choices, end = [each for each in choices if each is not None], parameters.end.strip() or parameters.quote
    is_plain = choices and all(type(each) is str and end not in each and CDATA_START not in each for each in choices)
    return PlainString(choices, 0, None, is_nullable) if is_plain else None


def without_null(schema: _Schema) -> tuple[_Schema, bool]:
    """The other branch if the schema is only a union with null, as Pydantic and Zod write it, and whether it is."""
    options = schema.get("anyOf")
    if schema.keys() - _ANNOTATIONS == {"anyOf"} and isinstance(options, list) and len(options) == 2:
        for other, null in (options, options[::-1]):
            if null == {"type": "null"} and isinstance(other, dict):
                return other, True
    return schema, False


def constraints(schema: object, reader: SchemaReader) -> _Schema:
    """The keywords of a schema that rule something out, after following a `$ref` that stands alone."""
    for _ in range(_MAX_BRANCHES):
        kept = {key: value for key, value in schema.items() if key not in _ANNOTATIONS} if type(schema) is dict else {}
        if not isinstance(schema, dict) or kept.keys() != {"$ref"}:
            break
        schema = reader.target(schema, kept["$ref"])
    return kept


def _branches(schemas: list[object], reader: SchemaReader) -> Iterator[_Schema]:
    """The schemas, and those that they refer to or combine."""
    pending, seen = schemas[:_MAX_BRANCHES], set[int]()
    for branch in islice(pending, _MAX_BRANCHES):
        if isinstance(branch, dict) and id(branch) not in seen:
            seen.add(id(branch))
            yield (keywords := reader.with_standard_names(branch))
            pending += [reader.target(branch, keywords["$ref"])] if "$ref" in keywords else []
            for keyword in ("anyOf", "oneOf", "allOf"):
                pending += options[:_MAX_BRANCHES] if isinstance(options := keywords.get(keyword), list) else []


@cache
def markup_pattern(text: str, key: str = "") -> str:
    """The regular expression for a part of a format, without the whitespace at its ends.

    It takes any whitespace in place of the format's own, and between two tags.
    """
    fields = {"{name}": f"(?P<name>{NAME})", "{key}": f"(?P<key>{key})", "{is_string}": "(?P<is_string>true|false)"}
    fields |= {"{index}": "[0-9]{1,9}", "{id}": "[a-zA-Z0-9]{1,64}"}
    parts = re.split(r"(\{\w+\}|\s+)", text.strip().replace("><", "> <"))
    pattern = "".join(SPACE if part.isspace() else fields.get(part) or re.escape(part) for part in parts)
    return pattern + (r"(?=[\s<{])" if text.strip().endswith("{name}") else "")


class ArgumentsReader:
    """Reads the arguments of one call, and passes them to `emit` as the pieces of a JSON object.

    A string is passed on as it arrives. In a format of tags, any other value is passed on once it has ended.
    """

    def __init__(self, cursor: StreamCursor, emit: Callable[[str], None], parameters: ParameterFormat) -> None:
        self._cursor, self._emit, self._parameters = cursor, emit, parameters

    def read(self, call_format: ToolCallFormat, function: Signature) -> Parsing[None]:
        """The object is closed only if the call ends as the format says, so that a cut call is not valid JSON."""
        cursor, parameters, before = self._cursor, self._parameters, ""
        opening = markup_pattern(parameters.key, key_pattern(parameters))
        call_end = "|".join(markup_pattern(each) for each in (call_format.tail, call_format.closer) if each)
        self._emit("{")
        while True:
            yield from cursor.whitespace()
            if not (found := (yield from cursor.match(opening))):
                break
            cursor.take()
            self._emit(f"{before}{_as_json(found['key'])}: ")
            before, types = ", ", function.of(found["key"]).types
            if not parameters.end:
                is_whole = yield from self._typed_literal(types)
            elif parameters.item_key:
                is_whole = yield from self._element(function.of(found["key"]), depth=0)
            else:
                types = _as_declared(types, found.groupdict().get("is_string"))
                follower = f"{SPACE}(?:{markup_pattern(parameters.key.partition('{')[0])}|{call_end})"
                is_whole = yield from self._tagged_value(types, follower)
            if not is_whole:
                return
            yield from cursor.whitespace()
            if parameters.separator:
                yield from cursor.accept(parameters.separator.strip())
            cursor.take()
        if (yield from cursor.match(call_end, consumes=False)):
            self._emit("}")
        elif cursor.cut_match(cut := f"{opening}|{call_end}"):
            yield from self._drop(cut)

    def _element(self, value: Signature, depth: int) -> Parsing[bool]:
        """Reads a value that may consist of parameters, and its closing tag."""
        cursor, parameters, types = self._cursor, self._parameters, value.types
        opening = SPACE + markup_pattern(parameters.key, key_pattern(parameters))
        closing = markup_pattern(parameters.closing_tag, key_pattern(parameters))
        end = SPACE + re.escape(parameters.end) + closing
        found = (yield from cursor.match(opening)) if depth < _MAX_NESTING else None
        may_be_empty = "string" not in types and types & {"array", "object"}
        if not (found or (may_be_empty and (yield from cursor.match(end, consumes=False)))):
            return (yield from self._tagged_value(types, closing)) and (yield from self._drop(closing))
        is_array, before = "array" in types and (not found or found["key"] == parameters.item_key), ""
        self._emit("[" if is_array else "{")
        while found:
            cursor.take()
            self._emit(before if is_array else f"{before}{_as_json(found['key'])}: ")
            if not (yield from self._element(value.of(found["key"]), depth + 1)):
                return False
            before, found = ", ", (yield from cursor.match(opening))
        if is_whole := (yield from self._drop(end)):
            self._emit("]" if is_array else "}")
        else:
            yield from self._drop(opening)
        return is_whole

    def _drop(self, pattern: str) -> Parsing[bool]:
        """Drops a match of the pattern, also one that the stream's end cuts short. Returns whether it was whole."""
        if not (found := (yield from self._cursor.match(pattern))) and self._cursor.cut_match(pattern):
            yield from self._cursor.rest()
        self._cursor.take()
        return bool(found)

    def _tagged_value(self, types: Types, follower: str) -> Parsing[bool]:
        cursor, parameters = self._cursor, self._parameters
        end = parameters.end.strip()
        ends = (f"\n{end}", end) if parameters.end.startswith("\n") else (end,)
        if parameters.key.endswith("\n"):
            yield from cursor.accept("\n")
        if parameters.takes_cdata and (yield from cursor.accept(CDATA_START)):
            ends = (CDATA_END + end,)
        cursor.take()
        first = yield from cursor.peek()
        if "string" in types and _TYPES_BY_START.get(first) not in types & {"object", "array"}:
            scalar = f"{_SCALAR}(?:{'|'.join(map(re.escape, ends))})"
            if len(types) == 1 or not (yield from cursor.match(scalar, consumes=False)):
                self._emit('"')
                is_whole = yield from self._text_until(ends, follower, self._emit_characters)
                self._emit('"' if is_whole else "")
                return is_whole
        if first in ("{", "[", '"'):
            yield from cursor.valid_json()  # its strings may hold any markup
        pieces: list[str] = []
        is_whole = yield from self._text_until(ends, follower, pieces.append)
        self._emit(_typed("".join(pieces), types) if is_whole else "".join(pieces))
        return is_whole

    def _text_until(self, ends: tuple[str, ...], follower: str, sink: Callable[[str], None]) -> Parsing[bool]:
        """Passes on the text before one of `ends`. An end without the pattern `follower` after it is only text."""
        cursor = self._cursor
        while True:
            yield from cursor.stream_to(sink, cursor.until(*ends))
            if not ((yield from cursor.accept(ends[0])) or (yield from cursor.accept(ends[-1]))):
                return False
            if (yield from cursor.comes_next(follower)):
                cursor.take()
                return True

    def _typed_literal(self, types: Types) -> Parsing[bool]:
        """Reads a literal. A number that is in quotes, or a string that is not, is corrected by the schema."""
        cursor, emit = self._cursor, self._emit
        yield from cursor.whitespace()
        first = yield from cursor.peek()
        if first in ("{", "[", "(") or ("string" in types and first in ('"', "'", "<")):
            return (yield from self.literal())
        pieces: list[str] = []
        is_whole = yield from ArgumentsReader(cursor, pieces.append, self._parameters).literal()
        value = "".join(pieces)
        if is_whole and is_json(value) and value != "null" and _type_of(value) not in types:
            typed = _typed(msgspec.json.decode(value) if value.startswith('"') else value, types)
            value = typed if _type_of(typed) in types else value
        emit(value)
        return is_whole

    def literal(self) -> Parsing[bool]:
        """Reads a value of JSON, Python or Gemma, and returns whether it was whole. Keys need no quotes."""
        cursor, quote, depth, punctuation = self._cursor, self._parameters.quote, 0, ""
        while True:
            yield from cursor.whitespace()
            cursor.take()
            mark = yield from cursor.peek()
            if not mark or (mark in ",:)]}" and not depth):
                return False
            if mark in ",:":
                yield from cursor.accept(mark)
                punctuation = f"{mark} "
                continue
            self._emit("" if mark in ")]}" else punctuation)  # JSON has no trailing comma
            punctuation = ""
            if mark in _BRACKETS:
                yield from cursor.accept(mark)
                self._emit(_BRACKETS[mark])
                depth += 1 if mark in "{[(" else -1
            elif mark in "\"'" or (quote and (yield from cursor.match(re.escape(quote), consumes=False))):
                if not (yield from self._string(mark if mark in "\"'" else quote)):
                    return False
            elif word := (yield from cursor.capture(cursor.consume_all(_WORD))).strip():
                is_key = depth and (yield from cursor.peek()) == ":"
                value = _CONSTANTS.get(word, word)
                self._emit(value if not is_key and is_json(value) else _as_json(word))
            else:
                return False
            if not depth:
                cursor.take()
                return True

    def _string(self, quote: str) -> Parsing[bool]:
        """Some templates escape nothing, so a quote ends a string only where a string may end."""
        cursor, stops = self._cursor, (quote, "\\") if len(quote) == 1 else (quote,)
        yield from cursor.accept(quote)
        cursor.take()
        self._emit('"')
        while True:
            yield from cursor.stream_to(self._emit_characters, cursor.until(*stops))
            if (yield from cursor.accept(quote)):
                if (yield from cursor.comes_next(_AFTER_STRING)):
                    self._emit('"')
                    return True
            elif escape := (yield from cursor.match(_ESCAPE)):
                self._emit(_json_escape(cursor.take() or escape[0]))
            elif not (yield from cursor.accept("\\")):
                return False

    def _emit_characters(self, text: str) -> None:
        if text:
            self._emit(_as_json(text)[1:-1])


def _as_declared(types: Types, is_string: str | None) -> Types:
    """Narrows the types by the model's own word on whether a value is a string, unless the schema contradicts that."""
    if is_string is None or "string" not in types:
        return types
    return frozenset({"string"}) if is_string == "true" else types - {"string"} or types


def _typed(text: str, types: Types) -> str:
    """The JSON for a value that was written without quotes. What is no value of another type is a string."""
    value = _CONSTANTS.get(text.strip(), text.strip())
    if "string" not in types and value.startswith(("{", "[", "(")) and not is_json(value):  # Python's `repr`
        cursor, pieces = StreamCursor(), list[str]()
        cursor.feed(_whole_literal(cursor, pieces), value, is_last=True)
        value = "".join(pieces)
    return value if is_json(value) and ("string" not in types or _type_of(value) in types) else _as_json(text)


def _whole_literal(cursor: StreamCursor, pieces: list[str]) -> Parsing[None]:
    yield from ArgumentsReader(cursor, pieces.append, ParameterFormat("")).literal()
    if (yield from cursor.peek()):
        pieces.clear()


def _json_escape(escape: str) -> str:
    """The JSON for an escape in a Python string, which keeps the backslash of one that it does not know."""
    if escape[1] in 'u"\\/bfnrt':
        return escape
    if escape[1] in "xU":
        code = int(escape[2:], 16)
        return f"\\u{code:04x}" if code < 2**16 else chr(code)
    return "'" if escape[1] == "'" else _as_json(escape)[1:-1]


def _type_of(json: str) -> str:
    return _TYPES_BY_START.get(json[:1], "integer" if json.lstrip("-").isdigit() else "number")


def _as_json(text: str) -> str:
    return msgspec.json.encode(text).decode()
