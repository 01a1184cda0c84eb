"""Turns a stream of tokens into a stream of text, at a constant cost per token."""

from collections.abc import Callable, Container, Mapping
from itertools import chain

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"  # what the bytes of an incomplete character decode to
_CHARACTER_BYTES = 4
_MAX_WINDOW = 32

Decode = Callable[[list[int]], str]


class Detokenizer:
    """Turns a stream of tokens into a stream of text, at a constant cost per token.

    A token's text depends on its neighbours: a leading space on the previous token, a multi-byte character on the next
    ones. So a window of recent tokens is decoded, and whatever its text gains with a token is new. Most tokens need no
    window: after a complete character they always add the same text, which is looked up in `token_texts`.
    """

    def __init__(
        self, decode: Decode, token_texts: Mapping[int, str], shown_ids: Container[int], context: list[int]
    ) -> None:
        """`context` has the tokens that the text continues. Tokens outside `visible_ids` decode to nothing."""
        self._decode, self._token_texts, self._shown_ids = decode, token_texts, shown_ids
        self._window: list[int] = []  # empty unless a character is incomplete
        self._context_length = 0  # the leading tokens of the window that are only context
        self._emitted = 0  # the characters of the window's text that have been returned
        tail = [token for token in context[-2 * _CHARACTER_BYTES :] if token in shown_ids]
        ends = (tail[start:] for start in reversed(range(len(tail))))
        earlier = ([token] for token in reversed(tail))  # a fallback: any text preserves the next leading space
        whole = (tokens for tokens in chain(ends, earlier) if _REPLACEMENT not in decode(tokens))
        self._settled = next(whole, [])  # the context for the next window; empty while one is open

    def push(self, token: int) -> str:
        if self._settled and (known := self._token_texts.get(token)):
            self._settled = [token]
            return known
        if token not in self._shown_ids:
            return ""
        if not self._window:
            self._open_window(self._settled)
        self._window.append(token)
        text = self._decode(self._window)
        settled = len(text.rstrip(_REPLACEMENT))
        if settled == len(text):
            delta = text[self._emitted :]
            self._settled, self._window = self._window[self._context_length :], []
        elif len(self._window) > _MAX_WINDOW:  # a run of invalid bytes: only the last can still become a character
            delta = text[self._emitted : -1]
            self._open_window(self._window[-_CHARACTER_BYTES:])
            self._emitted -= 1
        else:
            delta, self._emitted = text[self._emitted : settled], max(settled, self._emitted)
        return delta

    def flush(self) -> str:
        """The text that was held back for an incomplete character."""
        return self._decode(self._window)[self._emitted :] if self._window else ""

    def _open_window(self, context: list[int]) -> None:
        self._window, self._context_length, self._emitted = context, len(context), len(self._decode(context))
        self._settled = []
