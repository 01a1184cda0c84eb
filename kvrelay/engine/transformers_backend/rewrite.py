"""Carries out a `Plan`: gives an empty `transformers` model its weights, and kvrelay's layers in place of its own."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor, nn

from kvrelay.checkpoint.config import Activation
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.linear import GatedLinear, Linear, RowParallelLinear, ShardedDim
from kvrelay.engine.layers.moe import RoutedExperts
from kvrelay.engine.layers.norm import QKNorm, RMSNorm
from kvrelay.engine.quantization import values_of
from kvrelay.engine.transformers_backend.attention import PagedAttention
from kvrelay.engine.transformers_backend.plan import AttentionBlock, Experts, GatedMLP, Plan
from kvrelay.engine.transformers_backend.structure import text_modules, text_tensors, weights_of


class Weights(Protocol):
    """Where a model's tensors and GEMMs come from, by the names that the model has for them. None all-reduces."""

    def tensor(self, name: str) -> Tensor:
        """A whole tensor."""

    def one_plus(self, weight: Tensor) -> Tensor: ...

    def linear(self, outputs: dict[str, ShardedDim]) -> Linear: ...

    def gated_linear(self, outputs: dict[str, ShardedDim], down: str, activation: Activation) -> GatedLinear: ...

    def row_parallel(self, name: str, inputs: ShardedDim) -> RowParallelLinear: ...

    def experts(self, name: str, experts: Experts) -> RoutedExperts: ...


def set_tensors(module: Any, load: Callable[[str], Tensor], without: frozenset[str] = frozenset()) -> None:
    """Gives the text model its tensors, but for those of the modules in `without`. Tied tensors stay tied."""
    loaded = {
        id(empty): nn.Parameter(load(name), requires_grad=False) if isinstance(empty, nn.Parameter) else load(name)
        for name, empty in weights_of(module).items()
        if name.rpartition(".")[0] not in without
    }
    for name, empty in list(text_tensors(module)):
        if id(empty) in loaded:
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, loaded[id(empty)])


class Rewriter:
    """Replaces the `forward` of modules. Their parameters stay on the meta device, where code can read their types."""

    def __init__(
        self, module: Any, plan: Plan, weights: Weights, factory: LayerFactory, attention: PagedAttention
    ) -> None:
        self._module, self._plan, self._weights, self._attention = module, plan, weights, attention
        self._factory, self._tp_group = factory, factory.tp_group
        self._modules: dict[str, Any] = text_modules(module)
        self._tensors: dict[str, Tensor] = {}

    def rewrite(self) -> None:
        plan = self._plan
        set_tensors(self._module, self._load, without=frozenset([*plan.projections, *plan.experts]))
        forwards = {name: self._attention_block(block) for name, block in plan.attention_blocks.items()}
        forwards |= {name: self._gated_mlp(mlp) for name, mlp in plan.mlps.items()}
        forwards |= {name: self._experts(name, experts) for name, experts in plan.experts.items()}
        forwards |= {name: self._norm(name) for name in plan.norms}
        for group in plan.groups:
            forwards |= self._projections(group)
        for name, forward in forwards.items():
            self._modules[name].forward = forward

    def _load(self, name: str) -> Tensor:
        return self._tensors.setdefault(name, self._weights.tensor(name))

    def _gain(self, norm: str) -> Tensor:
        weight = self._tensors[f"{norm}.weight"]
        return self._weights.one_plus(weight) if self._plan.norms[norm].zero_centered else weight

    def _norm(self, name: str) -> Callable[..., Any]:
        norm, add_rms_norm = RMSNorm(self._gain(name), self._plan.norms[name].eps), self._factory.ops.add_rms_norm

        def forward(x: Tensor) -> Tensor:
            rows = _rows(x)
            return values_of(add_rms_norm(rows[None][:0], rows, norm)).view(x.shape)

        return forward

    def _attention_block(self, block: AttentionBlock) -> Callable[..., Any]:
        attention, head_dim, norm = self._attention, self._factory.config.head_dim, None
        qkv = self._weights.linear({name: self._outputs(name) for name in block.qkv})
        output = self._row_parallel(block.output)
        if block.norms:
            query, key = map(self._gain, block.norms)
            norm = QKNorm(query, key, self._plan.norms[block.norms[0]].eps)

        def forward(hidden_states: Tensor, *_: Any, position_embeddings: Any = None, **__: Any) -> tuple[Tensor, None]:
            rotation = attention.rotation(*position_embeddings) if block.rotates else None
            heads = qkv(_rows(hidden_states)).unflatten(1, (-1, head_dim))
            attended = attention.attend(heads, rotation, norm).flatten(1)
            return _summed(output(attended, None), hidden_states), None

        return forward

    def _gated_mlp(self, mlp: GatedMLP) -> Callable[..., Any]:
        inner = self._factory.sharded_dim(self._modules[mlp.gate].out_features)
        gate_up = self._weights.gated_linear({mlp.gate: inner, mlp.up: inner}, mlp.down, mlp.activation)
        down = self._row_parallel(mlp.down)
        return lambda hidden_states: _summed(down(gate_up(_rows(hidden_states)), None), hidden_states)

    def _experts(self, name: str, experts: Experts) -> Callable[..., Any]:
        """The function of the experts interface."""
        run, all_reduce = self._weights.experts(name, experts), self._tp_group.all_reduce

        def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            return all_reduce(_summed(run(*map(_rows, (hidden_states, top_k_index, top_k_weights))), hidden_states))

        return forward

    def _projections(self, group: tuple[str, ...]) -> dict[str, Callable[..., Any]]:
        style, gather = self._plan.styles.get(group[0], "gathered"), self._tp_group.gather_logits
        if style == "row":
            return {group[0]: self._row_projection(group[0])}
        sizes = {name: self._modules[name].out_features for name in group}
        outputs = {
            name: self._outputs(name) if style == "column" else self._factory.sharded_dim(size)
            for name, size in sizes.items()
        }
        shared = _SharedGemm(self._weights.linear(outputs), {name: len(own) for name, (_, own) in outputs.items()})

        def forward_of(name: str) -> Callable[[Tensor], Tensor]:
            def forward(x: Tensor) -> Tensor:
                output = shared.output_of(name, x)
                return (output if style == "column" else gather(output, sizes[name])).view(*x.shape[:-1], -1)

            return forward

        return {name: forward_of(name) for name in group}

    def _row_projection(self, name: str) -> Callable[..., Any]:
        """Takes this rank's inputs, or all of them."""
        layer, own = self._row_parallel(name), self._tp_group.shard.part(self._modules[name].in_features)
        return lambda x: _summed(layer(_rows(x if x.shape[-1] == len(own) else x[..., own.start : own.stop]), None), x)

    def _row_parallel(self, name: str) -> RowParallelLinear:
        inputs = self._factory.sharded_dim(self._modules[name].in_features)
        return self._tp_group.with_all_reduce(self._weights.row_parallel(name, inputs))

    def _outputs(self, name: str) -> ShardedDim:
        """A column-parallel projection's outputs. With more ranks than KV heads, several ranks hold the same head."""
        config, size = self._factory.config, self._modules[name].out_features
        kv_heads, head_dim = config.num_key_value_heads, config.head_dim
        if size == kv_heads * head_dim and hasattr(self._modules[name.rpartition(".")[0]], "is_causal"):
            own = self._tp_group.shard.kv_heads(kv_heads)
            return size, range(own.start * head_dim, own.stop * head_dim)
        return self._factory.sharded_dim(size)


class _SharedGemm:
    """One GEMM for several projections of the same input. The first that is called computes the outputs of all."""

    def __init__(self, gemm: Linear, widths: dict[str, int]) -> None:
        self._gemm, self._widths = gemm, widths
        self._waiting: dict[str, tuple[Tensor, Tensor]] = {}  # the input, and the output for it

    def output_of(self, name: str, x: Tensor) -> Tensor:
        if name not in self._waiting or self._waiting[name][0] is not x:
            outputs = self._gemm(_rows(x)).split([*self._widths.values()], dim=1)
            self._waiting = {each: (x, output) for each, output in zip(self._widths, outputs, strict=True)}
        return self._waiting.pop(name)[1]


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).contiguous()


def _summed(partials: Tensor, x: Tensor) -> Tensor:
    """The sum of a layer's partial sums, with the type and the leading dimensions of its input `x`."""
    return (partials[0] if len(partials) == 1 else partials.sum(0)).to(x.dtype).view(*x.shape[:-1], -1)
