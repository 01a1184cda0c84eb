"""The incremental detokenizer, and the tables of each token's text and bytes."""

import re
from collections.abc import Callable, Container, Iterable, Mapping
from itertools import chain

import msgspec
from tokenizers import Tokenizer

_Decode = Callable[[list[int]], str]

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"  # what the bytes of an incomplete character decode to
_CHARACTER_BYTES = 4
_MAX_WINDOW = 32

_SENTENCEPIECE = [
    {"type": "Replace", "pattern": {"String": "\N{LOWER ONE EIGHTH BLOCK}"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]
_FIRST_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# A byte-level vocabulary writes a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_BYTE_OF = {0x100 + index: byte for index, byte in enumerate(sorted(set(range(256)) - _PRINTABLE))}


class IncrementalDetokenizer:
    """Turns a stream of tokens into a stream of text, at a constant cost per token.

    A token's text depends on its neighbours: a leading space on the previous token, a multi-byte character on the next
    ones. So a window of recent tokens is decoded, and whatever its text gains with a token is new. Most tokens need no
    window: after a complete character they always add the same text, which is looked up in `token_texts`.
    """

    def __init__(
        self, decode: _Decode, token_texts: Mapping[int, str], visible_ids: Container[int], context: list[int]
    ) -> None:
        """`context` has the tokens that the text continues. Tokens outside `visible_ids` decode to nothing."""
        self._decode, self._token_texts, self._visible_ids = decode, token_texts, visible_ids
        self._window: list[int] = []  # empty unless a character is incomplete
        self._context_length = 0  # the leading tokens of the window that are only context
        self._emitted = 0  # the characters of the window's text that have been returned
        tail = [token for token in context[-2 * _CHARACTER_BYTES :] if token in visible_ids]
        ends = (tail[start:] for start in reversed(range(len(tail))))
        earlier = ([token] for token in reversed(tail))  # a fallback: any text preserves the next leading space
        whole = (tokens for tokens in chain(ends, earlier) if _REPLACEMENT not in decode(tokens))
        self._settled = next(whole, [])  # the context for the next window; empty while one is open

    def push(self, token: int) -> str:
        if self._settled and (known := self._token_texts.get(token)):
            self._settled = [token]
            return known
        if token not in self._visible_ids:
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


def build_token_texts(tokenizer: Tokenizer, ids: Iterable[int]) -> dict[int, str]:
    """The text that each token adds after a complete character, for the tokens that are whole characters themselves.

    Empty if the tokenizer's decoder is not known to treat tokens independently.
    """
    if not _decodes_independently(tokenizer) or (anchor := tokenizer.token_to_id("a")) is None:
        return {}
    texts = ((token, tokenizer.decode([anchor, token], skip_special_tokens=False)[1:]) for token in ids)
    return {token: text for token, text in texts if _REPLACEMENT not in text}


def _decodes_independently(tokenizer: Tokenizer) -> bool:
    """Whether a token can change its neighbour's text only by sharing a character with it."""
    if tokenizer.decoder is None:
        return False
    decoder = msgspec.json.decode(tokenizer.decoder.__getstate__())
    steps = decoder.get("decoders")
    return decoder["type"] in ("ByteLevel", "Metaspace") or steps in (_SENTENCEPIECE, [*_SENTENCEPIECE, _FIRST_SPACE])


class TokenBytes(dict[int, bytes]):
    """The bytes of each token, which need not be whole characters. Filled on lookup; an unknown id has no bytes."""

    def __init__(self, tokenizer: Tokenizer, token_texts: Mapping[int, str]) -> None:
        self._tokenizer, self._token_texts = tokenizer, token_texts
        self._added = {token: added.content for token, added in tokenizer.get_added_tokens_decoder().items()}
        self._is_byte_level = bool(tokenizer.decoder) and b'"ByteLevel"' in tokenizer.decoder.__getstate__()

    def __missing__(self, token: int) -> bytes:
        if (name := self._tokenizer.id_to_token(token)) is None:
            return b""
        if text := self._token_texts.get(token) or self._added.get(token):
            self[token] = text.encode()
        elif self._is_byte_level:
            self[token] = name.translate(_BYTE_OF).encode("latin-1", "replace")
        elif byte := _BYTE_FALLBACK.fullmatch(name):
            self[token] = bytes.fromhex(byte[1])
        else:
            self[token] = name.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()
        return self[token]
