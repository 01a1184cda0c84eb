"""`TokenCache`: the token ids of recent prompts, so that each turn of a conversation tokenizes only its new text.

A prompt is cut into pieces at token boundaries. Each cut depends only on the text up to it, so a prompt that has grown
has the same pieces but for its last.
"""

import re
import sys
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tokenizers import Tokenizer

from kvrelay.router.token_boundaries import NO_WORD_ENDS, WordEnds

MAX_CACHE_BYTES = 128 * 2**20
# A piece ends at the first boundary after so many characters. The first pieces are shorter, so that a short
# conversation gains too.
PIECE_CHARACTERS, FIRST_PIECE_CHARACTERS = 2**12, 2**9

_ENTRY_BYTES = 200  # for the piece's tuple and hash, and its place in the dictionary

_EncodeBatch = Callable[[list[str]], list[list[int]]]


def encode_batch(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    """The ids of each text, without special tokens around them. Unlike the tokenizer's `encode`, releases the GIL."""
    return [each.ids for each in tokenizer.encode_batch_fast(texts, add_special_tokens=False)] if texts else []


class _Piece(NamedTuple):
    before: int  # a hash of the salt and of all earlier pieces
    text: str
    follows_word: bool  # and otherwise it starts with an added token, or starts the prompt


class TokenCache:
    """A thread-safe LRU cache of the ids of pieces of prompts.

    A piece is found only after the same text and under the same salt. A request's timing therefore tells no more about
    other clients' prompts than it does through the prefix cache.
    """

    def __init__(self, encode_batch: _EncodeBatch, word_ends: WordEnds = NO_WORD_ENDS, tokens: str = "(?!)") -> None:
        """`tokens` is a pattern for the added tokens before which a prompt may be cut as well."""
        self._encode_batch, self._boundary = encode_batch, re.compile(f"(?P<word>{word_ends.pattern})|{tokens}")
        self._anchor, self._anchor_tokens = word_ends.anchor, len(encode_batch([word_ends.anchor])[0])
        self._ids: OrderedDict[_Piece, array[int]] = OrderedDict()  # the least recently used comes first
        self._bytes, self._lock = 0, threading.Lock()

    def encode(self, text: str, salt: str) -> list[int]:
        if len(text) <= _piece_length(0):
            return self._encode_batch([text])[0]
        pieces = [*self._pieces(text, salt)]
        with self._lock:
            ids = {piece: self._ids[piece] for piece in pieces if piece in self._ids}
        ids |= self._tokenize([piece for piece in pieces if piece not in ids])
        with self._lock:
            for piece in reversed(pieces):  # so that a conversation's start, which others may share, is evicted last
                self._store(piece, ids[piece])
        return array("i", b"".join(ids[piece] for piece in pieces)).tolist()

    def _pieces(self, text: str, salt: str) -> Iterator[_Piece]:
        start, before, follows_word = 0, hash(salt), False
        while boundary := self._boundary.search(text, start + _piece_length(start)):
            yield (piece := _Piece(before, text[start : boundary.start()], follows_word))
            start, before, follows_word = boundary.start(), hash(piece), bool(boundary["word"])
        yield _Piece(before, text[start:], follows_word)

    def _tokenize(self, pieces: list[_Piece]) -> "dict[_Piece, array[int]]":
        found = self._encode_batch([self._anchor + each.text if each.follows_word else each.text for each in pieces])
        return {
            piece: array("i", ids[self._anchor_tokens :] if piece.follows_word else ids)
            for piece, ids in zip(pieces, found, strict=True)
        }

    def _store(self, piece: _Piece, ids: "array[int]") -> None:
        if piece in self._ids:
            self._ids.move_to_end(piece)
            return
        self._ids[piece] = ids
        self._bytes += _size(piece, ids)
        while self._bytes > MAX_CACHE_BYTES:
            self._bytes -= _size(*self._ids.popitem(last=False))


def _piece_length(start: int) -> int:
    return min(PIECE_CHARACTERS, FIRST_PIECE_CHARACTERS + start // 4)


def _size(piece: _Piece, ids: "array[int]") -> int:
    return sys.getsizeof(piece.text) + sys.getsizeof(ids) + _ENTRY_BYTES
