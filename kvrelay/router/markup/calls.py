"""Takes the tool calls out of a reply. The result does not depend on how the text is cut into pieces."""

from collections.abc import Container
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from kvrelay.router.markup.formats import CallFormat
from kvrelay.router.markup.tape import Tape, Trimmer, Waits

T = TypeVar("T")

_ARGUMENTS = ("arguments", "parameters")
_KEYS = ("name", *_ARGUMENTS, "type", "id")


@dataclass(slots=True)
class CallPart:
    index: int
    name: str | None  # only in a call's first part
    arguments: str


class CallParser:
    """A call counts from where its arguments start, so that they can stream. What is not a call stays text."""

    def __init__(self, call_format: CallFormat, names: Container[str], only_whole: bool = False) -> None:
        """With `only_whole`, a call counts once it is complete and its arguments are JSON."""
        self.count = 0
        self._format, self._names, self._only_whole = call_format, names, only_whole
        self._tape, self._trimmer, self._has_text = Tape(), Trimmer(), False
        self._texts: list[str] = []
        self._parts: list[CallPart] = []
        self._parser = self._reply()

    def feed(self, text: str, is_last: bool) -> tuple[str, list[CallPart]]:
        """The text and the parts of calls that are now certain, with one part at most for each call."""
        self._tape.play(self._parser, text, is_last)
        texts, parts, self._texts, self._parts = self._texts, self._parts, [], []
        return "".join(texts), parts

    def _reply(self) -> Waits[None]:
        tape, opener = self._tape, self._format.opener
        if self._format.may_be_bare:
            yield from self._block()
        while True:
            yield from tape.into(self._say, tape.until(opener))
            if not (yield from tape.accept(opener)):
                break
            yield from self._block()
        if not self.count:
            self._texts.append(self._trimmer.held)

    def _block(self) -> Waits[None]:
        tape, is_call = self._tape, False
        yield from self._mark(self._format.lead)
        while (yield from self._mark("{")):
            before = self.count
            yield from self._object()
            if not (is_call := self.count > before):
                self._say(tape.take())
            if (yield from self._mark(self._format.separator)) and is_call:
                tape.take()
        if is_call and (yield from self._mark(self._format.closer)):
            tape.take()

    def _mark(self, mark: str) -> Waits[bool]:
        """Whether the format has this mark and it comes next, after any whitespace."""
        yield from self._tape.blanks()
        return bool(mark.strip()) and (yield from self._tape.accept(mark.strip()))

    def _object(self) -> Waits[None]:
        tape, name, arguments, has_begun = self._tape, None, "{}", False
        while True:
            yield from tape.blanks()
            if (yield from tape.peek()) != '"':
                break
            key = _decoded((yield from tape.copy(tape.json_value())), str)
            if key not in _KEYS or (has_begun and key in _ARGUMENTS) or not (yield from self._mark(":")):
                return
            yield from tape.blanks()
            if key in _ARGUMENTS and name and not self._only_whole and (yield from tape.peek()) == "{":
                has_begun = True
                self._begin(name, "")
                yield from tape.into(self._add_arguments, tape.json_value())
            else:
                value = yield from tape.copy(tape.json_value())
                if key in _ARGUMENTS:
                    arguments = _decoded(value, str) or value  # some models write them as a string
                elif key == "name":
                    name = given if (given := _decoded(value, str)) and given in self._names else None
            if not (yield from self._mark(",")):
                break
        if not (yield from self._mark("}")):
            return
        if has_begun:
            tape.take()
        elif name and _decoded(arguments, dict[str, msgspec.Raw]) is not None:
            self._begin(name, arguments)

    def _begin(self, name: str, arguments: str) -> None:
        self._tape.take()
        self._parts.append(CallPart(self.count, name, arguments))
        self.count += 1

    def _add_arguments(self, text: str) -> None:
        if self._parts:
            self._parts[-1].arguments += text
        elif text:
            self._parts.append(CallPart(self.count - 1, None, text))

    def _say(self, text: str) -> None:
        """Whitespace that only stands beside calls is left out."""
        if text := self._trimmer.push(text):
            self._texts.append(text.lstrip() if self.count and not self._has_text else text)
            self._has_text = True


def _decoded(json: str, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(json, type=kind)
    except (ValueError, RecursionError):
        return None
