"""The gated delta net mixer, built from one rank's shard of the checkpoint. `delta_rule.py` has the recurrence."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from kvrelay.checkpoint.mamba import MambaConfig
from kvrelay.engine.batch import ForwardBatch
from kvrelay.engine.layers.delta_rule import DeltaParams, DeltaRuleBackend, Gate, TorchDeltaRule
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.norm import RMSNorm
from kvrelay.engine.layers.recurrent import load_conv, load_decays, shifted
from kvrelay.engine.quantization import Matrix, values_of
from kvrelay.engine.weights.loader import ShardSpec


class GatedDeltaNet:
    """A column-parallel projection, the delta rule, and a row-parallel `out_proj`. Value heads are split over ranks.

    The small projection to dt and beta is never quantized, so the input must not be in FP8.
    """

    def __init__(
        self, factory: LayerFactory, name: str, config: MambaConfig, is_interleaved: bool = False, gate: Gate = "silu"
    ) -> None:
        """`is_interleaved` is Qwen3-Next's layout, in which the projections' outputs are ordered by key head."""
        shard, weights = factory.tp_group.shard, factory.weights
        self._rule = factory.metadata_builder(DeltaRuleBackend, lambda: _make_backend(factory, config.sharded(shard)))
        projections, ab = (_interleaved_specs if is_interleaved else _separate_specs)(factory, name, config)
        self._in_proj = factory.ops.linear(weights.load_projection(projections))
        gain = replace(weights, dtype=torch.float32).load(f"{name}.norm.weight", (config.d_head,))
        self._params = DeltaParams(
            load_conv(factory, f"{name}.conv1d", config, _convolved_rows(factory, config)),
            values_of(weights.load_fused(ab).matrix),
            *load_decays(factory, name, config.n_heads),
            RMSNorm(gain, factory.config.rms_norm_eps),
            gate,
        )
        self.output = factory.row_parallel(f"{name}.out_proj", False, factory.sharded_dim(config.inner_size))

    def forward(self, x: Matrix, batch: ForwardBatch, cache: Tensor, on_stored: Callable[[], None]) -> Tensor:
        y = self._rule.run(values_of(x), self._in_proj(x), self._params, cache)
        on_stored()
        return y


def _convolved_rows(factory: LayerFactory, config: MambaConfig) -> list[range]:
    """This rank's values, keys and queries, in a tensor that has all queries, then all keys, then all values."""
    shard, all_keys = factory.tp_group.shard, config.n_groups * config.d_state
    heads = shard.kv_heads(config.n_groups)
    queries = range(heads.start * config.d_state, heads.stop * config.d_state)
    return [shifted(shard.part(config.inner_size), 2 * all_keys), shifted(queries, all_keys), queries]


def _separate_specs(factory: LayerFactory, name: str, config: MambaConfig) -> tuple[list[ShardSpec], list[ShardSpec]]:
    """This rank's rows for the gates, values, keys and queries, and those for dt and beta."""
    shard, hidden = factory.tp_group.shard, factory.config.hidden_size
    qkv_shape = config.inner_size + 2 * config.n_groups * config.d_state, hidden
    gates = ShardSpec(f"{name}.in_proj_z.weight", (config.inner_size, hidden), (shard.part(config.inner_size),))
    convolved = [ShardSpec(f"{name}.in_proj_qkv.weight", qkv_shape, (x,)) for x in _convolved_rows(factory, config)]
    heads = (shard.part(config.n_heads),)
    return [gates, *convolved], [ShardSpec(f"{name}.in_proj_{x}.weight", (config.n_heads, hidden), heads) for x in "ab"]


def _interleaved_specs(
    factory: LayerFactory, name: str, config: MambaConfig
) -> tuple[list[ShardSpec], list[ShardSpec]]:
    """As `_separate_specs`. One tensor has the query, key, values and gates of each key head, and one its b and a."""
    shard, per_group = factory.tp_group.shard, config.n_heads // config.n_groups
    groups, heads = shard.kv_heads(config.n_groups), shard.part(config.n_heads)
    own = range(per_group)[heads.start % per_group :][: len(heads)]  # of a group's value heads

    def by_group(tensor: str, stride: int, rows: list[range]) -> list[ShardSpec]:
        shape = config.n_groups * stride, factory.config.hidden_size
        return [ShardSpec(f"{name}.{tensor}.weight", shape, (shifted(x, n * stride),)) for x in rows for n in groups]

    query, width = range(config.d_state), per_group * config.d_head
    values = shifted(range(own.start * config.d_head, own.stop * config.d_head), 2 * len(query))
    rows = [shifted(values, width), values, shifted(query, len(query)), query]
    return (
        by_group("in_proj_qkvz", 2 * (len(query) + width), rows),
        by_group("in_proj_ba", 2 * per_group, [shifted(own, per_group), own]),
    )


def _make_backend(factory: LayerFactory, shape: MambaConfig) -> DeltaRuleBackend:
    if not factory.has_kernels:
        return TorchDeltaRule(shape)
    from kvrelay.engine.kernels.delta_rule import TritonDeltaRule

    return TritonDeltaRule(shape, factory.sizes.device, factory.sizes.draft_tokens)
