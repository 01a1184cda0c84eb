"""A prompt of embeddings that is still JSON."""

import hashlib
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.protocol.errors import MalformedRequest, PromptTooLong
from kvrelay.protocol.extras import MAX_MAGNITUDE


@dataclass(frozen=True, slots=True)
class Embeds:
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
