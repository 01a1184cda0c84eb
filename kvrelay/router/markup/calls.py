"""Takes the tool calls out of a reply. The result does not depend on how the text is cut into pieces."""

from collections.abc import Container
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from kvrelay.router.markup.formats import CallFormat
from kvrelay.router.markup.tape import Tape, Trimmer, Waits

T = TypeVar("T")

_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", *_ARGUMENT_KEYS, "type", "id")


@dataclass(slots=True)
class CallPart:
    """The next piece of a streamed tool call."""

    index: int
    name: str | None  # only in a call's first delta
    arguments: str


class CallParser:
    """Streaming tool call parser. The result does not depend on how the text is split into chunks.

    A call is emitted as soon as its arguments start, so that they can stream. Anything that is not a call stays text.
    """

    def __init__(self, call_format: CallFormat, names: Container[str], only_whole: bool = False) -> None:
        """With `only_whole`, a call is emitted only once it is complete and its arguments are valid JSON."""
        self.count = 0
        self._format, self._names, self._only_whole = call_format, names, only_whole
        self._cursor, self._trimmer, self._has_text = Tape(), Trimmer(), False
        self._texts: list[str] = []
        self._deltas: list[CallPart] = []
        self._parser = self._parse_reply()

    def feed(self, text: str, is_last: bool) -> tuple[str, list[CallPart]]:
        """Adds text. Returns the content and the call deltas that are now certain, with at most one delta per call."""
        self._cursor.play(self._parser, text, is_last)
        texts, deltas, self._texts, self._deltas = self._texts, self._deltas, [], []
        return "".join(texts), deltas

    def _parse_reply(self) -> Waits[None]:
        cursor, opener = self._cursor, self._format.opener
        if self._format.may_be_bare:
            yield from self._parse_block()
        while True:
            yield from cursor.into(self._emit_text, cursor.until(opener))
            if not (yield from cursor.accept(opener)):
                break
            yield from self._parse_block()
        if not self.count:
            self._texts.append(self._trimmer.held)

    def _parse_block(self) -> Waits[None]:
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

    def _delimiter(self, delimiter: str) -> Waits[bool]:
        """Consumes this delimiter of the format if it comes next, after any whitespace. An empty one never matches."""
        yield from self._cursor.blanks()
        return bool(delimiter.strip()) and (yield from self._cursor.accept(delimiter.strip()))

    def _parse_call(self) -> Waits[None]:
        cursor, name, arguments, has_begun = self._cursor, None, "{}", False
        while True:
            yield from cursor.blanks()
            if (yield from cursor.peek()) != '"':
                break
            key = _try_decode((yield from cursor.copy(cursor.json_value())), str)
            if key not in _CALL_KEYS or (has_begun and key in _ARGUMENT_KEYS) or not (yield from self._delimiter(":")):
                return
            yield from cursor.blanks()
            if key in _ARGUMENT_KEYS and name and not self._only_whole and (yield from cursor.peek()) == "{":
                has_begun = True
                self._begin_call(name, "")
                yield from cursor.into(self._add_arguments, cursor.json_value())
            else:
                value = yield from cursor.copy(cursor.json_value())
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
        self._deltas.append(CallPart(self.count, name, arguments))
        self.count += 1

    def _add_arguments(self, text: str) -> None:
        if self._deltas:
            self._deltas[-1].arguments += text
        elif text:
            self._deltas.append(CallPart(self.count - 1, None, text))

    def _emit_text(self, text: str) -> None:
        """Emits content, without whitespace that only surrounds calls."""
        if text := self._trimmer.push(text):
            self._texts.append(text.lstrip() if self.count and not self._has_text else text)
            self._has_text = True


def _try_decode(json: str, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(json, type=kind)
    except (ValueError, RecursionError):
        return None
