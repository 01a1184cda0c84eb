"""Builds grammars in llguidance's dialect of Lark. Invalid input raises `ValueError`; see `as_request_error`."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from json import JSONDecoder
from typing import Any

import msgspec
from llguidance import regex_to_lark

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.sampling_params import MAX_GRAMMAR_CHARACTERS
from kvrelay.router.grammar.json_schema.time_limit import time_limit
from kvrelay.router.grammar.json_schema.writer import translate_schema

SchemaInput = str | dict[str, Any]
# Added tokens by their text. llguidance never matches them as text, so a grammar must name them by id.
Markers = Mapping[str, int]

MAX_LINKS = 1024  # nested rules: llguidance follows them by recursion, and thousands overflow its stack

NO_MARKERS: Markers = {}
TEXT = "TEXT: /(?s:.*)/"

# JSON on one line. Given the choice, a small model fills its whole answer with whitespace.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_COMPACT_LAYOUT = _LAYOUT | {"item_separator": ",", "key_separator": ":"}
_LEXEME = re.compile(
    r"""(?:\#|//).* | "(?:\\.|[^"\\\n])*+"? | /(?:\\.|[^/\\])*+/? | <[^<>\s]*+>
    | (?P<link>[:(\[]) | (?P<json>%json\s*)
    | (?P<refused>%llguidance(?!\s*\{\s*\}) | \b(?:temperature|max_tokens|stop)(?=\s*=))""",
    re.VERBOSE,
)


@contextmanager
def as_request_error(field: str) -> Iterator[None]:
    """Turns errors in a grammar into a `RequestError` that names the request's field.

    The JSON schemas that are translated in the block share one limit on CPU time.
    """
    try:
        with time_limit():
            yield
    except RecursionError:
        raise RequestError(f"`{field}` is nested too deeply") from None
    except ValueError as error:
        raise RequestError(f"`{field}`: {str(error)[:400]}") from None


def within_limit(text: str) -> str:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(f"the grammar has {len(text)} characters; the limit is {MAX_GRAMMAR_CHARACTERS}")
    return text


def as_object(value: SchemaInput) -> dict[str, Any]:
    return msgspec.json.decode(within_limit(value), type=dict[str, Any]) if isinstance(value, str) else value


def quoted(value: object) -> str:
    """The value as JSON. With DEL escaped, a JSON string is also a Lark string."""
    return msgspec.json.encode(value).decode().replace("\x7f", r"\u007f")


def json(given: SchemaInput, is_strict: bool = True, *, is_compact: bool = False) -> str:
    """The Lark for a JSON schema. Keywords that cannot be enforced are refused if `is_strict`, and else ignored."""
    text = given if isinstance(given, str) else quoted(given)
    schema = as_object(text)  # within the limit, and with no part that is shared
    if "x-guidance" in schema and is_strict:  # it could make llguidance drop keywords silently
        raise ValueError("`x-guidance` is not supported")
    translated = translate_schema(schema, is_strict, may_have_ids='id"' in text)
    layout = _COMPACT_LAYOUT if is_compact else _LAYOUT
    options = layout | translated.get("x-guidance", {}) | {"lenient": not is_strict}
    return f"%json {quoted(translated | {'x-guidance': options})}"


def check_links(count: int, what: str) -> None:
    if count > MAX_LINKS:
        raise ValueError(f"there are over {MAX_LINKS} {what}")


def regex(pattern: str) -> str:
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # llguidance would drop it
        raise ValueError("it ends in a lone backslash")
    return f"/{regex_to_lark(pattern, 'dw')}/"


def literal(text: str, markers: Markers) -> str:
    """The Lark for exactly this text. Any markers in it are matched as tokens."""
    inside = sorted((marker for marker in markers if marker in text), key=len, reverse=True)
    parts = re.split(f"({'|'.join(map(re.escape, inside))})", text) if inside else [text]
    return " ".join(f"<[{markers[part]}]>" if part in markers else quoted(part) for part in parts if part)


def text_until(name: str, end: str, markers: Markers, text: str = "TEXT") -> str:
    """A rule for text up to the first `end`, whether its markers are tokens or spelled out. `text` names a terminal."""
    rules = [f"{name}: {name}_spelled", f"{name}_spelled[lazy]: {text} {quoted(end)}"]
    if (first := min((end.find(marker) for marker in markers if marker in end), default=None)) is not None:
        rules[0] += f" | {f'{name.upper()}_START' if first else text} {literal(end[first:], markers)}"
        rules += [f"{name.upper()}_START: {text} {quoted(end[:first])}"] if first else []
    return "\n".join(rules)


def nested(name: str, grammar: str) -> str:
    """A rule that embeds a whole grammar, in a namespace of its own."""
    return f"{name}: %lark {{\n{grammar}\n}}"


def sanitize(grammar: str) -> str:
    """A client's Lark grammar, with its JSON schemas translated. Options for llguidance or the sampler are refused."""
    parts = ["%llguidance {}\n"]  # without this start, a brace would make it a list of grammars
    copied = at = links = 0
    while found := _LEXEME.search(grammar, at):
        at, links = found.end(), links + bool(found["link"])
        check_links(links, "rules and groups")
        if found["refused"]:
            raise ValueError(f"`{found['refused']}` options are not supported")
        if found["json"]:
            start, (_, at) = at, JSONDecoder().raw_decode(grammar, at)
            parts += [grammar[copied : found.start()], json(grammar[start:at])]
            copied = at
    return "".join(parts) + grammar[copied:]
