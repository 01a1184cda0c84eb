"""Turns a stream of tokens into a stream of text, at a constant cost per token."""

from collections.abc import Callable, Container, Mapping
from itertools import chain

_BROKEN = "\N{REPLACEMENT CHARACTER}"  # what the bytes of an unfinished character decode to
_CHARACTER_BYTES = 4
_MAX_WINDOW = 32

Decode = Callable[[list[int]], str]


class Detokenizer:
    """A token's text depends on its neighbours: a leading space on the one before, a character on the next ones.

    So a window of recent tokens is decoded, and what it gains with each token is new text. Most tokens need no
    window: after a whole character, they always add the same piece.
    """

    def __init__(
        self, decode: Decode, pieces: Mapping[int, str], shown_ids: Container[int], context: list[int]
    ) -> None:
        """`context` is what the text continues. Tokens outside `shown_ids` decode to nothing."""
        self._decode, self._pieces, self._shown_ids = decode, pieces, shown_ids
        self._window: list[int] = []  # empty while no character is unfinished
        self._context = 0  # how many of its tokens are only there for the others' sake
        self._emitted = 0  # how many characters of its text are out
        tail = [token for token in context[-2 * _CHARACTER_BYTES :] if token in shown_ids]
        ends = (tail[start:] for start in reversed(range(len(tail))))
        earlier = ([token] for token in reversed(tail))  # if the end is broken: any text keeps the next one's space
        whole = (tokens for tokens in chain(ends, earlier) if _BROKEN not in decode(tokens))
        self._settled = next(whole, [])  # the tokens that the next window starts with; none while one is open

    def push(self, token: int) -> str:
        if self._settled and (piece := self._pieces.get(token)):
            self._settled = [token]
            return piece
        if token not in self._shown_ids:
            return ""
        if not self._window:
            self._open(self._settled)
        self._window.append(token)
        text = self._decode(self._window)
        settled = len(text.rstrip(_BROKEN))
        if settled == len(text):
            new = text[self._emitted :]
            self._settled, self._window = self._window[self._context :], []
        elif len(self._window) > _MAX_WINDOW:  # endless broken bytes, of which only the last can still be mended
            new = text[self._emitted : -1]
            self._open(self._window[-_CHARACTER_BYTES:])
            self._emitted -= 1
        else:
            new, self._emitted = text[self._emitted : settled], max(settled, self._emitted)
        return new

    def flush(self) -> str:
        """What was held back in the hope of more bytes."""
        return self._decode(self._window)[self._emitted :] if self._window else ""

    def _open(self, context: list[int]) -> None:
        self._window, self._context, self._emitted = context, len(context), len(self._decode(context))
        self._settled = []
