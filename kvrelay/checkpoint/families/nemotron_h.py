"""The config of Nemotron-H, which is also that of Nemotron 3.

Each of its layers is one block: Mamba-2, attention, an MLP or experts. Here a decoder layer is a mixer together with
the MLP or the experts after it, if there are any.
"""

import re
from typing import Self

import msgspec

from kvrelay.checkpoint.config import ModelConfig, MoEConfig, Shard
from kvrelay.checkpoint.families.hybrid import HybridConfig, require_no_time_step_limit
from kvrelay.checkpoint.field_types import PositiveInt
from kvrelay.checkpoint.hf_config import (
    ConfigFields,
    ConfigReader,
    build_config,
    require,
    resolve_aliases,
    with_defaults,
)
from kvrelay.checkpoint.mamba import count_slices

MAMBA, ATTENTION, MLP, EXPERTS = "M*-E"  # the letters of `hybrid_override_pattern`

_LETTERS = {"linear_attention": MAMBA, "full_attention": ATTENTION, "mlp": MLP, "moe": EXPERTS}
_LETTERS |= {"mamba": MAMBA, "attention": ATTENTION}  # as `transformers` 4 spelt them
_ALIASES = {"layer_types": "layers_block_type", "num_local_experts": "n_routed_experts"}
_ALIASES |= {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_conv_bias": "use_conv_bias"}
_ALIASES |= {"mamba_dt_limit": "time_step_limit"}
_DEFAULTS = {
    "vocab_size": 131_072,
    "hidden_size": 4096,
    "intermediate_size": 21_504,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "layer_norm_epsilon": 1e-5,
    "hybrid_override_pattern": "ME*-",
    "use_conv_bias": True,
    "pad_token_id": 0,
}


class _MambaFields(msgspec.Struct):
    mamba_num_heads: PositiveInt = 128
    mamba_head_dim: PositiveInt = 64
    ssm_state_size: PositiveInt = 128
    n_groups: PositiveInt = 8
    conv_kernel: int = 4
    use_conv_bias: bool = False
    use_bias: bool = False

    def __post_init__(self) -> None:
        if not 2 <= self.conv_kernel <= 8:
            raise ValueError(f"`conv_kernel` (`mamba_d_conv`) must be from 2 to 8, not {self.conv_kernel}")


class _ExpertFields(msgspec.Struct):
    n_routed_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2
    moe_intermediate_size: PositiveInt = 7688
    moe_shared_expert_intermediate_size: PositiveInt = 7688
    moe_latent_size: PositiveInt | None = None
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    routed_scaling_factor: float = 1.0


class UngatedMoEConfig(MoEConfig, frozen=True, kw_only=True):
    """Experts with an up and a down matrix. `layers` counts blocks, and the shared expert is a dense MLP."""

    dense_width: PositiveInt  # of the shared expert
    latent_size: PositiveInt | None  # if set, the routed experts work between projections to this size and back

    def parameters(self, hidden: int) -> int:
        around = len(self.layers) * hidden * (self.count + 2 * self.dense_width + 2 * (self.latent_size or 0))
        return around + self.count * self.parameters_per_expert(hidden)

    def parameters_per_expert(self, hidden: int) -> int:
        return len(self.layers) * 2 * (self.latent_size or hidden) * self.width

    def peak_activation_values(self, hidden: int) -> int:
        """The partial sums are held twice while they are joined with those of the shared expert."""
        return 2 * super().peak_activation_values(hidden) + 2 * self.dense_width

    def sharded(self, shard: Shard) -> Self:
        return msgspec.structs.replace(super().sharded(shard), dense_width=len(shard.part(self.dense_width)))


class NemotronHConfig(HybridConfig, frozen=True, kw_only=True):
    experts: UngatedMoEConfig | None = None
    blocks: str  # a letter for each

    @property
    def saved_layers(self) -> int:
        return len(self.blocks)

    def saved_range(self, layers: range) -> range:
        starts = [*(n for n, block in enumerate(self.blocks) if block in (MAMBA, ATTENTION)), len(self.blocks)]
        return range(starts[layers.start], starts[layers.stop])

    @property
    def mlp_parameters(self) -> int:
        sparse = self.experts.parameters(self.hidden_size) if self.experts else 0
        return self.blocks.count(MLP) * 2 * self.hidden_size * self.intermediate_size + sparse

    @property
    def unsupported_settings(self) -> dict[str, str]:
        return dict.fromkeys(("lora", "max_loras"), "adapters of its `mixer` modules are not implemented")


def _blocks(fields: ConfigFields) -> str:
    name, blocks = "hybrid_override_pattern", fields["hybrid_override_pattern"]
    if "layers_block_type" in fields:
        name, blocks = "layers_block_type", "".join(_LETTERS.get(each, "?") for each in fields["layers_block_type"])
    if not re.fullmatch(r"([M*][-E]?)+", blocks):
        raise ValueError(
            f"`{name}` (`layer_types`) must have Mamba or attention layers, each followed by at most one MLP or MoE"
        )
    return str(blocks)


def _mamba(fields: ConfigFields) -> ConfigFields:
    saved = msgspec.convert(fields, _MambaFields)
    return {
        "n_heads": saved.mamba_num_heads,
        "d_head": saved.mamba_head_dim,
        "d_state": saved.ssm_state_size,
        "n_groups": saved.n_groups,
        "d_conv": saved.conv_kernel,
        "conv_bias": saved.use_conv_bias,
        "proj_bias": saved.use_bias,
        "slices": count_slices(saved.mamba_num_heads, saved.n_groups),
    }


def _experts(fields: ConfigFields, blocks: str) -> ConfigFields:
    saved = msgspec.convert(fields, _ExpertFields)
    if saved.moe_latent_size:
        require(fields, mlp_bias=False)
    return {
        "layers": [number for number, block in enumerate(blocks) if block == EXPERTS],
        "count": saved.n_routed_experts,
        "per_token": saved.num_experts_per_tok,
        "width": saved.moe_intermediate_size,
        "scoring": "sigmoid",
        "biased": True,
        "groups": {"count": saved.n_group, "per_token": saved.topk_group, "judged_by": 2},
        "normalized": fields.get("norm_topk_prob", False),
        "scale": saved.routed_scaling_factor,
        "dense_width": saved.moe_shared_expert_intermediate_size,
        "latent_size": saved.moe_latent_size,
    }


def _nemotron_h(saved: ConfigFields) -> ModelConfig:
    fields = with_defaults(resolve_aliases(saved, **_ALIASES), norm_topk_prob=True, **_DEFAULTS)
    require(fields, mamba_hidden_act="silu", mlp_hidden_act="relu2", number_of_conv_states=1)
    require_no_time_step_limit(fields)
    blocks = _blocks(fields)
    kinds = ["recurrent" if block == MAMBA else "full" for block in blocks if block in (MAMBA, ATTENTION)]
    return build_config(
        fields,
        NemotronHConfig,
        code="nemotron_h",
        blocks=blocks,
        num_hidden_layers=len(kinds),
        layer_kinds=kinds,
        mamba=_mamba(fields),
        experts=_experts(fields, blocks) if EXPERTS in blocks else None,
        rope={},
        rotated=0.0,
        max_position_embeddings=fields["max_position_embeddings"],
        rms_norm_eps=fields["layer_norm_epsilon"],
        mlp_bias=fields.get("mlp_bias", False),
        tie_word_embeddings=False,  # `transformers` never ties this family's
    )


READERS: dict[str, ConfigReader] = {"nemotron_h": _nemotron_h}
