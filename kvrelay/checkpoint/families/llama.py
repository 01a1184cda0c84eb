"""Llama, and the dense families that differ from it only in small things."""

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.fields import Fields, Reader, convert, multipliers, present, require, windows


def _read(fields: Fields, first_sliding: int = 0, **settled: object) -> ModelConfig:
    require(fields, hidden_act="silu")
    return convert(
        fields, ModelConfig, code="llama", **windows(fields, lambda layer: layer >= first_sliding), **settled
    )


def _llama(saved: Fields) -> ModelConfig:
    return _read(present(saved | {"sliding_window": None}))


def _granite(saved: Fields) -> ModelConfig:
    fields = present(saved | {"sliding_window": None})
    return _read(fields, **multipliers(fields))


def _mistral(saved: Fields) -> ModelConfig:
    return _read(present(saved, sliding_window=4096, num_key_value_heads=8))


def _qwen2(saved: Fields) -> ModelConfig:
    window = saved.get("sliding_window", 4096) if saved.get("use_sliding_window") else None
    fields = present(saved | {"sliding_window": window})
    return _read(fields, fields.get("max_window_layers", 28))


def _qwen3(saved: Fields) -> ModelConfig:
    return _qwen2({"head_dim": 128} | saved)


READERS: dict[str, Reader] = {
    "llama": _llama,
    "granite": _granite,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
}
