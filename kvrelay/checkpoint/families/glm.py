"""Configs of GLM-4.5 to 4.7, which have DeepSeek-V3's experts with grouped-query attention.

GLM-4.7-Flash (`glm4_moe_lite`) has V3's attention too. GLM-5 is in `deepseek_sparse.py`.
"""

from typing import Any

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.families.deepseek import layers_after_dense, listed_moe_layers, read_mla, v3_experts, v3_fields
from kvrelay.checkpoint.hf_config import (
    ConfigFields,
    ConfigReader,
    build_config,
    require,
    require_full_attention,
    resolve_aliases,
)
from kvrelay.checkpoint.rope import checked_rope, rope_fields

_DEFAULTS = {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "rms_norm_eps": 1e-5}


class PartialRopeConfig(ModelConfig, frozen=True, kw_only=True):
    """A family whose RoPE rotates only the first values of each head."""

    partial_rotary_factor: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rotary_dim % 2 or not 0 < self.rotary_dim <= self.head_dim:
            raise ValueError(
                f"`partial_rotary_factor` (or `rotary_dim`) selects {self.rotary_dim} values of a `head_dim` of "
                f"{self.head_dim}, which cannot be rotated in pairs"
            )

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.partial_rotary_factor)


class GlmConfig(PartialRopeConfig, frozen=True, kw_only=True):
    qkv_bias: bool  # the output projection has none
    use_qk_norm: bool = False


def partial_rope_fields(fields: ConfigFields) -> ConfigFields:
    """The `rope` and the `partial_rotary_factor` of a `PartialRopeConfig`. The factor within the rope's fields wins."""
    share: Any = rope_fields(fields).get("partial_rotary_factor", fields.get("partial_rotary_factor", 1.0))
    return {"rope": checked_rope(fields, share), "partial_rotary_factor": share}


def _glm4_moe(saved: ConfigFields) -> ModelConfig:
    experts = {"n_routed_experts": 128, "moe_intermediate_size": 1408, "routed_scaling_factor": 1.0}
    fields = v3_fields(saved, num_key_value_heads=8, partial_rotary_factor=0.5, **_DEFAULTS, **experts)
    require(fields, hidden_act="silu")
    require_full_attention(fields)
    return build_config(
        fields,
        GlmConfig,
        code="glm",
        experts=v3_experts(fields, layers_after_dense(fields)),
        qkv_bias=fields.get("attention_bias", False),
        **partial_rope_fields(fields),
    )


def _glm4_moe_lite(saved: ConfigFields) -> ModelConfig:
    sizes = {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256, "moe_intermediate_size": 1536}
    experts = {"n_routed_experts": 64, "num_experts_per_tok": 4, "routed_scaling_factor": 1.8}
    saved = resolve_aliases(saved, head_dim="qk_rope_head_dim") | {"first_k_dense_replace": 1}  # which is not read
    fields = v3_fields(saved, **_DEFAULTS, **sizes, **experts)
    return read_mla(fields, v3_experts(fields, listed_moe_layers(fields)))


READERS: dict[str, ConfigReader] = {"glm4_moe": _glm4_moe, "glm4_moe_lite": _glm4_moe_lite}
