"""Measures JSON piece by piece before it is parsed, as the parser stalls every stream for as long as it runs."""

from itertools import accumulate

from kvrelay.protocol.errors import MalformedRequest, RequestError

MAX_DEPTH = 64
MAX_VALUES = 2**21  # most of which can only be token ids
MAX_STRUCTURES = 2**17  # strings, arrays and objects, which cost far more than numbers
MAX_DIGITS = 100  # parsing an integer takes quadratic time

_DIGITS, _BRACKETS = b"0123456789", b"[]{}"
_NORMALIZE_MARKS = bytes.maketrans(_DIGITS + _BRACKETS, b"0" * 10 + b"[][]")
_NO_MARKS = bytes(set(range(256)) - set(_DIGITS + _BRACKETS + b'",'))


class Outline:
    """Checks the size and depth of JSON piece by piece, before parsing, as the parser blocks the event loop.

    Well-formedness is left to the parser, which stops at the first error.
    """

    def __init__(self) -> None:
        self._depth = self._commas = self._opened = self._quotes = 0
        self._escape = self._digits = b""  # what the previous piece ended in

    def add(self, piece: bytes) -> None:
        marks = self._marks_outside_strings(piece)
        self._commas += marks.count(b",")
        self._opened += marks.count(b"[")
        if self._commas >= MAX_VALUES:
            raise RequestError(f"the body has over {MAX_VALUES} values", 413)
        if self._opened + self._quotes // 2 > MAX_STRUCTURES:
            raise RequestError(f"the body has over {MAX_STRUCTURES} strings, arrays and objects", 413)

        numbers = self._digits + marks
        self._digits = numbers[-MAX_DIGITS:]
        if b"0" * (MAX_DIGITS + 1) in numbers:
            raise MalformedRequest(f"the body has a number of over {MAX_DIGITS} digits")

        steps = (1 if bracket == ord("[") else -1 for bracket in marks.translate(None, b"0,"))
        depths = list(accumulate(steps, initial=self._depth))
        self._depth = depths[-1]
        if max(depths) > MAX_DEPTH:
            raise MalformedRequest(f"the body's JSON is nested over {MAX_DEPTH} deep")
        if self._depth < 0:
            raise MalformedRequest("the body's JSON closes more than it opens")

    def _marks_outside_strings(self, piece: bytes) -> bytes:
        """Reduces the JSON outside strings to commas, `0` for any digit, and `[` and `]` for both kinds of bracket."""
        unescaped = (self._escape + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if unescaped.endswith(b"\\") else b""
        parts = unescaped.translate(_NORMALIZE_MARKS, _NO_MARKS).split(b'"')
        outside = parts[self._quotes % 2 :: 2]
        self._quotes += len(parts) - 1
        return b"".join(outside)
