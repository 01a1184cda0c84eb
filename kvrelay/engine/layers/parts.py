"""Builds one rank's layers from a checkpoint: column-parallel and row-parallel linear layers, norms and attention."""

from collections.abc import Callable, Hashable
from typing import TypeVar, cast

from torch import Tensor

from kvrelay.checkpoint.config import Kind
from kvrelay.checkpoint.rope import Rope
from kvrelay.checkpoint.saved import Saved
from kvrelay.engine.layers.attention import Attention, AttentionShape
from kvrelay.engine.layers.ops import TORCH_OPS, Adding, Gated, Linear, Norm, Ops
from kvrelay.engine.layers.parallel import TensorGroup
from kvrelay.engine.layers.rope import HeadNorm
from kvrelay.engine.layers.rotations import rotation_table
from kvrelay.engine.layers.rows import Projection
from kvrelay.engine.planner import Planner
from kvrelay.engine.sizing import Sizes
from kvrelay.engine.weights import Read, Weights

Split = tuple[int, range]  # a dimension's size, and this rank's part of it
P = TypeVar("P", bound=Planner)


class Parts:
    """What a model's `build` function is given. Its methods load this rank's shard of a layer for the device's ops."""

    def __init__(self, checkpoint: Saved, weights: Weights, ops: Ops, tp_group: TensorGroup, sizes: Sizes) -> None:
        self.saved, self.config = checkpoint, checkpoint.config
        self.weights, self.ops, self.ranks, self.sizes = weights, ops, tp_group, sizes
        self.has_kernels = ops is not TORCH_OPS  # Triton may be imported only if this is set
        self.planners: dict[Hashable, Planner] = {}
        self._cos_sin_caches: dict[tuple[Rope, int], Tensor] = {}

    def split(self, size: int) -> Split:
        return size, self.ranks.shard.part(size)

    def norm(self, name: str) -> Norm:
        """An RMSNorm of the residual, which is kept divided by `residual_multiplier` so that no block multiplies."""
        weight = self.weights.take(f"{name}.weight", (self.config.hidden_size,))
        return Norm(weight, self.config.rms_norm_eps / self.config.residual_multiplier**2, self.weights.fp8)

    def head_norm(self, name: str) -> HeadNorm:
        query, key = (self.weights.take(f"{name}.{x}_norm.weight", (self.config.head_dim,)) for x in "qk")
        return HeadNorm(query, key, self.config.rms_norm_eps)

    def linear(self, block: str, bias: bool, **outputs: Split) -> Linear:
        """A column-parallel linear layer that fuses several projections, such as Q, K and V. Each is sharded."""
        return self.ops.linear(self._load_column_parallel(block, bias, outputs))

    def gated(self, block: str, bias: bool, **outputs: Split) -> Gated:
        """The column-parallel gate and up projections of an MLP, fused with the activation."""
        return self.ops.gated(self._load_column_parallel(block, bias, outputs), self.config.activation)

    def adding(self, name: str, bias: bool, inputs: Split) -> Adding:
        """A row-parallel linear layer: the inputs are sharded and the outputs all-reduced. Rank 0 adds the bias."""
        hidden = self.config.hidden_size
        weight = Read(f"{name}.weight", (hidden, inputs[0]), (range(hidden), inputs[1]))
        biases = [Read(f"{name}.bias", (hidden,))] * bias
        self.weights.places.shapes |= {read.name: read.shape for read in (weight, *biases)}
        projection = self.weights.projection([weight], [] if self.ranks.shard.rank else biases)
        return self.ranks.summed(self.ops.adding(projection))

    def planner(self, key: Hashable, make: Callable[[], P]) -> P:
        """The metadata builder that all layers with this key share. It is made for the first layer that asks."""
        if key not in self.planners:
            self.planners[key] = make()
        return cast(P, self.planners[key])

    def attention(self, kind: Kind) -> Attention:
        shape = self.attention_shape(kind)
        return self.planner(shape, lambda: self.ops.attention(shape, self.sizes))

    def attention_shape(self, kind: Kind) -> AttentionShape:
        local = self.config.sharded(self.ranks.shard)
        heads = local.num_attention_heads, local.num_key_value_heads, local.head_dim
        scoring = local.attention_multiplier or local.head_dim**-0.5, local.attn_logit_softcapping
        window = local.sliding_window if kind == "window" else None
        return AttentionShape(*heads, *scoring, window, self.sizes.place(local.caches[kind]))

    def rotations(self, rope: Rope, dim: int) -> Tensor:
        if (rope, dim) not in self._cos_sin_caches:
            self._cos_sin_caches[rope, dim] = rotation_table(rope, dim, self.sizes.max_tokens).to(self.sizes.device)
            self.weights.places.others.append(self._cos_sin_caches[rope, dim])
        return self._cos_sin_caches[rope, dim]

    def _load_column_parallel(self, block: str, bias: bool, outputs: dict[str, Split]) -> Projection:
        shards = [(f"{block}.{name}", *split) for name, split in outputs.items()]
        matrices = [Read(f"{name}.weight", (size, self.config.hidden_size), (rows,)) for name, size, rows in shards]
        biases = [Read(f"{name}.bias", (size,), (rows,)) for name, size, rows in shards if bias]
        return self.weights.projection(matrices, biases)
