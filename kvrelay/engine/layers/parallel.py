"""The collectives that join a model's shards."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed
from torch.nn import functional

from kvrelay.checkpoint.shard import Shard
from kvrelay.engine.layers.fp8 import Matrix
from kvrelay.engine.layers.ops import Adding


@dataclass(frozen=True, slots=True)
class TensorGroup:
    shard: Shard = Shard()  # noqa: RUF009 (frozen)
    group: distributed.ProcessGroup | None = None  # None for a whole model on one rank

    @property
    def can_be_captured(self) -> bool:
        """gloo passes through the host, which a CUDA graph cannot."""
        return self.group is None or distributed.get_backend(self.group) == "nccl"

    def sum(self, x: Tensor) -> Tensor:
        if self.group is not None:
            distributed.all_reduce(x, group=self.group)
        return x

    def summed(self, product: Adding) -> Adding:
        """A rank adds up its own parts first, so that fewer bytes travel."""

        def run(x: Matrix, _: Tensor | None) -> Tensor:
            parts = product(x, None)
            return self.sum(parts.sum(0, keepdim=True) if len(parts) > 1 else parts)

        return product if self.group is None else run

    def embed(self, tokens: Tensor, table: Tensor, vocab_size: int) -> Tensor:
        """`table` is this rank's part of the vocabulary."""
        if self.group is None:
            return functional.embedding(tokens, table)
        rows = tokens - self.shard.part(vocab_size).start
        ours = rows.clamp(0, len(table) - 1)
        return self.sum(functional.embedding(ours, table) * (rows == ours)[:, None])

    def gather_logits(self, part: Tensor, vocab_size: int) -> Tensor:
        """Every rank gets the very same logits, and so samples the same tokens without being told."""
        if self.group is None:
            return part
        part = functional.pad(part, (0, -(-vocab_size // self.shard.ranks) - part.shape[1]))
        parts = [torch.empty_like(part) for _ in range(self.shard.ranks)]
        distributed.all_gather(parts, part, group=self.group)
        return torch.cat(parts, dim=1)[:, :vocab_size].contiguous()
