"""Prompts other than text and chats: token ids, input embeddings, and fill-in-the-middle."""

import hashlib
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.protocol.errors import MalformedRequest, PromptTooLong, RequestError
from kvrelay.protocol.sampling_params import MAX_MAGNITUDE

MAX_SUFFIX_CHARACTERS = 2**24  # of all copies of the suffix in a batch

# The tokens before the prefix, before the suffix, and before the middle.
_FIM_TOKENS = {
    "qwen_coder": ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    "star_coder": ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    "deepseek_coder": tuple(f"<\uff5cfim\u2581{name}\uff5c>" for name in ("begin", "hole", "end")),
}


@dataclass(frozen=True, slots=True)
class TokenIdsPrompt:
    """A prompt of token ids, still as undecoded JSON: decoding a large batch all at once would stall every stream."""

    json: msgspec.Raw
    field: str  # its name in the request body, for errors

    def __len__(self) -> int:
        """The size of the JSON in characters."""
        return len(self.json)

    def decode(self, limit: int) -> list[int]:
        text = bytes(self.json)
        if (count := text.count(b",") + 1) > limit:
            raise PromptTooLong(f"a prompt of {count} ids cannot fit the limit of {limit} tokens")
        try:
            return msgspec.json.decode(text, type=list[int], strict=b'"' in text)  # takes 2.0, but not "2"
        except ValueError as error:
            raise MalformedRequest(f"`{self.field}`: {error}") from None


@dataclass(frozen=True, slots=True)
class EmbedsPrompt:
    """A prompt of input embeddings (`input_embeds`), still as undecoded JSON."""

    json: msgspec.Raw
    field: str  # its name in the request body, for errors

    def __len__(self) -> int:
        """The size of the JSON in characters."""
        return len(self.json)

    def decode(self, limit: int, config: ModelConfig) -> tuple[list[int], bytes]:
        """Pseudo token ids beyond the vocabulary, and the float32 rows that they stand for.

        The ids key the prefix cache, so each is a hash of all rows up to and including its own.
        """
        width, spare_ids = config.hidden_size, 2**31 - config.vocab_size
        value = Annotated[float, msgspec.Meta(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]
        decoder = msgspec.json.Decoder(Annotated[list[value], msgspec.Meta(min_length=width, max_length=width)])
        ids: list[int] = []
        rows, so_far = bytearray(), hashlib.sha256()
        try:
            texts = msgspec.json.decode(self.json, type=list[msgspec.Raw])
            if len(texts) > limit:
                raise PromptTooLong(f"`{self.field}` has {len(texts)} rows, over the limit of {limit} tokens")
            for text in texts:  # one at a time, as the parser holds the GIL
                rows += (row := np.array(decoder.decode(text), "<f4").tobytes())
                so_far.update(row)
                ids.append(config.vocab_size + int.from_bytes(so_far.digest()[:8]) % spare_ids)
        except ValueError as error:
            raise MalformedRequest(f"row {len(ids)} of `{self.field}` needs {width} numbers: {error}") from None
        return ids, bytes(rows)


class FimTemplate:
    """Fill-in-the-middle (FIM) prompts, which ask a code model for the text between a prefix and a `suffix`."""

    def __init__(self, template: str, vocabulary: Container[str]) -> None:
        candidates = (markers for name, markers in _FIM_TOKENS.items() if template in (name, "auto"))
        self._template = template
        self._markers = next((each for each in candidates if all(token in vocabulary for token in each)), None)

    def build_prompts(self, prefixes: Sequence[str | TokenIdsPrompt], suffix: str) -> list[str]:
        if not self._markers:
            raise RequestError(
                f"`suffix` needs the tokens of --completion-template {self._template}, which this model lacks"
            )
        texts = [prefix for prefix in prefixes if isinstance(prefix, str)]
        if len(texts) < len(prefixes):
            raise RequestError("`suffix` needs a `prompt` of text, not of ids")
        if len(texts) * len(suffix) > MAX_SUFFIX_CHARACTERS:
            raise RequestError(f"a copy of `suffix` for each prompt makes over {MAX_SUFFIX_CHARACTERS} characters")
        for marker in self._markers:
            if any(marker in text for text in (*texts, suffix)):
                raise RequestError(f"`prompt` and `suffix` may not hold {marker}: the model would fill another gap")
        before, between, after = self._markers
        return [f"{before}{text}{between}{suffix}{after}" for text in texts]
