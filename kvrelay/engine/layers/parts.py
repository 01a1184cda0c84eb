"""Makes what layers are built from, out of one rank's share of the weights."""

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
    def __init__(self, saved: Saved, weights: Weights, ops: Ops, ranks: TensorGroup, sizes: Sizes) -> None:
        self.saved, self.config = saved, saved.config
        self.weights, self.ops, self.ranks, self.sizes = weights, ops, ranks, sizes
        self.has_kernels = ops is not TORCH_OPS  # and only then may Triton be imported
        self.planners: dict[Hashable, Planner] = {}
        self._rotations: dict[tuple[Rope, int], Tensor] = {}

    def split(self, size: int) -> Split:
        return size, self.ranks.shard.part(size)

    def norm(self, name: str) -> Norm:
        """Of the residual, which is kept divided by `residual_multiplier` so that no block has to multiply."""
        weight = self.weights.take(f"{name}.weight", (self.config.hidden_size,))
        return Norm(weight, self.config.rms_norm_eps / self.config.residual_multiplier**2, self.weights.fp8)

    def head_norm(self, name: str) -> HeadNorm:
        query, key = (self.weights.take(f"{name}.{x}_norm.weight", (self.config.head_dim,)) for x in "qk")
        return HeadNorm(query, key, self.config.rms_norm_eps)

    def linear(self, block: str, bias: bool, **outputs: Split) -> Linear:
        """Several projections of the hidden state as one, side by side. Each rank computes its part of each."""
        return self.ops.linear(self._stacked(block, bias, outputs))

    def gated(self, block: str, bias: bool, **outputs: Split) -> Gated:
        """The same for a gate and what it gates."""
        return self.ops.gated(self._stacked(block, bias, outputs), self.config.activation)

    def adding(self, name: str, bias: bool, inputs: Split) -> Adding:
        """Each rank takes its part of the input, and the results are summed, so only one adds the bias."""
        hidden = self.config.hidden_size
        weight = Read(f"{name}.weight", (hidden, inputs[0]), (range(hidden), inputs[1]))
        biases = [Read(f"{name}.bias", (hidden,))] * bias
        self.weights.places.shapes |= {read.name: read.shape for read in (weight, *biases)}
        projection = self.weights.projection([weight], [] if self.ranks.shard.rank else biases)
        return self.ranks.summed(self.ops.adding(projection))

    def planner(self, key: Hashable, make: Callable[[], P]) -> P:
        """Made for the first layer that asks."""
        if key not in self.planners:
            self.planners[key] = make()
        return cast(P, self.planners[key])

    def attention(self, kind: Kind) -> Attention:
        shape = self.attention_shape(kind)
        return self.planner(shape, lambda: self.ops.attention(shape, self.sizes))

    def attention_shape(self, kind: Kind) -> AttentionShape:
        ours = self.config.sharded(self.ranks.shard)
        heads = ours.num_attention_heads, ours.num_key_value_heads, ours.head_dim
        scoring = ours.attention_multiplier or ours.head_dim**-0.5, ours.attn_logit_softcapping
        window = ours.sliding_window if kind == "window" else None
        return AttentionShape(*heads, *scoring, window, self.sizes.place(ours.caches[kind]))

    def rotations(self, rope: Rope, dim: int) -> Tensor:
        if (rope, dim) not in self._rotations:
            self._rotations[rope, dim] = rotation_table(rope, dim, self.sizes.max_tokens).to(self.sizes.device)
            self.weights.places.others.append(self._rotations[rope, dim])
        return self._rotations[rope, dim]

    def _stacked(self, block: str, bias: bool, outputs: dict[str, Split]) -> Projection:
        parts = [(f"{block}.{part}", *split) for part, split in outputs.items()]
        matrices = [Read(f"{part}.weight", (size, self.config.hidden_size), (ours,)) for part, size, ours in parts]
        biases = [Read(f"{part}.bias", (size,), (ours,)) for part, size, ours in parts if bias]
        return self.weights.projection(matrices, biases)
