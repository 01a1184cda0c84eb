"""Builds one rank's layers from a checkpoint: column-parallel and row-parallel linear layers, norms and attention."""

import re
from collections.abc import Callable, Hashable
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Self, TypeVar, cast

from torch import Tensor

from kvrelay.checkpoint.config import Activation, ModelConfig
from kvrelay.checkpoint.rope import RopeConfig
from kvrelay.checkpoint.saved_model import Checkpoint
from kvrelay.checkpoint.stages import Stage
from kvrelay.engine.batch import MetadataBuilder, PageLayout
from kvrelay.engine.layers.attention import AttentionBackend, AttentionShape
from kvrelay.engine.layers.fused_weight import Projection
from kvrelay.engine.layers.linear import GatedLinear, Linear, RowParallelLinear, ShardedDim
from kvrelay.engine.layers.lora import LoRABackend, LoRABank, TorchLoRA
from kvrelay.engine.layers.norm import QKNorm, RMSNorm
from kvrelay.engine.layers.ops import TORCH_OPS, Ops
from kvrelay.engine.layers.parallel import ParallelGroups
from kvrelay.engine.layers.rope import make_cos_sin_cache
from kvrelay.engine.sizing import EngineSizes
from kvrelay.engine.weights.loader import ShardSpec, WeightLoader

# The modules that LoRA can adapt. Only these get a step's rows in their order; experts and media encoders do not.
_ADAPTABLE = re.compile(r"model\.layers\.\d+\.(self_attn\.[qkvo]|(mlp|feed_forward)\.(gate|up|down))_proj")
MAX_PROJECTIONS = 3  # fused into one linear layer


_Builder = TypeVar("_Builder", bound=MetadataBuilder)


class LayerFactory:
    """The factory that a model's `build` function makes its layers with, from this rank's shard of the weights."""

    def __init__(
        self, checkpoint: Checkpoint, weights: WeightLoader, ops: Ops, groups: ParallelGroups, sizes: EngineSizes
    ) -> None:
        self.checkpoint, self.config = checkpoint, checkpoint.config
        self.weights, self.ops, self.sizes = weights, ops, sizes
        self.groups, self.tp_group = groups, groups.tensor
        self.stage = sizes.stage or Stage.of(self.config)  # a model builds only `stage.layers`
        self.has_kernels = ops is not TORCH_OPS  # Triton may be imported only if this is set
        self.metadata_builders: dict[Hashable, MetadataBuilder] = {}
        self._cos_sin_caches: dict[tuple[RopeConfig, int], Tensor] = {}

    def with_config(self, config: ModelConfig) -> Self:
        """A factory for layers of another shape, which shares this one's weights and metadata builders."""
        factory = copy(self)
        factory.config = config
        return factory

    def sharded_dim(self, size: int) -> ShardedDim:
        return size, self.tp_group.shard.part(size)

    def norm(self, name: str) -> RMSNorm:
        """An RMSNorm of the residual, which is kept divided by `residual_multiplier` so that no block multiplies.

        `Decoder` turns its FP8 output off, unless every projection of the model takes FP8.
        """
        weight = self.weights.load(f"{name}.weight", (self.config.hidden_size,))
        return RMSNorm(weight, self.config.rms_norm_eps / self.config.residual_multiplier**2, fp8_output=True)

    def qk_norm(self, name: str, zero_centered: bool = False) -> QKNorm:
        weights = (self.weights.load(f"{name}.{x}_norm.weight", (self.config.head_dim,)) for x in "qk")
        query, key = map(self.one_plus, weights) if zero_centered else weights
        return QKNorm(query, key, self.config.rms_norm_eps)

    def one_plus(self, weight: Tensor) -> Tensor:
        """What a zero-centered norm multiplies by. It is in float32, as 16 bits would lose most of a small weight."""
        return self.weights.derived(lambda each: 1 + each.float(), weight)

    def column_parallel(self, block: str, bias: bool, **outputs: ShardedDim) -> Linear:
        """A column-parallel linear layer that fuses several projections, such as Q, K and V. Each is sharded."""
        return self.ops.linear(self._load_column_parallel(block, bias, outputs))

    def gated_column_parallel(self, block: str, bias: bool, **outputs: ShardedDim) -> GatedLinear:
        """The column-parallel gate and up projections of an MLP, fused with the activation."""
        projection, (width, _) = self._load_column_parallel(block, bias, outputs), next(iter(outputs.values()))
        return self.gated_linear(projection, f"{block}.down_proj", width, self.config.activation)

    def gated_linear(self, gate_up: Projection, down: str, width: int, activation: Activation) -> GatedLinear:
        """The loaded gate and up projections of an MLP, whose output is in FP8 only if the module `down` takes that."""
        scheme = self.weights.scheme_of(ShardSpec(f"{down}.weight", (self.config.hidden_size, width)))
        return self.ops.gated_linear(gate_up._replace(fp8_output=self.weights.takes_fp8(scheme)), activation)

    def row_parallel(self, name: str, bias: bool, inputs: ShardedDim) -> RowParallelLinear:
        """A row-parallel linear layer: the inputs are sharded and the outputs all-reduced. Rank 0 adds the bias."""
        hidden = self.config.hidden_size
        weight = ShardSpec(f"{name}.weight", (hidden, inputs[0]), (range(hidden), inputs[1]))
        biases = [ShardSpec(f"{name}.bias", (hidden,))] * bias
        self.weights.registry.shapes |= {spec.name: spec.shape for spec in (weight, *biases)}
        projection = self.weights.load_projection([weight], [] if self.tp_group.shard.rank else biases)
        return self.tp_group.with_all_reduce(self.ops.row_parallel_linear(projection))

    def adapted_ops(self, outputs: dict[str, ShardedDim], inputs: ShardedDim, adaptable: list[str]) -> Ops:
        """The ops for one linear layer that fuses these modules. If the node serves adapters, they add LoRA."""
        return self.ops

    def metadata_builder(self, key: Hashable, make: Callable[[], _Builder]) -> _Builder:
        """The metadata builder that all layers with this key share. It is made for the first layer that asks."""
        if key not in self.metadata_builders:
            self.metadata_builders[key] = make()
        return cast(_Builder, self.metadata_builders[key])

    def attention(self, shape: AttentionShape) -> AttentionBackend:
        return self.metadata_builder(shape, lambda: self.ops.attention(shape, self.sizes))

    def attention_shape(self, store: str) -> AttentionShape:
        """The shape of the layers that read a store of `config.caches`, which decides their KV heads and window."""
        local = self.config.sharded(self.tp_group.shard)
        cache = local.caches[store]
        head_dim = cache.entry[-1]
        return AttentionShape(
            heads=local.num_attention_heads,
            kv_heads=cache.heads,
            head_dim=head_dim,
            scale=local.attention_multiplier or head_dim**-0.5,
            softcap=local.attn_logit_softcapping,
            window=cache.window,
            page_layout=self.page_layout(store),
            bidirectional_images=bool(local.image_encoder and local.image_encoder.bidirectional in ("all", store)),
        )

    def page_layout(self, store: str) -> PageLayout:
        """The layout of a store of `config.caches`, in which this stage must have layers."""
        return self.sizes.page_layout(self.stage.part(self.config.caches[store]))

    def cos_sin_cache(self, rope: RopeConfig, dim: int) -> Tensor:
        if (rope, dim) not in self._cos_sin_caches:
            self._cos_sin_caches[rope, dim] = make_cos_sin_cache(rope, dim, self.sizes.max_tokens).to(self.sizes.device)
            self.weights.registry.buffers.append(self._cos_sin_caches[rope, dim])
        return self._cos_sin_caches[rope, dim]

    def _load_column_parallel(self, block: str, bias: bool, outputs: dict[str, ShardedDim]) -> Projection:
        shards = [(f"{block}.{name}", *split) for name, split in outputs.items()]
        matrices = [
            ShardSpec(f"{name}.weight", (size, self.config.hidden_size), (rows,)) for name, size, rows in shards
        ]
        biases = [ShardSpec(f"{name}.bias", (size,), (rows,)) for name, size, rows in shards if bias]
        return self.weights.load_projection(matrices, biases)


class LoRALayerFactory(LayerFactory):
    """A `LayerFactory` whose linear layers have slots for LoRA adapters."""

    def column_parallel(self, block: str, bias: bool, **outputs: ShardedDim) -> Linear:
        return LayerFactory.column_parallel(self._for_column_parallel(block, outputs), block, bias, **outputs)

    def gated_column_parallel(self, block: str, bias: bool, **outputs: ShardedDim) -> GatedLinear:
        return LayerFactory.gated_column_parallel(self._for_column_parallel(block, outputs), block, bias, **outputs)

    def row_parallel(self, name: str, bias: bool, inputs: ShardedDim) -> RowParallelLinear:
        return LayerFactory.row_parallel(self._with_lora({name: self._hidden()}, inputs), name, bias, inputs)

    def _for_column_parallel(self, block: str, outputs: dict[str, ShardedDim]) -> LayerFactory:
        return self._with_lora({f"{block}.{name}": split for name, split in outputs.items()}, self._hidden())

    def _with_lora(self, outputs: dict[str, ShardedDim], inputs: ShardedDim) -> LayerFactory:
        """A copy of this factory whose ops add LoRA to the layer with these modules, if any of them can be adapted."""
        factory = copy(self)
        factory.ops = self.adapted_ops(outputs, inputs, list(filter(_ADAPTABLE.fullmatch, outputs)))
        return factory

    def adapted_ops(self, outputs: dict[str, ShardedDim], inputs: ShardedDim, adaptable: list[str]) -> Ops:
        if not adaptable or len(outputs) > MAX_PROJECTIONS:
            return self.ops
        backend = self.metadata_builder(LoRABackend, self._make_backend)
        lora = backend.bank.add(outputs, inputs, adaptable)
        self.weights.registry.buffers += [lora.a, lora.b]
        return replace(
            self.ops,
            linear=partial(backend.linear, lora),
            gated_linear=partial(backend.gated_linear, lora),
            row_parallel_linear=partial(backend.row_parallel_linear, lora),
        )

    def _hidden(self) -> ShardedDim:
        return self.config.hidden_size, range(self.config.hidden_size)

    def _make_backend(self) -> LoRABackend:
        sizes = self.sizes
        assert sizes.adapters is not None
        bank = LoRABank(sizes.adapters, sizes.device, sizes.precision.dtype)
        if not self.has_kernels:
            return TorchLoRA(bank)
        from kvrelay.engine.kernels.lora import TritonLoRA

        return TritonLoRA(bank)
