"""Looser variants of a grammar, made by rewriting the JSON schemas in its Lark text."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from kvrelay.protocol.json_schemas import SCHEMA_HOLDERS, SCHEMA_MAPS, referenced, subschemas

_Schema = dict[str, Any]

_SCHEMA_START = re.compile(r'%json (?=\{")')
_TYPES = ("object", "array", "integer", "number", "boolean")
_WHITESPACE = " \t\r\n"
_KEY = re.compile(r'[{,]\s*+("(?:\\.|[^"\\])*+(?:"(?=\s*+(?::|\Z))|\\?\Z))')  # the last may be unfinished


def for_answer_prefix(grammar: str, prefix: str) -> Iterator[str]:
    """The grammar, and then variants that accept JSON as the client may have written it in the answer's prefix.

    The first variant allows its whitespace and its `\\u` escapes, and the second also its order of properties.
    Whitespace stays bounded by the longest run in `prefix`.
    """
    yield grammar
    longest = max(map(len, re.findall(f"[{_WHITESPACE}]+", prefix)), default=1)
    whitespace = rf"[ \t\r\n]{{1,{longest}}}"
    trailing = json.dumps(prefix[len(prefix.rstrip(_WHITESPACE)) :])
    keys = list(dict.fromkeys(_KEY.findall(prefix)))

    def with_layout(schema: _Schema) -> str:
        layout = {"item_separator": ",", "key_separator": ":", "whitespace_pattern": whitespace}
        schema["x-guidance"] |= layout | {"json_allow_general_unicode_escapes": True}
        if "\\u" in prefix:
            schema["x-guidance"].pop("json_allowed_escapes", None)
        return f"(/{whitespace}/? {_as_lark(schema)} {trailing}?)"

    def position(name: str) -> int:
        spellings = json.dumps(name), json.dumps(name, ensure_ascii=False)
        return next((at for at, key in enumerate(keys) if any(each.startswith(key) for each in spellings)), len(keys))

    def with_order(schema: _Schema) -> str:
        for part in subschemas(schema):
            if isinstance(properties := part.get("properties"), dict):
                part["properties"] = {name: properties[name] for name in sorted(properties, key=position)}
        return with_layout(schema)

    if _SCHEMA_START.search(grammar):
        yield _rewrite_schemas(grammar, with_layout)
        yield _rewrite_schemas(grammar, with_order)


def has_lenient_schema(grammar: str) -> bool:
    """Whether the grammar may have the schema of a tool that is not strict, which is enforced on best effort."""
    return '"lenient":true' in grammar


def repair_lenient_schemas(grammar: str, compiles: Callable[[str], bool]) -> str:
    """The grammar with each lenient schema stripped of the keywords that llguidance rejects, or else of all."""

    def repaired(schema: _Schema) -> str:
        options = schema["x-guidance"]

        def is_usable(part: _Schema) -> bool:
            return compiles(f"start: {_as_lark(part | {'x-guidance': options})}")

        if not _is_lenient(schema) or is_usable(schema):
            return _as_lark(schema)
        for part in subschemas(schema):
            _repair(part, schema, is_usable)
        return _as_lark(schema) if is_usable(schema) else _any_value(schema)

    return _rewrite_schemas(grammar, repaired)


def drop_lenient_schemas(grammar: str) -> str:
    """The grammar with each lenient schema replaced by one that allows any value of its type."""
    return _rewrite_schemas(grammar, lambda schema: _any_value(schema) if _is_lenient(schema) else _as_lark(schema))


def _repair(part: _Schema, root: _Schema, is_usable: Callable[[_Schema], bool]) -> None:
    """Tries the part's keywords one by one, with its subschemas left empty, as those are repaired by themselves."""
    kept: _Schema = {}
    for keyword, value in list(part.items()):
        if keyword in SCHEMA_MAPS and isinstance(value, dict):
            value = dict.fromkeys(value, True)
        elif keyword in SCHEMA_HOLDERS and isinstance(value, dict | list):
            value = True if isinstance(value, dict) else [True] * len(value)
        if keyword == "$ref" and isinstance(referenced(root, value), dict):
            continue
        if is_usable(kept | {keyword: value}):
            kept[keyword] = value
        else:
            del part[keyword]


def _is_lenient(schema: _Schema) -> bool:
    return schema["x-guidance"].get("lenient") is True


def _any_value(schema: _Schema) -> str:
    """Only the schema's type is kept. It is not object where the schema is that of a single argument."""
    types = {"type": schema["type"]} if schema.get("type") in _TYPES else {}
    return _as_lark(types | {"x-guidance": schema["x-guidance"]})


def _as_lark(schema: _Schema) -> str:
    return f"%json {json.dumps(schema, ensure_ascii=False, separators=(',', ':'))}"


def _rewrite_schemas(grammar: str, rewrite: Callable[[_Schema], str]) -> str:
    """Rewrites each schema. The router adds `x-guidance` to all, which tells them from text that mentions `%json`."""
    parts, copied, at = [], 0, 0
    while found := _SCHEMA_START.search(grammar, at):
        try:
            schema, at = json.JSONDecoder().raw_decode(grammar, found.end())
        except ValueError:
            schema, at = {}, found.end()
        if isinstance(schema.get("x-guidance"), dict):
            parts += [grammar[copied : found.start()], rewrite(schema)]
            copied = at
    return "".join(parts) + grammar[copied:]
