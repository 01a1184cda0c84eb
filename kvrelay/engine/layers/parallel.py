"""A model's process groups, and the collectives of tensor parallelism: all-reduce, embedding and gather of logits."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, distributed
from torch.nn import functional

from kvrelay.checkpoint.config import Shard
from kvrelay.engine.expert_parallel.agreement import StepAgreement
from kvrelay.engine.layers.linear import RowParallelLinear


def is_capturable(group: distributed.ProcessGroup | None) -> bool:
    """Whether a CUDA graph can capture a group's collectives. Those of gloo pass through the host, so it cannot."""
    return group is None or distributed.get_backend(group) == "nccl"


@dataclass(frozen=True, slots=True)
class TensorParallelGroup:
    shard: Shard = Shard()  # noqa: RUF009 (frozen)
    group: distributed.ProcessGroup | None = None  # None for a whole model on one rank

    @property
    def supports_cuda_graph(self) -> bool:
        return is_capturable(self.group)

    def all_reduce(self, x: Tensor) -> Tensor:
        if self.group is not None:
            distributed.all_reduce(x, group=self.group)
        return x

    def reduce_partials(self, partials: Tensor) -> Tensor:
        """All-reduces [splits, rows, hidden]. A rank first sums its own splits, to send fewer bytes."""
        if self.group is None:
            return partials
        return self.all_reduce(partials.sum(0, keepdim=True) if len(partials) > 1 else partials)

    def with_all_reduce(self, layer: RowParallelLinear) -> RowParallelLinear:
        """Adds the all-reduce to a row-parallel layer."""
        return layer if self.group is None else lambda x, _: self.reduce_partials(layer(x, None))

    def embed(self, tokens: Tensor, table: Tensor, vocab_size: int) -> Tensor:
        """Vocabulary-parallel embedding lookup. `table` is this rank's part of the vocabulary."""
        if self.group is None:
            return functional.embedding(tokens, table)
        rows = tokens - self.shard.part(vocab_size).start
        clamped = rows.clamp(0, len(table) - 1)
        return self.all_reduce(functional.embedding(clamped, table) * (rows == clamped)[:, None])

    def gather_logits(self, part: Tensor, vocab_size: int) -> Tensor:
        """All-gathers the logits. Every rank gets identical ones, and so samples the same tokens with no broadcast."""
        if self.group is None:
            return part
        part = functional.pad(part, (0, -(-vocab_size // self.shard.tp_size) - part.shape[1]))
        parts = [torch.empty_like(part) for _ in range(self.shard.tp_size)]
        distributed.all_gather(parts, part, group=self.group)
        return torch.cat(parts, dim=1)[:, :vocab_size].contiguous()


@dataclass(frozen=True, slots=True)
class ParallelGroups:
    """The process groups that a model's layers communicate in. Each is None if it would have only one rank."""

    tensor: TensorParallelGroup = TensorParallelGroup()
    pipeline: distributed.ProcessGroup | None = None  # one rank of each stage, the last stage first
    data: distributed.ProcessGroup | None = None  # one rank of each replica, in their order
    experts: distributed.ProcessGroup | None = None  # all that have whole experts, by EP rank
    agreement: StepAgreement | None = None  # among the ranks of `data`
    gather_from_stages: Callable[[bytes], list[bytes]] | None = None  # on the host, from every rank of a pipeline
