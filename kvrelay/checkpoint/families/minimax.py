"""The config of MiniMax-M2: grouped-query attention with partial RoPE, and experts with sigmoid routing."""

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.families.glm import PartialRopeConfig, partial_rope_fields
from kvrelay.checkpoint.hf_config import (
    ConfigFields,
    ConfigReader,
    build_config,
    require,
    require_full_attention,
    resolve_aliases,
    with_defaults,
)

_DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 5e6,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
}


def _minimax_m2(saved: ConfigFields) -> ModelConfig:
    fields = with_defaults(resolve_aliases(saved, num_experts="num_local_experts"), **_DEFAULTS)
    require(fields, hidden_act="silu")
    # `transformers` ignores these fields and MiniMax's own code does not, so there would be no right answer.
    require(fields, use_qk_norm=True, qk_norm_type="per_layer", scoring_func="sigmoid", use_routing_bias=True)
    require_full_attention(fields)
    if "rotary_dim" in fields and "partial_rotary_factor" not in saved:
        fields["partial_rotary_factor"] = fields["rotary_dim"] / fields["head_dim"]
    experts = {
        "layers": list(range(fields["num_hidden_layers"])),
        "count": fields["num_local_experts"],
        "per_token": fields["num_experts_per_tok"],
        "width": fields["intermediate_size"],
        "scoring": "sigmoid",
        "biased": True,
    }
    return build_config(fields, PartialRopeConfig, code="minimax", experts=experts, **partial_rope_fields(fields))


READERS: dict[str, ConfigReader] = {"minimax_m2": _minimax_m2}
