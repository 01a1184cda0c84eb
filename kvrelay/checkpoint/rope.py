"""How a config describes its rotary position embedding."""

from typing import Any, Literal

from msgspec import Struct


class Rope(Struct, frozen=True):
    rope_theta: float = 10_000.0
    rope_type: Literal["default", "linear", "llama3"] = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


def rope_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Of a `Rope`, also where they are spelt as `transformers` 4 did."""
    rope = dict(fields.get("rope_scaling") or fields.get("rope_parameters", {}))
    return {"rope_theta": fields.get("rope_theta", 10_000.0), "rope_type": rope.get("type", "default")} | rope
