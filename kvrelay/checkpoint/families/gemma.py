"""Configs of Gemma 2 and Gemma 3, alone or inside its multimodal wrapper."""

from typing import Any

import msgspec

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.field_types import PositiveInt
from kvrelay.checkpoint.hf_config import (
    ConfigFields,
    ConfigReader,
    bool_fields,
    build_config,
    require,
    require_plain_decoder,
    sliding_window_fields,
    with_defaults,
)
from kvrelay.checkpoint.rope import RopeConfig, checked_rope
from kvrelay.checkpoint.towers import gemma3_tower, with_tower

# Published configs leave out much of what equals these.
_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
}
_HEAD_FIELDS = "architectures", "id2label", "num_labels"
_OUTER_FIELDS = *_HEAD_FIELDS, "quantization_config", "tie_word_embeddings"


class GemmaConfig(ModelConfig, frozen=True, kw_only=True):
    local_layers: tuple[int, ...]  # they have a sliding window, unless that is as long as the context
    local_rope: RopeConfig

    def rope_of(self, layer: int) -> RopeConfig:
        return self.local_rope if layer in self.local_layers else self.rope


def _read(fields: ConfigFields, period: int, **overrides: Any) -> GemmaConfig:
    """Without `layer_types`, the last of every `period` layers sees the whole context."""
    require(fields, hidden_activation="gelu_pytorch_tanh", use_bidirectional_attention=False)
    local = [n for n in range(fields["num_hidden_layers"]) if (n + 1) % period]
    if "layer_types" in fields:
        local = [n for n, name in enumerate(fields["layer_types"]) if name == "sliding_attention"]
    return build_config(
        fields,
        GemmaConfig,
        code="gemma",
        activation="gelu",
        attention_multiplier=msgspec.convert(fields["query_pre_attn_scalar"], PositiveInt) ** -0.5,
        dtype="bfloat16",  # whatever it was saved in, as float16 would overflow
        final_logit_softcapping=fields.get("final_logit_softcapping"),
        local_layers=local,
        **bool_fields(fields, "attention_bias") | sliding_window_fields(fields, local.__contains__) | overrides,
    )


def _gemma2(saved: ConfigFields) -> GemmaConfig:
    caps = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    fields = with_defaults(saved, vocab_size=256_000, max_position_embeddings=8192, **_DEFAULTS | caps)
    return _read(
        fields, 2, local_rope=checked_rope(fields), attn_logit_softcapping=fields.get("attn_logit_softcapping")
    )


def _gemma3_text(saved: ConfigFields) -> GemmaConfig:
    fields = with_defaults(saved, vocab_size=262_208, max_position_embeddings=131_072, **_DEFAULTS)
    ropes, scaling = dict(fields.get("rope_parameters", {})), dict(fields.get("rope_scaling", {}))
    if "type" in scaling and "rope_type" not in scaling and not ropes:
        raise ValueError(
            "`rope_scaling` must have a `rope_type`, as `transformers` does not read its `type` for Gemma 3"
        )
    fields.pop("original_max_position_embeddings", None)  # it counts only for a rope that all layers share

    def rope(layer_type: str, theta: float, scaling: ConfigFields) -> ConfigFields:
        own = (ropes.get(layer_type) or {}) | scaling
        if own.get("truncate", True) != (truncate := ropes.get("truncate", True)):
            raise ValueError(f"`truncate` must be {truncate}, as `transformers` does not read it by layer type")
        return checked_rope(fields | {"rope_theta": theta, "rope_scaling": None, "rope_parameters": own})

    return _read(
        fields,
        fields.get("sliding_window_pattern", 6),
        rope=rope("full_attention", fields.get("rope_theta", 1e6), scaling),
        local_rope=rope("sliding_attention", fields.get("rope_local_base_freq", 1e4), {}),
        attn_logit_softcapping=None,  # `transformers` does not apply one, whatever the config says
    )


def _gemma3(saved: ConfigFields) -> GemmaConfig:
    """Inside the multimodal model, `transformers` applies no soft cap to the logits either."""
    text = dict(saved.get("text_config") or {}) | dict.fromkeys(_HEAD_FIELDS) | {"tie_word_embeddings": True}
    require_plain_decoder(text)
    whole = {name: saved[name] for name in _OUTER_FIELDS if name in saved}
    return _gemma3_text(text | whole | {"model_type": "gemma3", "final_logit_softcapping": None})


READERS: dict[str, ConfigReader] = {
    "gemma2": _gemma2,
    "gemma3_text": _gemma3_text,
    "gemma3": with_tower(_gemma3, gemma3_tower, image_token=262_144),
}
