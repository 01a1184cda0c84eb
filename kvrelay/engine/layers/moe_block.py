"""Builds a mixture-of-experts (MoE) block from one rank's shard of the checkpoint.

Experts are tensor-parallel: every rank holds a slice of every expert. Shared experts are cut to the width of the routed
ones, so that the same GEMM serves both, unless they are quantized in another way. On a data-parallel node a rank holds
some whole experts instead (`engine/expert_parallel/`), and the shared ones are a dense MLP.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.config import MoEConfig, Shard
from kvrelay.checkpoint.files import strip_model_prefix
from kvrelay.checkpoint.quantization import Scheme
from kvrelay.engine.expert_parallel.layer import ExpertParallelMoE
from kvrelay.engine.expert_parallel.slots import ExpertSlots
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.linear import RowParallelLinear, ShardedDim
from kvrelay.engine.layers.moe import SWIGLU, ExpertLoadCounter, ExpertOptions, ExpertWeights, MoE, MoEGate, torch_moe
from kvrelay.engine.quantization import values_of
from kvrelay.engine.weights.loader import ShardSpec, WeightAlias


class MoEWeightNames(NamedTuple):
    """Weight names within a layer. An expert has a gate, an up and a down matrix, or the first two fused.

    An expert that has only `up_proj` and `down_proj` has no gate.
    """

    router: str
    routed: tuple[str, ...]  # with `{}` for the expert's index, unless one tensor holds all experts
    shared: tuple[str, ...] = ()
    block: str = "mlp"  # the block's name in a model that `transformers` has loaded, if it has one
    gate: str = "gate"  # the router's name within that block
    shared_gate: str | None = None  # Qwen: the projection to a logit, whose sigmoid weighs the shared experts
    bias_in_block: bool = False  # MiniMax: the correction bias belongs to the block, and not to its router


_CORRECTION_BIAS = "e_score_correction_bias"
_PROJECTIONS = "gate_proj", "up_proj", "down_proj"
DEFAULT_MOE_NAMES = MoEWeightNames(
    router="mlp.gate",
    routed=tuple(f"mlp.experts.{{}}.{each}" for each in _PROJECTIONS),
    shared=tuple(f"mlp.shared_experts.{each}" for each in _PROJECTIONS),
)
MIXTRAL_MOE_NAMES = MoEWeightNames(
    router="block_sparse_moe.gate", routed=tuple(f"block_sparse_moe.experts.{{}}.w{each}" for each in "132")
)
GRANITE_MOE_NAMES = MoEWeightNames(
    router="block_sparse_moe.router.layer",
    routed=("block_sparse_moe.input_linear", "block_sparse_moe.output_linear"),
    shared=("shared_mlp.input_linear", "shared_mlp.output_linear"),
    block="block_sparse_moe",
    gate="router",
)


def moe_block(
    factory: LayerFactory, layer: str, number: int, names: MoEWeightNames = DEFAULT_MOE_NAMES
) -> RowParallelLinear:
    """The MoE block of a layer such as `model.layers.3`, as `config.experts` describes it."""
    config, weights = factory.config.experts, factory.weights
    assert config is not None
    local, router = config.sharded(factory.tp_group.shard), load_router(factory, layer, names)
    routed, shared = _routed_specs(factory, layer, names, config), _shared_specs(factory, layer, names, config)
    scheme = weights.choose_scheme([spec for expert in routed for spec in expert])
    shared_mlp = None
    if shared and (factory.groups.data or any(weights.scheme_of(spec) != scheme for spec in shared)):
        shared_mlp, local = _shared_mlp(factory, shared), msgspec.structs.replace(local, shared_width=0)
        if shared_mlp and names.shared_gate:
            shared_mlp = _with_gate(shared_mlp, router.weight[config.count :])
    elif shared:
        weights.choose_scheme(shared)
        inner = factory.tp_group.shard.part(config.shared_width)
        parts = (inner[start : start + local.width] for start in range(0, len(inner), local.width))
        routed += [_shard_specs(factory, layer, names.shared, config.shared_width, columns) for columns in parts]
    moe = expert_layer(factory, number, local, router, routed, scheme, shared=shared_mlp)
    _add_aliases(factory, layer, names, config)
    return factory.tp_group.with_all_reduce(moe)


def load_router(factory: LayerFactory, layer: str, names: MoEWeightNames) -> MoEGate:
    config, weights, name = factory.config.experts, factory.weights, f"{layer}.{names.router}"
    assert config is not None
    float32_loader = replace(weights, dtype=torch.float32)  # the biases are large, and differ little between experts
    router_specs = [ShardSpec(f"{name}.weight", (config.count, factory.config.hidden_size))]
    if names.shared_gate:
        router_specs.append(ShardSpec(f"{layer}.{names.shared_gate}.weight", (1, factory.config.hidden_size)))
    bias = f"{name.rpartition('.')[0] if names.bias_in_block else name}.{_CORRECTION_BIAS}"
    router = MoEGate(
        values_of(weights.load_fused(router_specs).matrix),
        float32_loader.load(bias, (config.count,)) if config.biased else None,
    )
    if names.bias_in_block:
        weights.registry.add_alias(f"{layer}.{names.block}.{_CORRECTION_BIAS}", bias)
    return router


def routed_experts(
    factory: LayerFactory, layer: str, number: int, names: MoEWeightNames, router: MoEGate, options: ExpertOptions
) -> MoE:
    """An `expert_layer` without shared experts, for a family that loads its own router."""
    config = factory.config.experts
    assert config is not None
    routed = _routed_specs(factory, layer, names, config)
    scheme = factory.weights.choose_scheme([spec for expert in routed for spec in expert])
    moe = expert_layer(factory, number, config.sharded(factory.tp_group.shard), router, routed, scheme, options)
    _add_aliases(factory, layer, names, config)
    return moe


def expert_layer(
    factory: LayerFactory,
    number: int,
    local: MoEConfig,
    router: MoEGate,
    specs: list[list[ShardSpec]],
    scheme: Scheme | None,
    options: ExpertOptions = SWIGLU,
    shared: RowParallelLinear | None = None,
) -> MoE:
    """This rank's part of an MoE layer, on the device's kernels. It has no all-reduce.

    `specs` has each expert's matrices, cut to `expert_shard`. `local` is the shape of a tensor-parallel slice.
    """
    if factory.groups.data:
        slots = ExpertSlots(factory.sizes.parallel, factory.weights, specs)
        experts = load_experts(factory, slots.specs, scheme)
        return ExpertParallelMoE(factory, number, router, slots, experts, options, shared)
    load_counter = factory.metadata_builder(ExpertLoadCounter, lambda: ExpertLoadCounter(local, factory.sizes.device))
    build = torch_moe
    if factory.has_kernels:
        from kvrelay.engine.kernels.moe_gemm import triton_moe

        build = triton_moe
    moe = build(local, router, load_experts(factory, specs, scheme), load_counter, number, options)
    if not shared:
        return moe
    return lambda x, _, router_input=None, given_ids=None: torch.cat(
        [moe(x, None, router_input, given_ids), shared(x, None)]
    )


def expert_shard(factory: LayerFactory) -> Shard:
    """The slice that this rank has of each of its experts."""
    return Shard() if factory.groups.data else factory.tp_group.shard


def _routed_specs(factory: LayerFactory, layer: str, names: MoEWeightNames, config: MoEConfig) -> list[list[ShardSpec]]:
    """The gate, up and down shards of each routed expert."""
    columns, count, experts = expert_shard(factory).part(config.width), config.count, []
    for index in range(count):
        specs = _shard_specs(factory, layer, [name.format(index) for name in names.routed], config.width, columns)
        if "{}" not in names.routed[0]:
            specs = [ShardSpec(name, (count, *shape), (range(index, index + 1), *part)) for name, shape, part in specs]
        experts.append(specs)
    return experts


def _shared_specs(factory: LayerFactory, layer: str, names: MoEWeightNames, config: MoEConfig) -> list[ShardSpec]:
    """The gate, up and down shards of all shared experts together, which are registered even if they are empty."""
    if not config.shared_width:
        return []
    inner = factory.tp_group.shard.part(config.shared_width)
    specs = _shard_specs(factory, layer, names.shared, config.shared_width, inner)
    factory.weights.registry.shapes |= {spec.name: spec.shape for spec in specs}
    return specs


def _shared_mlp(factory: LayerFactory, specs: list[ShardSpec]) -> RowParallelLinear | None:
    """The shared experts as a dense MLP, for a checkpoint that has them in another format than the routed ones."""
    (*gate_up_specs, down_spec), weights = specs, factory.weights
    if not down_spec.ranges[-1]:
        for fused in gate_up_specs, [down_spec]:  # the schemes are part of the fingerprint, on every rank
            weights.choose_scheme(fused)
        return None
    name, width = down_spec.name.removesuffix(".weight"), down_spec.shape[-1]
    gate_up = factory.gated_linear(weights.load_projection(gate_up_specs), name, width, "silu")
    down = factory.ops.row_parallel_linear(weights.load_projection([down_spec]))
    return lambda x, residual: down(gate_up(x), residual)


def _with_gate(mlp: RowParallelLinear, gate: Tensor) -> RowParallelLinear:
    return lambda x, _: mlp(x, None) * functional.linear(values_of(x), gate).sigmoid_()


def load_experts(
    factory: LayerFactory, experts: list[list[ShardSpec]], scheme: Scheme | None
) -> Iterator[ExpertWeights]:
    """Yields experts one at a time, so that at most one is held twice while they are stacked. All have one format."""
    weights = factory.weights
    gate_up_format, down_format = (weights.format_of([specs[n] for specs in experts], scheme) for n in (0, -1))
    for *gate_up, down in experts:
        yield ExpertWeights(weights.load_fused(gate_up, gate_up_format), weights.load_fused([down], down_format))


def _shard_specs(factory: LayerFactory, layer: str, mlp: Sequence[str], width: int, columns: range) -> list[ShardSpec]:
    """The gate, up and down shards for these columns of an expert's intermediate dimension."""
    hidden = factory.config.hidden_size
    *gate_up, down = (f"{layer}.{name}.weight" for name in mlp)
    specs = [ShardSpec(name, (width, hidden), (columns,)) for name in gate_up]
    if len(gate_up) == 1 and not mlp[0].endswith(".up_proj"):
        specs = fused_gate_up_specs(gate_up[0], (width, columns), hidden)
    return [*specs, ShardSpec(down, (hidden, width), (range(hidden), columns))]


def fused_gate_up_specs(name: str, inner: ShardedDim, hidden: int) -> list[ShardSpec]:
    """The gate and up shards of a checkpoint that stores both in one matrix."""
    width, columns = inner
    return [ShardSpec(name, (2 * width, hidden), (range(at + columns.start, at + columns.stop),)) for at in (0, width)]


def _add_aliases(factory: LayerFactory, layer: str, names: MoEWeightNames, config: MoEConfig) -> None:
    """Lets weight updates use the in-memory names of `transformers`, which has a layer's experts in two tensors."""
    registry, count, width, hidden = factory.weights.registry, config.count, config.width, factory.config.hidden_size
    block, saved = f"{layer}.{names.block}".rstrip("."), [f"{layer}.{name}.weight" for name in names.routed]
    fused = f"{block}.experts.gate_up_proj", f"{block}.experts.down_proj"
    registry.add_alias(f"{block}.{names.gate}.weight", f"{layer}.{names.router}.weight")
    if "{}" not in saved[0]:
        for alias, name in zip(fused, saved, strict=True):
            registry.add_alias(alias, name)
        return

    def extractors(name: str, rows: slice) -> dict[str, Callable[[Tensor], Tensor]]:
        return {name.format(index): itemgetter((index, rows)) for index in range(count)}

    if len(saved) == 2:
        inputs = {f"{block}.experts.up_proj": WeightAlias((count, width, hidden), extractors(saved[0], slice(None)))}
    else:
        gate_up = extractors(saved[0], slice(width)) | extractors(saved[1], slice(width, None))
        inputs = {fused[0]: WeightAlias((count, 2 * width, hidden), gate_up)}
    aliases = inputs | {fused[1]: WeightAlias((count, hidden, width), extractors(saved[-1], slice(None)))}
    registry.aliases |= {strip_model_prefix(name): alias for name, alias in aliases.items()}
