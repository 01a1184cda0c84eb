"""The config of a rotary position embedding (RoPE), and how it is read from `config.json`."""

import math
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from kvrelay.checkpoint.field_types import PositiveFloat, PositiveInt


class RopeConfig(Struct, frozen=True):
    """The parameters of a rotary position embedding (RoPE), named as in `transformers`."""

    rope_theta: Annotated[float, Meta(gt=1)] = 10_000.0
    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: Annotated[float, Meta(gt=0, le=2**20)] = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: PositiveInt = 8192
    # YaRN's
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0

    def yarn_mscale(self, weight: float) -> float:
        """YaRN scales queries and keys by this, as attention over a longer context would otherwise be flatter."""
        return 1 + 0.1 * weight * math.log(max(1, self.factor)) if self.rope_type != "default" else 1

    @property
    def cos_sin_scale(self) -> float:
        """The factor by which the cosines and sines are multiplied."""
        if self.rope_type != "yarn":
            return 1
        # DeepSeek's form, which applies the second factor to the attention scores
        if self.mscale and self.mscale_all_dim:
            return self.attention_factor or self.yarn_mscale(self.mscale) / self.yarn_mscale(self.mscale_all_dim)
        return self.attention_factor or self.yarn_mscale(1)


class ProportionalRopeConfig(RopeConfig, frozen=True):
    """RoPE with the frequencies of a whole head, of which only the highest `turning` share turn."""

    turning: Annotated[float, Meta(ge=0, le=1)] = 1.0


def rope_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `RopeConfig`, also from a config that `transformers` 4 has written."""
    saved = dict(fields.get("rope_scaling") or fields.get("rope_parameters", {}))
    rope = {"rope_theta": fields.get("rope_theta", 10_000.0), "rope_type": saved.get("type", "default")}
    rope |= {name: value for name, value in saved.items() if value is not None}
    if rope["rope_type"] in ("yarn", "llama3"):
        longest, name = fields["max_position_embeddings"], "original_max_position_embeddings"
        rope[name] = fields.get(name, rope.get(name, longest))  # the outer field wins
        if rope["rope_type"] == "yarn" and "factor" not in rope:
            rope["factor"] = longest / rope[name]
    return rope


def checked_rope(fields: dict[str, Any], rotated: float = 1.0) -> dict[str, Any]:
    """`rope_fields`, checked for our own model code, which rotates the fraction `rotated` of each head."""
    rope = rope_fields(fields)
    if nested := [name for name, value in rope.items() if isinstance(value, dict)]:
        raise ValueError(f"`rope_parameters` and `rope_scaling` cannot have an entry for {nested[0]} in this family")
    if rope["rope_type"] in ("linear", "llama3") and "factor" not in rope:
        raise ValueError(f"{rope['rope_type']} rope needs a `factor`")
    # In a family that rotates whole heads, the default RoPE ignores `partial_rotary_factor`, but no scaled RoPE does.
    share = rope.get("partial_rotary_factor", fields.get("partial_rotary_factor", rotated))
    if share != rotated and (rope["rope_type"] != "default" or rotated != 1):
        raise ValueError(f"`partial_rotary_factor` must be {rotated}, not {share!r}")
    return rope


def longest_context(fields: dict[str, Any]) -> int:
    """The context length. Qwen's configs extend theirs with YaRN, and keep their `max_position_embeddings`."""
    stated: int = fields["max_position_embeddings"]
    if (saved := rope_fields(fields))["rope_type"] != "yarn":
        return stated
    rope = msgspec.convert(saved, RopeConfig)
    return max(stated, int(rope.factor * rope.original_max_position_embeddings))
