"""The tool-call parser (--tool-call-parser): finds the function calls in a reply, in any `ToolCallFormat`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from kvrelay.protocol.reply_formats import ToolCallFormat
from kvrelay.router.chat.stream_cursor import Parsing, StreamCursor, WhitespaceTrimmer, is_json
from kvrelay.router.chat.tool_arguments import NAME, ArgumentsReader, Signature, markup_pattern, signature
from kvrelay.router.chat.tool_choice import Tool
from kvrelay.router.grammar import lark

T = TypeVar("T")

_NAME_KEYS = ("name", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_CALL_KEYS = (*_NAME_KEYS, *_ARGUMENT_KEYS, "type", "id", "tool_call_id")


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

    def __init__(
        self,
        call_format: ToolCallFormat,
        functions: Mapping[str, Signature],
        only_whole: bool = False,
        calls_come_first: bool = False,
    ) -> None:
        """With `only_whole`, all text comes at once, and a call counts only if it is complete and its JSON is valid.

        With `calls_come_first`, a reply that starts with anything else is all text.
        """
        self.count, self._calls_come_first = 0, calls_come_first
        self._format, self._functions, self._only_whole = call_format, functions, only_whole
        self._cursor, self._trimmer, self._has_text = StreamCursor(), WhitespaceTrimmer(), False
        self._parts: list[str | ToolCallDelta] = []
        self._parser = self._parse_reply()

    def feed(self, text: str, is_last: bool) -> list[str | ToolCallDelta]:
        """Adds text. Returns the content and the call deltas that are now certain, in order."""
        self._cursor.feed(self._parser, text, is_last)
        parts, self._parts = self._parts, []
        return parts

    def _parse_reply(self) -> Parsing[None]:
        cursor, opener, lone_head = self._cursor, self._format.opener, self._format.lone_head
        starts = (opener, lone_head) if lone_head else (opener,)
        if self._format.opener_is_optional and (
            (yield from self._delimiter(self._format.lead)) or not self._format.lead
        ):
            yield from self._parse_block()
        if self._calls_come_first and not self.count:
            yield from cursor.whitespace()
            if not (yield from cursor.match(re.escape(opener), consumes=False)):
                yield from cursor.stream_to(self._emit_text, cursor.rest())
        while True:
            yield from cursor.stream_to(self._emit_text, cursor.until(*starts))
            if not (yield from cursor.peek()):
                break
            has_opener = yield from cursor.accept(opener)
            yield from self._delimiter(self._format.lead)
            if not ((yield from self._parse_block()) or has_opener):
                yield from cursor.accept(lone_head)
        if not self.count:
            self._parts.append("".join(self._trimmer.held))

    def _parse_block(self) -> Parsing[bool]:
        """Returns whether anything in it looked like a call."""
        cursor, call_format, is_call, is_read = self._cursor, self._format, False, False
        while True:
            before, parts, mark = self.count, len(self._parts), cursor.mark() if self._only_whole else 0
            yield from cursor.whitespace()
            is_whole = yield from (self._parse_object() if call_format.arguments_key else self._parse_call())
            if is_whole is None:
                break
            if self._only_whole and self.count > before:
                self._settle_call(parts, mark, is_whole)
            if not (is_call := self.count > before):
                self._emit_text(cursor.take())
            is_read = True
            if (yield from self._delimiter(call_format.separator or "")) and is_call:
                cursor.take()
            if call_format.separator is None and not call_format.head.startswith(('{"', "<")):
                break  # the text that follows is not another call's name
        for delimiter in (call_format.trail, call_format.closer) if is_call else ():
            if (yield from self._delimiter(delimiter)):
                cursor.take()
        return is_read

    def _settle_call(self, first: int, mark: int, is_whole: bool) -> None:
        """Joins the deltas of the last call, from the part `first` on, or takes them back if it is malformed."""
        deltas = [part for part in self._parts[first:] if isinstance(part, ToolCallDelta)]
        arguments, self._parts[first:] = "".join(delta.arguments for delta in deltas), []
        if is_whole and is_json(arguments):
            self._parts.append(ToolCallDelta(deltas[0].index, deltas[0].name, arguments))
        else:
            self.count -= 1
            self._cursor.hold_from(mark)

    def _delimiter(self, delimiter: str) -> Parsing[bool]:
        """Consumes this delimiter of the format if it comes next, after any whitespace. An empty one never matches."""
        yield from self._cursor.whitespace()
        return bool(delimiter.strip() and (yield from self._cursor.match(markup_pattern(delimiter))))

    def _parse_call(self) -> Parsing[bool | None]:
        """Reads a call that starts with its head. Returns whether it was whole, or None if there is none."""
        cursor, call_format = self._cursor, self._format
        pattern = call_format.head_pattern.replace("{name}", f"(?P<name>{NAME})") or markup_pattern(call_format.head)
        if not (head := (yield from cursor.match(pattern))):
            return None
        if (function := self._functions.get(head["name"])) is None:
            if not call_format.parameters:
                yield from cursor.whitespace()
                yield from cursor.json_value()
            return (yield from self._delimiter(call_format.tail))
        yield from cursor.whitespace()
        if (yield from cursor.peek()) == "{":
            self._begin_call(head["name"], "")
            yield from cursor.stream_to(self._add_arguments, cursor.json_value())
        elif call_format.parameters:
            self._begin_call(head["name"], "")
            yield from ArgumentsReader(cursor, self._add_arguments, call_format.parameters).read(call_format, function)
        elif is_whole := (yield from self._delimiter(call_format.tail)):
            self._begin_call(head["name"], "{}")
            return is_whole
        else:
            return False
        if is_whole := (yield from self._delimiter(call_format.tail)):
            cursor.take()
        return is_whole or not call_format.tail

    def _parse_object(self) -> Parsing[bool | None]:
        """Reads a call that is one JSON object, with its keys in any order. Returns what `_parse_call` does."""
        cursor, name, arguments, has_begun = self._cursor, None, "{}", False
        if not (yield from cursor.accept("{")):
            return None
        while True:
            yield from cursor.whitespace()
            if (yield from cursor.peek()) != '"':
                break
            key = _try_decode((yield from cursor.capture(cursor.json_value())), str)
            if key not in _CALL_KEYS or (has_begun and key in _ARGUMENT_KEYS) or not (yield from self._delimiter(":")):
                return False
            yield from cursor.whitespace()
            if key in _ARGUMENT_KEYS and name and (yield from cursor.peek()) == "{":
                has_begun = True
                self._begin_call(name, "")
                yield from cursor.stream_to(self._add_arguments, cursor.json_value())
            else:
                value = yield from cursor.capture(cursor.json_value())
                if key in _ARGUMENT_KEYS:
                    arguments = _try_decode(value, str) or value  # some models write them as a string
                elif key in _NAME_KEYS:
                    name = given if (given := _try_decode(value, str)) and given in self._functions else None
            if not (yield from self._delimiter(",")):
                break
        if not (yield from self._delimiter("}")):
            return False
        if has_begun:
            cursor.take()
        elif name and _try_decode(arguments, dict[str, msgspec.Raw]) is not None:
            self._begin_call(name, arguments)
        return True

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


def parse_whole_reply(text: str, call_format: ToolCallFormat, tools: list[Tool]) -> list[str | ToolCallDelta]:
    """The content and the complete calls in a text that no grammar has constrained."""
    with lark.as_request_error("tools"):
        schemas = {tool.function.name: tool.function.parameters or {} for tool in tools}
        functions = {name: signature(schema, False, call_format.parameters) for name, schema in schemas.items()}
    return ToolCallParser(call_format, functions, only_whole=True).feed(text, is_last=True)


def _try_decode(json: str, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(json, type=kind)
    except (ValueError, RecursionError):
        return None
