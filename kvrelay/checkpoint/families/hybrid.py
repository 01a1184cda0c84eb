"""Configs of the hybrid families, in which most layers are Mamba-2 in place of attention: Granite 4 and Bamba."""

import math
from typing import Self

import msgspec

from kvrelay.checkpoint.config import LayerKind, ModelConfig, Shard
from kvrelay.checkpoint.hf_config import (
    ConfigFields,
    ConfigReader,
    bool_fields,
    build_config,
    granite_multipliers,
    require,
    resolve_aliases,
    with_defaults,
)
from kvrelay.checkpoint.mamba import MambaConfig, count_slices
from kvrelay.checkpoint.rope import checked_rope

_KINDS: dict[str, LayerKind] = {
    "full_attention": "full",
    "linear_attention": "recurrent",
    "attention": "full",  # as `transformers` 4 spelt them
    "mamba": "recurrent",
}
_INFINITIES = math.inf, {"__float__": "Infinity"}, 1e308  # as configs spell it
_MAMBA_DEFAULTS = {"n_heads": 128, "n_groups": 1, "d_state": 256, "d_conv": 4, "conv_bias": False, "proj_bias": False}


class HybridConfig(ModelConfig, frozen=True, kw_only=True):
    mamba: MambaConfig
    rotated: float  # the fraction of each attention head that RoPE rotates

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head_dim % 2 or self.rotary_dim % 2:
            raise ValueError(f"a `head_dim` of {self.head_dim} cannot be turned in pairs")

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.rotated)

    def cache_entry(self, kind: LayerKind) -> tuple[int, tuple[int, ...]]:
        if kind == "recurrent":
            return self.mamba.slices, (sum(self.mamba.state_values),)
        return super().cache_entry(kind)

    @property
    def layer_parameters(self) -> int:
        attention = self.qkv_size + self.num_attention_heads * self.head_dim
        more = self.hidden_size * (self.mamba.in_proj_size + self.mamba.inner_size - attention)
        return super().layer_parameters + self.layer_kinds.count("recurrent") * more

    @property
    def peak_activation_values(self) -> int:
        mamba = self.mamba
        return max(
            super().peak_activation_values,
            4 * self.hidden_size + mamba.in_proj_size + mamba.slices * mamba.conv_channels + 2 * mamba.inner_size,
        )

    def sharded(self, shard: Shard) -> Self:
        mamba = self.mamba.sharded(shard) if "recurrent" in self.layer_kinds else self.mamba
        return msgspec.structs.replace(super().sharded(shard), mamba=mamba)


def layer_kinds(layer_types: list[str]) -> list[LayerKind]:
    if unknown := set(layer_types) - _KINDS.keys():
        raise ValueError(f"`layer_types` has {', '.join(sorted(unknown))}")
    return [_KINDS[name] for name in layer_types]


def require_no_time_step_limit(fields: ConfigFields) -> None:
    """`transformers` applies a limit to prompts but not to decoded tokens, so there is no answer to match."""
    if fields.get("time_step_limit", [0, math.inf]) not in ([0, each] for each in _INFINITIES):
        raise ValueError(
            f"`time_step_limit` (`mamba_dt_limit`) must be from 0 to infinity, not {fields['time_step_limit']}"
        )


def _read(fields: ConfigFields, **overrides: object) -> ModelConfig:
    require(fields, hidden_act="silu", number_of_conv_states=1)
    require_no_time_step_limit(fields)
    mamba = {name: fields.get(f"mamba_{name}", default) for name, default in _MAMBA_DEFAULTS.items()}
    width = fields.get("mamba_expand", 2) * fields["hidden_size"]
    size, rest = divmod(width, max(1, mamba["n_heads"]))
    if rest or fields.get("mamba_d_head", "auto") not in ("auto", size):
        raise ValueError(f"`mamba_n_heads` times `mamba_d_head` must be `mamba_expand` times `hidden_size`, {width}")
    mamba |= {"d_head": size, "slices": count_slices(mamba["n_heads"], mamba["n_groups"])}
    return build_config(
        fields, HybridConfig, code="hybrid", mamba=mamba, **bool_fields(fields, "attention_bias"), **overrides
    )


def _granite(saved: ConfigFields) -> ModelConfig:
    defaults = {"num_local_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 1024}
    fields = with_defaults(resolve_aliases(saved, layers_block_type="layer_types"), mamba_conv_bias=True, **defaults)
    layers = range(fields["num_hidden_layers"])
    kinds = layer_kinds(fields.get("layer_types") or ["mamba" for _ in layers])
    if (positions := fields.get("position_embedding_type", "nope")) not in ("rope", "nope"):
        raise ValueError(f"`position_embedding_type` must be 'rope' or 'nope', not {positions!r}")
    experts = {
        "layers": list(layers),
        "count": fields["num_local_experts"],
        "per_token": fields["num_experts_per_tok"],
        "width": fields["intermediate_size"],
        "shared_width": fields["shared_intermediate_size"],
    }
    return _read(
        fields,
        layer_kinds=kinds,
        rotated=float(positions == "rope"),
        experts=experts if experts["count"] else None,
        intermediate_size=experts["shared_width"],
        **granite_multipliers(fields),
    )


def _bamba(saved: ConfigFields) -> ModelConfig:
    fields = with_defaults(saved, num_key_value_heads=8, rms_norm_eps=1e-5, mamba_conv_bias=True)
    attending = fields.get("attn_layer_indices", ())
    kinds = ["full" if layer in attending else "recurrent" for layer in range(fields["num_hidden_layers"])]
    rope = checked_rope(fields | {"partial_rotary_factor": 0.5}, 0.5)  # `transformers` overwrites the outer field
    return _read(fields, layer_kinds=kinds, rotated=0.5, rope=rope, **bool_fields(fields, "mlp_bias"))


READERS: dict[str, ConfigReader] = {"granitemoehybrid": _granite, "bamba": _bamba}
