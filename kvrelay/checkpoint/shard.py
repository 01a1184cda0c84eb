"""Which part of a model each rank of a node holds."""

from dataclasses import dataclass

import msgspec

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.protocol.errors import StartupError


@dataclass(frozen=True, slots=True)
class Shard:
    rank: int = 0
    ranks: int = 1

    def part(self, total: int) -> range:
        """All parts are as long as the first, except that the last ones end at `total`."""
        size = -(-total // self.ranks)
        return range(total)[self.rank * size : (self.rank + 1) * size]

    def kv_heads(self, total: int) -> range:
        """With more ranks than KV heads, neighbouring ranks each hold a copy of the same head."""
        first = self.rank * total // self.ranks
        return range(first, first + max(1, total // self.ranks))

    def of(self, config: ModelConfig) -> ModelConfig:
        """The shape of this rank's part, as if it were a model."""
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        if heads % self.ranks or (kv_heads % self.ranks and self.ranks % kv_heads):
            raise StartupError(f"{heads} query heads and {kv_heads} KV heads cannot be split over {self.ranks} ranks")
        return msgspec.structs.replace(
            config,
            num_attention_heads=heads // self.ranks,
            num_key_value_heads=len(self.kv_heads(kv_heads)),
            intermediate_size=len(self.part(config.intermediate_size)),
            vocab_size=len(self.part(config.vocab_size)),
        )
