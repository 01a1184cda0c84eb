"""Turns a stream of tokens into a stream of text, at a constant cost per token."""

from collections.abc import Callable, Container

_BROKEN = "\N{REPLACEMENT CHARACTER}"  # what the bytes of an unfinished character decode to
_CHARACTER_BYTES = 4
_MAX_WINDOW = 32


class Detokenizer:
    """A token's text depends on its neighbours: a leading space on the one before, a character on the next ones.

    So a window of recent tokens is decoded, and what it gains with each token is new text.
    """

    def __init__(self, decode: Callable[[list[int]], str], shown_ids: Container[int], context: list[int]) -> None:
        """`context` is what the text continues. Tokens outside `shown_ids` decode to nothing."""
        self._decode, self._shown_ids = decode, shown_ids
        self._window: list[int]
        self._context: int  # how many of its tokens are only there for the others' sake
        self._emitted: int  # how many characters of its text are out
        tail = [token for token in context[-2 * _CHARACTER_BYTES :] if token in shown_ids]
        whole = (tail[start:] for start in reversed(range(len(tail))) if _BROKEN not in decode(tail[start:]))
        self._restart(next(whole, []))

    def push(self, token: int) -> str:
        if token not in self._shown_ids:
            return ""
        self._window.append(token)
        text = self._decode(self._window)
        settled = len(text.rstrip(_BROKEN))
        if settled == len(text):
            new = text[self._emitted :]
            self._restart(self._window[self._context :])
        elif len(self._window) > _MAX_WINDOW:  # endless broken bytes, of which only the last can still be mended
            new = text[self._emitted : -1]
            self._restart(self._window[-_CHARACTER_BYTES:])
            self._emitted -= 1
        else:
            new, self._emitted = text[self._emitted : settled], max(settled, self._emitted)
        return new

    def flush(self) -> str:
        """What was held back in the hope of more bytes."""
        return self._decode(self._window)[self._emitted :]

    def _restart(self, context: list[int]) -> None:
        self._window, self._context, self._emitted = context, len(context), len(self._decode(context))
