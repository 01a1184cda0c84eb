"""Configs of Llama and the dense families that run on its code: Granite, Mistral, Qwen2 and Qwen3."""

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.fields import (
    Fields,
    Reader,
    convert,
    flags,
    multipliers,
    present,
    require,
    require_full_attention,
    windows,
)


def _read(fields: Fields, **overrides: object) -> ModelConfig:
    require(fields, hidden_act="silu")
    return convert(fields, ModelConfig, code="llama", **overrides)


def _llama(saved: Fields, **overrides: object) -> ModelConfig:
    require_full_attention(fields := present(saved))
    return _read(fields, **flags(fields, "attention_bias", "mlp_bias"), **overrides)


def _granite(saved: Fields) -> ModelConfig:
    return _llama(saved, **multipliers(present(saved)))


def _mistral(saved: Fields) -> ModelConfig:
    fields = present(saved, sliding_window=4096, num_key_value_heads=8)
    return _read(fields, **windows(fields, lambda _: True))


def _qwen2(saved: Fields, **overrides: object) -> ModelConfig:
    window = saved.get("sliding_window", 4096) if saved.get("use_sliding_window") else None
    fields = present(saved | {"sliding_window": window, "attention_chunk_size": None})
    return _read(fields, **windows(fields, lambda layer: layer >= fields.get("max_window_layers", 28)), **overrides)


def _qwen3(saved: Fields) -> ModelConfig:
    return _qwen2({"head_dim": 128} | saved, **flags(present(saved), "attention_bias"))


READERS: dict[str, Reader] = {
    "llama": _llama,
    "granite": _granite,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
}
