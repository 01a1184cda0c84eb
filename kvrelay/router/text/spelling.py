"""The bytes that each token stands for, which need not be whole characters."""

import re
from collections.abc import Mapping

from tokenizers import Tokenizer

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# A byte-level vocabulary writes a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_BYTE_OF = {0x100 + index: byte for index, byte in enumerate(sorted(set(range(256)) - _PRINTABLE))}


class Spelling(dict[int, bytes]):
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
