"""Configs of DeepSeek-V2 and V3, whose multi-head latent attention (MLA) caches one latent vector for each token."""

from kvrelay.checkpoint.config import LayerKind, ModelConfig, PositiveInt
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

_SIZES = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}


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


def _read(fields: ConfigFields, **experts: object) -> ModelConfig:
    require(fields, hidden_act="silu", moe_layer_freq=1)
    require_full_attention(fields)
    layers = list(range(fields["num_hidden_layers"]))[max(0, fields["first_k_dense_replace"]) :]
    if layers:
        require(fields, mlp_bias=False)
        experts |= {
            "layers": layers,
            "count": fields["n_routed_experts"],
            "per_token": fields["num_experts_per_tok"],
            "width": fields["moe_intermediate_size"],
            "shared_width": fields["moe_intermediate_size"] * fields.get("n_shared_experts", 0),
            "scale": fields["routed_scaling_factor"],
        }
    return build_config(
        fields,
        MLAConfig,
        code="deepseek",
        num_key_value_heads=1,
        head_dim=fields["qk_nope_head_dim"] + fields["qk_rope_head_dim"],
        experts=experts if layers else None,
        **bool_fields(fields, "attention_bias", "mlp_bias"),
    )


def _groups(fields: ConfigFields, judged_by: int) -> ConfigFields | None:
    count, per_token = fields["n_group"], fields["topk_group"]
    return None if count == per_token else {"count": count, "per_token": per_token, "judged_by": judged_by}


def _v2(saved: ConfigFields) -> ModelConfig:
    defaults = {"first_k_dense_replace": 0, "n_routed_experts": 64, "n_shared_experts": 2, "routed_scaling_factor": 1}
    saved = resolve_aliases(saved, num_experts="n_routed_experts")
    fields = with_defaults(saved | {"rope_interleave": True}, moe_intermediate_size=1407, **_SIZES, **defaults)
    # `transformers` ignores `norm_topk_prob` and DeepSeek's own code does not, so there would be no right answer.
    require(fields, scoring_func="softmax", norm_topk_prob=False)
    if is_grouped := fields.get("topk_method", "greedy") != "greedy":
        require(fields, topk_method="group_limited_greedy")
    return _read(fields, normalized=False, groups=_groups(fields, judged_by=1) if is_grouped else None)


def _v3(saved: ConfigFields) -> ModelConfig:
    """The multi-token prediction (MTP) layers are saved after the last layer, and are not read."""
    mlps = {"first_k_dense_replace": 3, "n_routed_experts": 256, "n_shared_experts": 1, "moe_intermediate_size": 2048}
    routing = {"num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}
    weighting = {"norm_topk_prob": True, "routed_scaling_factor": 2.5}
    saved = resolve_aliases(saved, num_local_experts="n_routed_experts")
    fields = with_defaults(saved | {"mlp_bias": False}, rope_interleave=True, **_SIZES, **mlps, **routing, **weighting)
    require(fields, scoring_func="sigmoid", topk_method="noaux_tc")
    normalized, groups = fields.get("norm_topk_prob", False), _groups(fields, judged_by=2)
    return _read(fields, scoring="sigmoid", biased=True, normalized=normalized, groups=groups)


READERS: dict[str, ConfigReader] = {"deepseek_v2": _v2, "deepseek_v3": _v3}
