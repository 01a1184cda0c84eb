"""Loads one rank's shard of a checkpoint for a `transformers` model, and registers it for in-place updates."""

import re
from bisect import bisect_right
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kvrelay.checkpoint.config import Activation, MoEConfig
from kvrelay.checkpoint.files import strip_model_prefix
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.fused_weight import Projection
from kvrelay.engine.layers.linear import GatedLinear, Linear, RowParallelLinear, ShardedDim
from kvrelay.engine.layers.moe import ExpertLoadCounter, ExpertOptions, RoutedExperts, torch_experts
from kvrelay.engine.layers.moe_block import load_experts
from kvrelay.engine.layers.ops import Ops
from kvrelay.engine.quantization import dequantized
from kvrelay.engine.transformers_backend.plan import Experts, Plan
from kvrelay.engine.transformers_backend.saved_names import ModelSource, checkpoint_views, toggle_prefix, view_like
from kvrelay.engine.transformers_backend.structure import layer_of, name_of, stays_in_float32, weights_of
from kvrelay.engine.weights.loader import ShardSpec, WeightAlias, check_tied_head
from kvrelay.protocol.errors import CheckpointError


class CheckpointWeights:
    """The `Weights` of a model that is served. They are registered under the names that `transformers` saves."""

    def __init__(self, module: Any, plan: Plan, factory: LayerFactory) -> None:
        _untie_a_head_that_differs(module, factory)
        self._module, self._plan, self._factory, self._empty = module, plan, copy(factory), weights_of(module)
        self._views, converted = checkpoint_views(module, self._empty)
        source = ModelSource(module, factory.checkpoint, factory.weights.source, self._views, converted)
        self._loader = self._factory.weights = replace(factory.weights, source=source)
        self._register_names()

    def tensor(self, name: str) -> Tensor:
        empty, views, loader = self._empty[name], self._views[name], self._loader
        dtype = torch.float32 if stays_in_float32(self._module, name, loader.dtype) else empty.dtype
        if [view.shape for view in views.values()] == [empty.shape]:
            return replace(loader, dtype=dtype).load(next(iter(views)), tuple(empty.shape))
        whole = torch.empty(empty.shape, dtype=dtype, device=loader.device)
        for saved, like in views.items():
            spec = ShardSpec(saved, tuple(like.shape))
            loader.register(spec, view_like(like, whole).copy_(dequantized(loader.source.read(saved, spec.shape, ()))))
        return whole

    def one_plus(self, weight: Tensor) -> Tensor:
        return self._factory.one_plus(weight)

    def linear(self, outputs: dict[str, ShardedDim]) -> Linear:
        ops, projection = self._column_parallel(outputs)
        return ops.linear(projection)

    def gated_linear(self, outputs: dict[str, ShardedDim], down: str, activation: Activation) -> GatedLinear:
        ops, projection = self._column_parallel(outputs)
        takes_fp8 = self._loader.takes_fp8(self._loader.scheme_of(self._specs(f"{down}.weight", range(1))[0]))
        return ops.gated_linear(projection._replace(fp8_output=takes_fp8), activation)

    def row_parallel(self, name: str, inputs: ShardedDim) -> RowParallelLinear:
        """Rank 0 adds the bias."""
        rows = range(len(self._empty[f"{name}.weight"]))
        biases = [] if self._factory.tp_group.shard.rank else self._specs(f"{name}.bias", rows)
        projection = self._loader.load_projection(self._specs(f"{name}.weight", rows, inputs[1]), biases)
        return self._ops({name: (len(rows), rows)}, inputs).row_parallel_linear(projection)

    def experts(self, name: str, experts: Experts) -> RoutedExperts:
        factory, loader, layer = self._factory, self._loader, layer_of(name) or 0
        count, hidden, width = self._empty[f"{name}.down_proj"].shape
        layers = tuple(layer_of(each) or 0 for each in self._plan.experts)
        shape = MoEConfig(layers=layers, count=count, per_token=experts.per_token, width=width)
        shape, own = shape.sharded(factory.tp_group.shard), factory.tp_group.shard.part(width)

        def specs_of(expert: int) -> list[ShardSpec]:
            starts = (2 * expert + half for half in (0, 1))
            halves = (range(each * width + own.start, each * width + own.stop) for each in starts)
            gate_up = [spec for rows in halves for spec in self._specs(f"{name}.gate_up_proj", rows)]
            return gate_up + self._specs(f"{name}.down_proj", range(expert * hidden, (expert + 1) * hidden), own)

        specs = list(map(specs_of, range(count)))
        weights = load_experts(factory, specs, loader.choose_scheme([spec for each in specs for spec in each]))
        counter = factory.metadata_builder(ExpertLoadCounter, lambda: ExpertLoadCounter(shape, loader.device))
        if not factory.has_kernels:
            return torch_experts(weights, partial(counter.add, layer), ExpertOptions(experts.activation))
        from kvrelay.engine.kernels.moe_gemm import triton_experts

        return triton_experts(shape, weights, hidden, counter, layer, ExpertOptions(experts.activation))

    def _column_parallel(self, outputs: dict[str, ShardedDim]) -> tuple[Ops, Projection]:
        matrices, biases = (
            [spec for name, (_, rows) in outputs.items() for spec in self._specs(f"{name}.{kind}", rows)]
            for kind in ("weight", "bias")
        )
        inputs = matrices[0].shape[-1]
        return self._ops(outputs, (inputs, range(inputs))), self._loader.load_projection(matrices, biases)

    def _ops(self, outputs: dict[str, ShardedDim], inputs: ShardedDim) -> Ops:
        """An adapter's modules are looked up under one prefix, however the model was saved."""
        names = {name: f"model.{strip_model_prefix(name)}" for name in outputs}
        adaptable = [names[name] for name in outputs if name in self._plan.adaptable]
        return self._factory.adapted_ops({names[name]: each for name, each in outputs.items()}, inputs, adaptable)

    def _specs(self, name: str, rows: range, *columns: range) -> list[ShardSpec]:
        """Where a checkpoint has these rows of a tensor, if there is one. The rows of stacked matrices count on."""
        if name not in self._empty:
            return []
        views, specs = [*self._views[name].items()], []
        row_size = self._empty[name].shape[-1] if self._empty[name].dim() > 1 else 1
        while rows:
            found = bisect_right(views, rows.start * row_size, key=lambda each: int(each[1].storage_offset()))
            saved, view = views[found - 1]
            height = view.shape[-2] if view.dim() > 1 else len(view)
            matrix, start = divmod(rows.start - int(view.storage_offset()) // row_size, height)
            within = range(start, min(height, start + len(rows)))
            stacked = [range(matrix, matrix + 1)] * (view.dim() == 3)
            specs.append(ShardSpec(saved, tuple(view.shape), (*stacked, within, *columns)))
            rows = rows[len(within) :]
        return specs

    def _register_names(self) -> None:
        """Lets an update use the names in a checkpoint or those in memory, with or without the model's prefix."""
        module, registry = self._module, self._loader.registry
        for name, views in self._views.items():
            for saved, view in views.items():
                registry.shapes[saved] = tuple(view.shape)
                registry.add_alias(toggle_prefix(module, saved), saved)
            extractors = {saved: partial(view_like, like) for saved, like in views.items()}
            for alias in map(strip_model_prefix, (name, toggle_prefix(module, name))):
                registry.aliases[alias] = WeightAlias(tuple(self._empty[name].shape), dict(extractors))
        others = {*module.state_dict(), *dict(module.named_buffers())} - self._empty.keys()
        unused = {name: tensor for name, tensor in module.state_dict().items() if name in others}
        others |= {saved for views in checkpoint_views(module, unused)[0].values() for saved in views}
        registry.ignored_patterns += [
            re.escape(strip_model_prefix(each)) for name in others for each in (name, toggle_prefix(module, name))
        ]
        registry.ignored_patterns += [f".*(?:{each}).*" for each in module._keys_to_ignore_on_load_unexpected or ()]
        registry.buffers += [each for name, each in module.named_buffers() if name in others]


def _untie_a_head_that_differs(module: Any, factory: LayerFactory) -> None:
    """Follows `transformers`, which uses a saved LM head that is not the embedding even if the config ties them."""
    head, embedding = module.get_output_embeddings(), module.get_input_embeddings()
    if head is None or head.weight is not embedding.weight:
        return
    name = f"{name_of(module, embedding)}.weight"
    try:
        if factory.weights.source.has(name):
            check_tied_head(factory.checkpoint, factory.weights.source, {name: tuple(head.weight.shape)})
    except CheckpointError:
        head.weight = nn.Parameter(torch.empty_like(head.weight))
