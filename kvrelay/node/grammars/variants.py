"""Looser variants of a grammar, made by rewriting the JSON schemas in its Lark text."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from kvrelay.protocol.json_schemas import subschemas

Schema = dict[str, Any]

_SCHEMA_START = re.compile(r'%json (?=\{")')
_BLANKS = " \t\r\n"
_KEY = re.compile(r'[{,]\s*+("(?:\\.|[^"\\])*+(?:"(?=\s*+(?::|\Z))|\\?\Z))')  # the last may be unfinished


def for_begun_text(grammar: str, begun: str) -> Iterator[str]:
    """The grammar, and then variants that allow JSON as the client may have begun it.

    The first variant allows its whitespace and its `\\u` escapes, and the second also its order of properties.
    Whitespace stays bounded by the longest run in `begun`.
    """
    yield grammar
    longest = max(map(len, re.findall(f"[{_BLANKS}]+", begun)), default=1)
    blanks = rf"[ \t\r\n]{{1,{longest}}}"
    trailing = json.dumps(begun[len(begun.rstrip(_BLANKS)) :])
    keys = list(dict.fromkeys(_KEY.findall(begun)))

    def with_layout(schema: Schema) -> str:
        layout = {"item_separator": ",", "key_separator": ":", "whitespace_pattern": blanks}
        schema["x-guidance"] |= layout | {"json_allow_general_unicode_escapes": True}
        return f"(/{blanks}/? {_as_lark(schema)} {trailing}?)"

    def position(name: str) -> int:
        spellings = json.dumps(name), json.dumps(name, ensure_ascii=False)
        return next((at for at, key in enumerate(keys) if any(each.startswith(key) for each in spellings)), len(keys))

    def with_order(schema: Schema) -> str:
        for part in subschemas(schema):
            if isinstance(properties := part.get("properties"), dict):
                part["properties"] = {name: properties[name] for name in sorted(properties, key=position)}
        return with_layout(schema)

    if _SCHEMA_START.search(grammar):
        yield _rewritten(grammar, with_layout)
        yield _rewritten(grammar, with_order)


def _as_lark(schema: Schema) -> str:
    return f"%json {json.dumps(schema, ensure_ascii=False)}"


def _rewritten(grammar: str, rewrite: Callable[[Schema], str]) -> str:
    """The router gives each schema `x-guidance`, which tells it from a literal or a comment that mentions `%json`."""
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
