"""The tool-call parser (--tool-call-parser), and the format in which each family of models writes function calls."""

import hashlib
import re
import secrets
from collections.abc import Container
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from kvrelay.router.chat.stream_cursor import Parsing, StreamCursor, WhitespaceTrimmer

T = TypeVar("T")

_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", *_ARGUMENT_KEYS, "type", "id")


@dataclass(frozen=True, slots=True)
class ToolCallFormat:
    """The tool call format of a family of models.

    A block of calls is `opener`, `lead`, JSON objects with a name and arguments, `trail` and `closer`.
    """

    opener: str
    lead: str = ""
    separator: str = ""  # between calls; without one, each call has a block of its own
    trail: str = ""
    closer: str = ""
    arguments_key: str = "arguments"
    opener_is_optional: bool = False  # at the start of a reply, the opener may be missing
    has_short_ids: bool = False  # the template refuses any id but nine letters and digits

    def render(self, calls: list[str]) -> str:
        """The text that a model writes for these calls, each given as JSON."""
        blocks = [self.separator.join(calls)] if self.separator else calls
        return "\n".join(f"{self.opener}{self.lead}{block}{self.trail}{self.closer}" for block in blocks)

    def new_id(self) -> str:
        return self.accepted_id(f"call_{secrets.token_hex(12)}")

    def accepted_id(self, call_id: str) -> str:
        """The id in a form that the template accepts: a conversation may have begun with another model."""
        return short_id(call_id) if self.has_short_ids else call_id


QWEN = ToolCallFormat("<tool_call>", lead="\n", trail="\n", closer="</tool_call>")
LLAMA = ToolCallFormat("<|python_tag|>", separator="; ", arguments_key="parameters", opener_is_optional=True)
MISTRAL = ToolCallFormat("[TOOL_CALLS]", lead="[", separator=", ", closer="]", has_short_ids=True)

TOOL_CALL_FORMATS = {"qwen25": QWEN, "qwen": QWEN, "llama3": LLAMA, "mistral": MISTRAL}


@dataclass(slots=True)
class ToolCallDelta:
    """The next piece of a streamed tool call."""

    index: int
    name: str | None  # only in a call's first delta
    arguments: str


class ToolCallParser:
    """Streaming tool call parser. The result does not depend on how the text is split into chunks.

    A call is emitted as soon as its arguments start, so that they can stream. Anything that is not a call stays text.
    """

    def __init__(self, call_format: ToolCallFormat, names: Container[str], only_whole: bool = False) -> None:
        """With `only_whole`, a call is emitted only once it is complete and its arguments are valid JSON."""
        self.count = 0
        self._format, self._names, self._only_whole = call_format, names, only_whole
        self._cursor, self._trimmer, self._has_text = StreamCursor(), WhitespaceTrimmer(), False
        self._parts: list[str | ToolCallDelta] = []
        self._parser = self._parse_reply()

    def feed(self, text: str, is_last: bool) -> list[str | ToolCallDelta]:
        """Adds text. Returns the content and the call deltas that are now certain, in order."""
        self._cursor.feed(self._parser, text, is_last)
        parts, self._parts = self._parts, []
        return parts

    def _parse_reply(self) -> Parsing[None]:
        cursor, opener = self._cursor, self._format.opener
        if self._format.opener_is_optional:
            yield from self._parse_block()
        while True:
            yield from cursor.stream_to(self._emit_text, cursor.until(opener))
            if not (yield from cursor.accept(opener)):
                break
            yield from self._parse_block()
        if not self.count:
            self._parts.append("".join(self._trimmer.held))

    def _parse_block(self) -> Parsing[None]:
        cursor, is_call = self._cursor, False
        yield from self._delimiter(self._format.lead)
        while (yield from self._delimiter("{")):
            before = self.count
            yield from self._parse_call()
            if not (is_call := self.count > before):
                self._emit_text(cursor.take())
            if (yield from self._delimiter(self._format.separator)) and is_call:
                cursor.take()
        if is_call and (yield from self._delimiter(self._format.closer)):
            cursor.take()

    def _delimiter(self, delimiter: str) -> Parsing[bool]:
        """Consumes this delimiter of the format if it comes next, after any whitespace. An empty one never matches."""
        yield from self._cursor.whitespace()
        return bool(delimiter.strip()) and (yield from self._cursor.accept(delimiter.strip()))

    def _parse_call(self) -> Parsing[None]:
        cursor, name, arguments, has_begun = self._cursor, None, "{}", False
        while True:
            yield from cursor.whitespace()
            if (yield from cursor.peek()) != '"':
                break
            key = _try_decode((yield from cursor.capture(cursor.json_value())), str)
            if key not in _CALL_KEYS or (has_begun and key in _ARGUMENT_KEYS) or not (yield from self._delimiter(":")):
                return
            yield from cursor.whitespace()
            if key in _ARGUMENT_KEYS and name and not self._only_whole and (yield from cursor.peek()) == "{":
                has_begun = True
                self._begin_call(name, "")
                yield from cursor.stream_to(self._add_arguments, cursor.json_value())
            else:
                value = yield from cursor.capture(cursor.json_value())
                if key in _ARGUMENT_KEYS:
                    arguments = _try_decode(value, str) or value  # some models write them as a string
                elif key == "name":
                    name = given if (given := _try_decode(value, str)) and given in self._names else None
            if not (yield from self._delimiter(",")):
                break
        if not (yield from self._delimiter("}")):
            return
        if has_begun:
            cursor.take()
        elif name and _try_decode(arguments, dict[str, msgspec.Raw]) is not None:
            self._begin_call(name, arguments)

    def _begin_call(self, name: str, arguments: str) -> None:
        self._cursor.take()
        self._parts.append(ToolCallDelta(self.count, name, arguments))
        self.count += 1

    def _add_arguments(self, text: str) -> None:
        if text:
            self._parts.append(ToolCallDelta(self.count - 1, None, text))

    def _emit_text(self, text: str) -> None:
        """Emits content, without whitespace that only surrounds calls."""
        if text := self._trimmer.push(text):
            self._parts.append(text.lstrip() if self.count and not self._has_text else text)
            self._has_text = True


def detect_tool_call_format(text: str) -> ToolCallFormat | None:
    """The format that a text, such as a template's instructions for tool calls, describes. None if it is unknown."""
    if any(mark in text for mark in ("<function=", "<arg_key>", "[ARGS]")):  # known openers, but no JSON object
        return None
    if "<|start_header_id|>" in text and "ipython" in text:
        return LLAMA
    return next((each for each in TOOL_CALL_FORMATS.values() if each.opener in text), None)


def short_id(call_id: str) -> str:
    """An id of nine letters and digits, as Mistral's templates demand."""
    return call_id if re.fullmatch("[a-zA-Z0-9]{9}", call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _try_decode(json: str, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(json, type=kind)
    except (ValueError, RecursionError):
        return None
