"""A cursor over streamed text. A parser is a generator, written as if it had the whole text, and yields for more."""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

import msgspec
import regex

T = TypeVar("T")
Parsing = Generator[None, None, T]  # a parser, which yields when it needs more text

_WHITESPACE = re.compile(r"\s*")
_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r'[^"{}\[\],<\\]*')
_DEPTHS = {"{": 1, "[": 1, "}": -1, "]": -1}


class StreamCursor:
    """Reads a text stream forwards only. Consumed text is held until it is taken, so none can get lost."""

    def __init__(self) -> None:
        self._text, self._position, self._is_over = "", 0, False
        self._held: list[str] = []
        self._sink: Callable[[str], None] | None = None

    def feed(self, parser: Parsing[None], text: str, is_last: bool) -> None:
        """Adds a chunk of text, and runs the parser until it needs more."""
        self._text, self._position, self._is_over = self._text[self._position :] + text, 0, is_last
        next(parser, None)
        if self._sink:
            self._sink(self.take())

    def take(self) -> str:
        """Returns the text consumed since the last `take`."""
        held, self._held = self._held, []
        return "".join(held)

    def stream_to(self, sink: Callable[[str], None], reading: Parsing[None]) -> Parsing[None]:
        """Passes the held text to `sink`, and then whatever `reading` consumes, chunk by chunk."""
        self._sink = sink
        yield from reading
        self._sink = None
        sink(self.take())

    def capture(self, reading: Parsing[None]) -> Parsing[str]:
        """Returns the text that `reading` consumes. That text stays held."""
        start = len(self._held)
        yield from reading
        return "".join(self._held[start:])

    def peek(self) -> Parsing[str]:
        """The next character, or an empty string at the end of the stream."""
        while self._position == len(self._text) and not self._is_over:
            yield
        return self._text[self._position : self._position + 1]

    def accept(self, literal: str) -> Parsing[bool]:
        """Consumes `literal` if it comes next."""
        while (ahead := self._text[self._position : self._position + len(literal)]) != literal:
            if self._is_over or not literal.startswith(ahead):
                return False
            yield
        self._read(len(literal))
        return True

    def until(self, *markers: str) -> Parsing[None]:
        """Consumes the text before the first of the markers, or all of it if there is none."""
        search = _marker_or_its_start(markers).search
        while not ((found := search(self._text, self._position)) and found.lastindex) and not self._is_over:
            self._read_to(found.start() if found else -1)
            yield
        self._read_to(found.start() if found and found.lastindex else -1)

    def match(self, pattern: str, consumes: bool = True) -> Parsing[regex.Match[str] | None]:
        """Consumes a match of the pattern if one comes next.

        Its length must be bounded, as it is tried anew for each chunk. No match may be the start of a longer one.
        """
        match = _compiled(pattern).match
        while (found := match(self._text, self._position, partial=not self._is_over)) and found.partial:
            yield
        if found and consumes:
            self._read_to(found.end())
        return found

    def cut_match(self, pattern: str) -> str | None:
        """The rest of the stream, if it has ended within what might have become a match of the pattern."""
        found = _compiled(pattern).match(self._text, self._position, partial=True)
        return found[0] if found and found.partial and self._is_over else None

    def comes_next(self, pattern: str) -> Parsing[bool]:
        """Whether a match of the pattern comes next, or the stream ends where one might have. Consumes nothing."""
        found = yield from self.match(pattern, consumes=False)
        return bool(found) or self.cut_match(pattern) is not None

    def mark(self) -> int:
        """Where the held text starts. This and `hold_from` work only within one chunk."""
        return self._position - sum(map(len, self._held))

    def hold_from(self, mark: int) -> None:
        """Holds all text consumed since the mark, also what has been taken."""
        self._held = [self._text[mark : self._position]]

    def rest(self) -> Parsing[None]:
        while (yield from self.peek()):
            self._read_to(-1)

    def whitespace(self) -> Parsing[None]:
        return self.consume_all(_WHITESPACE)

    def valid_json(self) -> Parsing[None]:
        """Consumes a JSON value if a valid one comes next.

        Retries stay linear: of two scans that overlap, one is outside a string at the next `<` or backslash, and ends.
        """
        start = len(self._held)
        if is_json(text := (yield from self.capture(self.json_value(ends="<\\")))):
            return
        del self._held[start:]
        if len(text) <= self._position:
            self._position -= len(text)
        else:
            self._text, self._position = text + self._text[self._position :], 0

    def json_value(self, ends: str = "<") -> Parsing[None]:
        """Consumes a JSON value by matching brackets. A `<` outside strings is taken for the next marker."""
        depth = 0
        while (mark := (yield from self.peek())) not in ends and (depth or mark not in ",]}"):
            self._read(1)
            if mark == '"':
                yield from self._rest_of_string()
            elif mark not in _DEPTHS:
                yield from self.consume_all(_BETWEEN_STRINGS)
            if not (depth := depth + _DEPTHS.get(mark, 0)):
                return

    def _rest_of_string(self) -> Parsing[None]:
        yield from self.consume_all(_IN_STRING)
        while (yield from self.accept("\\")):
            self._read(len((yield from self.peek())))
            yield from self.consume_all(_IN_STRING)
        yield from self.accept('"')

    def consume_all(self, pattern: re.Pattern[str]) -> Parsing[None]:
        while (yield from self.peek()) and (found := pattern.match(self._text, self._position)) and found[0]:
            self._read_to(found.end())

    def _read_to(self, end: int) -> None:
        self._read((len(self._text) if end < 0 else end) - self._position)

    def _read(self, characters: int) -> None:
        self._held.append(self._text[self._position : self._position + characters])
        self._position += characters


def is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (ValueError, RecursionError):
        return False
    return True


_compiled = cache(regex.compile)  # unlike `re`, it can tell that a text ends within a match


@cache
def _marker_or_its_start(markers: tuple[str, ...]) -> re.Pattern[str]:
    """A pattern for a whole marker, in its group, or for the start of one at the end of the text."""
    starts = (re.escape(marker[:length]) for marker in markers for length in range(1, len(marker)))
    firsts = re.escape("".join(marker[0] for marker in markers))
    return re.compile(rf"(?=[{firsts}])(?:({'|'.join(map(re.escape, markers))})|(?:{'|'.join(starts) or '(?!)'})\Z)")


class WhitespaceTrimmer:
    """Holds whitespace back until more text follows it."""

    def __init__(self) -> None:
        self.held: list[str] = []

    def push(self, text: str) -> str:
        if not (body := text.rstrip()):
            self.held.append(text)
            return ""
        passed, self.held = "".join(self.held) + body, [text[len(body) :]]
        return passed
