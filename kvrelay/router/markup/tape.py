"""Lets a parser be written as if it had the whole text, though the text comes in pieces."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Waits = Generator[None, None, T]  # it yields when it needs more text

_BLANK = re.compile(r"\s*")
_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r'[^"{}\[\],<]*')
_DEPTHS = {"{": 1, "[": 1, "}": -1, "]": -1}


class Tape:
    """Text that is read only forwards. What has been read is held until it is taken, so none of it can get lost."""

    def __init__(self) -> None:
        self._text, self._at, self._is_over = "", 0, False
        self._held: list[str] = []
        self._sink: Callable[[str], None] | None = None

    def play(self, parser: Waits[None], text: str, is_last: bool) -> None:
        self._text, self._at, self._is_over = self._text[self._at :] + text, 0, is_last
        next(parser, None)
        if self._sink:
            self._sink(self.take())

    def take(self) -> str:
        held, self._held = self._held, []
        return "".join(held)

    def into(self, sink: Callable[[str], None], reading: Waits[None]) -> Waits[None]:
        """Hands on what is held, and what is then read as soon as it is."""
        self._sink = sink
        yield from reading
        self._sink = None
        sink(self.take())

    def copy(self, reading: Waits[None]) -> Waits[str]:
        start = len(self._held)
        yield from reading
        return "".join(self._held[start:])

    def peek(self) -> Waits[str]:
        """Empty at the end."""
        while self._at == len(self._text) and not self._is_over:
            yield
        return self._text[self._at : self._at + 1]

    def accept(self, literal: str) -> Waits[bool]:
        while (ahead := self._text[self._at : self._at + len(literal)]) != literal:
            if self._is_over or not literal.startswith(ahead):
                return False
            yield
        self._read(len(literal))
        return True

    def until(self, marker: str) -> Waits[None]:
        """Stops before the marker, or at the end."""
        while (found := self._text.find(marker, self._at)) < 0 and not self._is_over:
            start = self._text.find(marker[0], max(self._at, len(self._text) - len(marker)))
            while start >= 0 and not marker.startswith(self._text[start:]):
                start = self._text.find(marker[0], start + 1)
            self._read_to(start)
            yield
        self._read_to(found)

    def rest(self) -> Waits[None]:
        while (yield from self.peek()):
            self._read_to(-1)

    def blanks(self) -> Waits[None]:
        return self._run(_BLANK)

    def json_value(self) -> Waits[None]:
        """Goes by brackets alone. In one that is not closed, a `<` outside strings is taken for the next marker."""
        depth = 0
        while (mark := (yield from self.peek())) not in ("", "<") and (depth or mark not in ",]}"):
            self._read(1)
            if mark == '"':
                yield from self._rest_of_string()
            elif mark not in _DEPTHS:
                yield from self._run(_BETWEEN_STRINGS)
            if not (depth := depth + _DEPTHS.get(mark, 0)):
                return

    def _rest_of_string(self) -> Waits[None]:
        yield from self._run(_IN_STRING)
        while (yield from self.accept("\\")):
            self._read(len((yield from self.peek())))
            yield from self._run(_IN_STRING)
        yield from self.accept('"')

    def _run(self, pattern: re.Pattern[str]) -> Waits[None]:
        while (yield from self.peek()) and (found := pattern.match(self._text, self._at)) and found[0]:
            self._read_to(found.end())

    def _read_to(self, end: int) -> None:
        self._read((len(self._text) if end < 0 else end) - self._at)

    def _read(self, characters: int) -> None:
        self._held.append(self._text[self._at : self._at + characters])
        self._at += characters


class Trimmer:
    """Holds whitespace back until more text follows it."""

    def __init__(self) -> None:
        self.held = ""

    def push(self, text: str) -> str:
        if not (body := text.rstrip()):
            self.held += text
            return ""
        passed, self.held = self.held + body, text[len(body) :]
        return passed
