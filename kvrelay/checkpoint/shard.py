"""Tensor parallelism: which slice of each dimension a rank holds."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Shard:
    rank: int = 0
    tp_size: int = 1

    def part(self, total: int) -> range:
        """This rank's range of a dimension. All are as long as the first, except that the last ones end at `total`."""
        size = -(-total // self.tp_size)
        return range(total)[self.rank * size : (self.rank + 1) * size]

    def kv_heads(self, total: int) -> range:
        """With more ranks than KV heads, neighbouring ranks each hold a copy of the same head."""
        first = self.rank * total // self.tp_size
        return range(first, first + max(1, total // self.tp_size))
