"""Configs of DeepSeek-V2 and V3, whose multi-head latent attention (MLA) caches one latent vector for each token.

Kimi K2, the text model of Kimi K2.5, and Sarvam are V3 under other names. Youtu is V3 without experts.
"""

from kvrelay.checkpoint.config import LayerKind, ModelConfig
from kvrelay.checkpoint.field_types import PositiveInt
from kvrelay.checkpoint.hf_config import (
    ConfigFields,
    ConfigReader,
    bool_fields,
    build_config,
    require,
    require_full_attention,
    resolve_aliases,
    with_defaults,
)
from kvrelay.checkpoint.wrappers import text_model_reader

_SIZES = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_V3_DEFAULTS: ConfigFields = {
    **_SIZES,
    "rope_interleave": True,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "moe_intermediate_size": 2048,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}


class MLAConfig(ModelConfig, frozen=True, kw_only=True):
    """`head_dim` is that of a query or a key, whose last `qk_rope_head_dim` values are rotated."""

    kv_lora_rank: PositiveInt
    qk_nope_head_dim: PositiveInt
    qk_rope_head_dim: PositiveInt
    v_head_dim: PositiveInt
    q_lora_rank: PositiveInt | None = None  # queries may come from a latent too, which is not cached
    rope_interleave: bool = False  # RoPE rotates adjacent pairs, and not the two halves

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.qk_rope_head_dim % 2:
            raise ValueError(f"`qk_rope_head_dim` must be even, not {self.qk_rope_head_dim}")

    @property
    def latent_size(self) -> int:
        """The cached values of a token: the latent, and the rotated part of the key, which all heads share."""
        return self.kv_lora_rank + self.qk_rope_head_dim

    @property
    def score_scale(self) -> float:
        return float(self.rope.yarn_mscale(self.rope.mscale_all_dim) ** 2 * self.head_dim**-0.5)

    def cache_entry(self, kind: LayerKind) -> tuple[int, tuple[int, ...]]:
        return 1, (self.latent_size,)

    @property
    def layer_parameters(self) -> int:
        heads, hidden, query_rank = self.num_attention_heads, self.hidden_size, self.q_lora_rank or 0
        down = hidden * (query_rank + self.latent_size)
        up = (query_rank or hidden) * self.head_dim + self.kv_lora_rank * (self.qk_nope_head_dim + self.v_head_dim)
        return self.num_hidden_layers * (down + heads * (up + self.v_head_dim * hidden)) + self.mlp_parameters

    @property
    def peak_activation_values(self) -> int:
        """Each head adds its absorbed query, a token's expanded key and value, and an output in two precisions."""
        each = self.kv_lora_rank + self.qk_nope_head_dim + 4 * self.v_head_dim
        return super().peak_activation_values + self.num_attention_heads * each


def read_mla(
    fields: ConfigFields, experts: ConfigFields | None, config_class: type[MLAConfig] = MLAConfig, **overrides: object
) -> ModelConfig:
    require(fields, hidden_act="silu")
    require_full_attention(fields)
    return build_config(
        fields,
        config_class,
        code="deepseek",
        num_key_value_heads=1,
        head_dim=fields["qk_nope_head_dim"] + fields["qk_rope_head_dim"],
        experts=experts,
        **bool_fields(fields, "attention_bias") | overrides,
    )


def deepseek_experts(fields: ConfigFields, layers: list[int], **routing: object) -> ConfigFields | None:
    """The fields of an `MoEConfig` for these layers, from the names that DeepSeek has for them."""
    require(fields, moe_layer_freq=1)
    if not layers:
        return None
    return routing | {
        "layers": layers,
        "count": fields["n_routed_experts"],
        "per_token": fields["num_experts_per_tok"],
        "width": fields["moe_intermediate_size"],
        "shared_width": fields["moe_intermediate_size"] * fields.get("n_shared_experts", 0),
        "scale": fields["routed_scaling_factor"],
    }


def v3_experts(fields: ConfigFields, layers: list[int]) -> ConfigFields | None:
    """V3's routing: sigmoid scores, with a correction bias."""
    require(fields, scoring_func="sigmoid", topk_method="noaux_tc")
    normalized, groups = fields.get("norm_topk_prob", False), expert_groups(fields, judged_by=2)
    return deepseek_experts(fields, layers, scoring="sigmoid", biased=True, normalized=normalized, groups=groups)


def expert_groups(fields: ConfigFields, judged_by: int) -> ConfigFields | None:
    count, per_token = fields["n_group"], fields["topk_group"]
    return None if count == per_token else {"count": count, "per_token": per_token, "judged_by": judged_by}


def layers_after_dense(fields: ConfigFields) -> list[int]:
    return list(range(fields["num_hidden_layers"]))[max(0, fields["first_k_dense_replace"]) :]


def layers_of_type(fields: ConfigFields, name: str, wanted: str, other: str) -> list[int]:
    """The layers that have the type `wanted` in a field that lists one of two types for each layer."""
    types = fields[name]
    if len(types) != fields["num_hidden_layers"] or not set(types) <= {wanted, other}:
        raise ValueError(f"`{name}` must have {wanted!r} or {other!r} for each of `num_hidden_layers`")
    return [number for number, each in enumerate(types) if each == wanted]


def listed_moe_layers(fields: ConfigFields) -> list[int]:
    """The MoE layers of a family in which `mlp_layer_types` wins over `first_k_dense_replace`."""
    if "mlp_layer_types" in fields:
        return layers_of_type(fields, "mlp_layer_types", "sparse", "dense")
    return layers_after_dense(fields)


def v3_fields(saved: ConfigFields, **defaults: object) -> ConfigFields:
    """A config with V3's defaults, except for those given."""
    return with_defaults(resolve_aliases(saved, num_local_experts="n_routed_experts"), **_V3_DEFAULTS | defaults)


def _v2(saved: ConfigFields) -> ModelConfig:
    defaults = {"first_k_dense_replace": 0, "n_routed_experts": 64, "n_shared_experts": 2, "routed_scaling_factor": 1}
    saved = resolve_aliases(saved, num_experts="n_routed_experts")
    fields = with_defaults(saved | {"rope_interleave": True}, moe_intermediate_size=1407, **_SIZES, **defaults)
    # `transformers` ignores `norm_topk_prob` and DeepSeek's own code does not, so there would be no right answer.
    require(fields, scoring_func="softmax", norm_topk_prob=False)
    if is_grouped := fields.get("topk_method", "greedy") != "greedy":
        require(fields, topk_method="group_limited_greedy")
    groups = expert_groups(fields, judged_by=1) if is_grouped else None
    if experts := deepseek_experts(fields, layers_after_dense(fields), normalized=False, groups=groups):
        require(fields, mlp_bias=False)
    return read_mla(fields, experts, **bool_fields(fields, "mlp_bias"))


def _v3(saved: ConfigFields, **defaults: object) -> ModelConfig:
    """The multi-token prediction (MTP) layers are saved after the last layer, and are not read."""
    fields = v3_fields(saved, **defaults)
    return read_mla(fields, v3_experts(fields, layers_after_dense(fields)))


def _sarvam(saved: ConfigFields) -> ModelConfig:
    saved = resolve_aliases(saved, num_experts="n_routed_experts", num_shared_experts="n_shared_experts")
    if "deepseek_yarn" in (scaling := dict(saved.get("rope_scaling") or {})).values():
        saved |= {"rope_scaling": scaling | {"rope_type": "yarn"}}
    return _v3(saved, n_routed_experts=128, q_lora_rank=None, n_group=1, topk_group=1, first_k_dense_replace=1)


def _youtu(saved: ConfigFields) -> ModelConfig:
    return read_mla(with_defaults(saved, rope_interleave=True, tie_word_embeddings=True, **_SIZES), experts=None)


_V3_READERS: dict[str, ConfigReader] = {"deepseek_v3": _v3, "kimi_k2": _v3}
READERS: dict[str, ConfigReader] = _V3_READERS | {
    "deepseek_v2": _v2,
    "kimi_k25": text_model_reader(_V3_READERS),
    "sarvam_mla": _sarvam,
    "youtu": _youtu,
}
