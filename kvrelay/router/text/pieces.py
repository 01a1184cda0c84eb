"""Finds the text that each token adds, where that does not depend on what came before."""

from collections.abc import Iterable

import msgspec
from tokenizers import Tokenizer

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_SENTENCEPIECE = [
    {"type": "Replace", "pattern": {"String": "\N{LOWER ONE EIGHTH BLOCK}"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]
_FIRST_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}


def find_pieces(tokenizer: Tokenizer, ids: Iterable[int]) -> dict[int, str]:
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
