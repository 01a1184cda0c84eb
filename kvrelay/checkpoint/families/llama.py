"""Configs of Llama and the dense families that run on its code: Granite, Mistral, Qwen2 and Qwen3."""

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.hf_config import (
    ConfigFields,
    ConfigReader,
    bool_fields,
    build_config,
    granite_multipliers,
    require,
    require_full_attention,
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


READERS: dict[str, ConfigReader] = {
    "llama": _llama,
    "granite": _granite,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
}
