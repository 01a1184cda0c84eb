"""`TokenCache`: the token ids of recent chat prompts, so that each turn of a conversation tokenizes only its new text.

A tokenizer first splits a text at its added tokens, and then treats each part alone. So a prompt that is cut before
such a token into pieces has the same ids as the whole.
"""

import re
import sys
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator

from tokenizers import AddedToken

MAX_CACHE_BYTES = 128 * 2**20
PIECE_CHARACTERS = 2**12  # at least, in each piece but a prompt's last

_ENTRY_BYTES = 200  # for the key's tuple and hash, and its place in the dictionary

_Key = tuple[int, str]  # a hash of the salt and of all earlier pieces, and the piece
_EncodeBatch = Callable[[list[str]], list[list[int]]]


class TokenCache:
    """A thread-safe LRU cache of the ids of pieces of prompts.

    A piece is found only after the same text and under the same salt. A request's timing therefore tells no more about
    other clients' prompts than it does through the prefix cache.
    """

    def __init__(self, encode_batch: _EncodeBatch, boundary: re.Pattern[str]) -> None:
        """`boundary` finds the tokens before which a prompt may be cut."""
        self._encode_batch, self._boundary = encode_batch, boundary
        self._ids: OrderedDict[_Key, array[int]] = OrderedDict()  # the least recently used comes first
        self._bytes, self._lock = 0, threading.Lock()

    def encode(self, text: str, salt: str) -> list[int]:
        if len(text) <= PIECE_CHARACTERS:
            return self._encode_batch([text])[0]
        keys = [*self._keys(text, salt)]
        with self._lock:
            found = {key: self._ids.get(key) for key in keys}
        missing = [key for key, ids in found.items() if ids is None]
        encoded = self._encode_batch([piece for _, piece in missing])
        pieces = {key: ids for key, ids in found.items() if ids is not None}
        pieces |= {key: array("i", ids) for key, ids in zip(missing, encoded, strict=True)}
        with self._lock:
            for key in reversed(keys):  # so that a conversation's start, which others may share, is evicted last
                self._store(key, pieces[key])
        return array("i", b"".join(pieces[key] for key in keys)).tolist()

    def _keys(self, text: str, salt: str) -> Iterator[_Key]:
        start, before = 0, hash(salt)
        while start < len(text):
            boundary = self._boundary.search(text, start + PIECE_CHARACTERS)
            end = boundary.start() if boundary else len(text)
            yield (key := (before, text[start:end]))
            start, before = end, hash(key)

    def _store(self, key: _Key, ids: "array[int]") -> None:
        if key in self._ids:
            self._ids.move_to_end(key)
            return
        self._ids[key] = ids
        self._bytes += _size(key, ids)
        while self._bytes > MAX_CACHE_BYTES:
            self._bytes -= _size(*self._ids.popitem(last=False))


def _size(key: _Key, ids: "array[int]") -> int:
    return sys.getsizeof(key[1]) + sys.getsizeof(ids) + _ENTRY_BYTES


def boundary_tokens(added: Collection[AddedToken]) -> set[str]:
    """The added tokens at which the tokenizer is sure to begin a new part, whatever text comes before."""
    # An occurrence does not count where another token overlaps its start, or a token there looks at the text before it.
    rivals = {token.content[at:] for token in added for at in range(1, len(token.content))}
    rivals |= {token.content for token in added if token.lstrip or token.single_word}
    # A normalized token is looked for later, within each part. A space or a letter could affect the token before.
    names = {token.content for token in added if not token.normalized and re.match(r"(?s)[^\w\s].", token.content)}
    firsts = {name[0] for name in names}
    rivals = {rival for rival in rivals if rival[0] in firsts}
    starts = {rival[:at] for rival in rivals for at in range(1, len(rival))}
    return {name for name in names - starts if not any(name[:at] in rivals for at in range(1, len(name) + 1))}
