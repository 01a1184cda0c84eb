"""Configs of Llama and the families that run on its code.

Granite, Mistral, Qwen2 and Qwen3 are dense. Mixtral, Granite MoE and Qwen3-MoE have experts in place of the MLP.
"""

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.hf_config import (
    ConfigFields,
    ConfigReader,
    bool_fields,
    build_config,
    granite_multipliers,
    require,
    require_full_attention,
    resolve_aliases,
    sliding_window_fields,
    with_defaults,
)


def _read(fields: ConfigFields, **overrides: object) -> ModelConfig:
    require(fields, hidden_act="silu")
    return build_config(fields, ModelConfig, code="llama", **overrides)


def _llama(saved: ConfigFields, **overrides: object) -> ModelConfig:
    require_full_attention(fields := with_defaults(saved))
    return _read(fields, **bool_fields(fields, "attention_bias", "mlp_bias"), **overrides)


def _granite(saved: ConfigFields) -> ModelConfig:
    return _llama(saved, **granite_multipliers(with_defaults(saved)))


def _mistral(saved: ConfigFields) -> ModelConfig:
    fields = with_defaults(saved, sliding_window=4096, num_key_value_heads=8)
    return _read(fields, **sliding_window_fields(fields, lambda _: True))


def _qwen2(saved: ConfigFields, **overrides: object) -> ModelConfig:
    window = saved.get("sliding_window", 4096) if saved.get("use_sliding_window") else None
    fields = with_defaults(saved | {"sliding_window": window, "attention_chunk_size": None})
    return _read(
        fields, **sliding_window_fields(fields, lambda layer: layer >= fields.get("max_window_layers", 28)), **overrides
    )


def _qwen3(saved: ConfigFields) -> ModelConfig:
    return _qwen2({"head_dim": 128} | saved, **bool_fields(with_defaults(saved), "attention_bias"))


def _read_moe(fields: ConfigFields, overrides: ConfigFields, **experts: object) -> ModelConfig:
    require(fields, hidden_act="silu")
    implied = {
        "layers": list(range(fields["num_hidden_layers"])),
        "count": fields["num_local_experts"],
        "per_token": fields["num_experts_per_tok"],
        "width": fields["intermediate_size"],
    }
    moe = implied | experts
    return build_config(fields, ModelConfig, code="llama", experts=moe if moe["layers"] else None, **overrides)


def uniform_window(fields: ConfigFields) -> ConfigFields:
    """In `transformers` these families have one mask for all layers, and only their cache follows `layer_types`."""
    window = sliding_window_fields(fields, lambda _: True)
    if window != sliding_window_fields(fields | {"layer_types": ()}, lambda _: True):
        raise ValueError(f"`layer_types` must be sliding_attention throughout, as {fields['model_type']} has one mask")
    return window


def _mixtral(saved: ConfigFields) -> ModelConfig:
    defaults = {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
    fields = with_defaults(
        resolve_aliases(saved, num_experts="num_local_experts"), num_local_experts=8, num_experts_per_tok=2, **defaults
    )
    return _read_moe(fields, uniform_window(fields))


def _granite_moe(saved: ConfigFields) -> ModelConfig:
    require_full_attention(fields := with_defaults(saved, num_local_experts=8, num_experts_per_tok=2))
    return _read_moe(fields, granite_multipliers(fields) | bool_fields(fields, "attention_bias"))


def qwen_moe_layers(fields: ConfigFields) -> list[int]:
    """The layers that have experts, if the model has any."""
    dense, step = fields.get("mlp_only_layers", ()), fields.get("decoder_sparse_step", 1)
    if step < 1:
        raise ValueError(f"`decoder_sparse_step` must be at least 1, not {step}")
    return [n for n in range(step - 1, fields["num_hidden_layers"], step) if n not in dense]


def _qwen3_moe(saved: ConfigFields) -> ModelConfig:
    window = saved.get("sliding_window", 4096) if saved.get("use_sliding_window") else None
    defaults = {"num_local_experts": saved.get("num_experts", 128), "num_experts_per_tok": 8, "num_key_value_heads": 4}
    fields = with_defaults(saved | {"sliding_window": window}, moe_intermediate_size=768, **defaults)
    layers = qwen_moe_layers(fields)
    return _read_moe(
        fields,
        uniform_window(fields) | bool_fields(fields, "attention_bias"),
        layers=layers if fields["num_local_experts"] else [],
        width=fields["moe_intermediate_size"],
        normalized=fields.get("norm_topk_prob", False),
    )


READERS: dict[str, ConfigReader] = {
    "llama": _llama,
    "granite": _granite,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "mixtral": _mixtral,
    "granitemoe": _granite_moe,
    "qwen3_moe": _qwen3_moe,
}
