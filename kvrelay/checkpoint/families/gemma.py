"""Gemma 2 and Gemma 3, and the text model of a Gemma 3 that also sees images."""

from typing import Any

import msgspec

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.fields import Fields, Reader, convert, present, require, windows
from kvrelay.checkpoint.numbers import Size
from kvrelay.checkpoint.rope import Rope, rope_fields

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
}
_OF_THE_WHOLE = "architectures", "id2label", "num_labels", "quantization_config", "tie_word_embeddings"


class GemmaConfig(ModelConfig, frozen=True, kw_only=True):
    local_layers: tuple[int, ...]  # they slide, unless the window is as long as the context
    local_rope: Rope

    def rope_of(self, layer: int) -> Rope:
        return self.local_rope if layer in self.local_layers else self.rope


def _read(fields: Fields, period: int, **settled: Any) -> GemmaConfig:
    """Without `layer_types`, the last of every `period` layers sees the whole context."""
    require(fields, hidden_activation="gelu_pytorch_tanh", use_bidirectional_attention=False)
    local = [n for n in range(fields["num_hidden_layers"]) if (n + 1) % period]
    if "layer_types" in fields:
        local = [n for n, name in enumerate(fields["layer_types"]) if name == "sliding_attention"]
    return convert(
        fields,
        GemmaConfig,
        code="gemma",
        activation="gelu",
        attention_multiplier=msgspec.convert(fields["query_pre_attn_scalar"], Size) ** -0.5,
        dtype="bfloat16",  # whatever it was saved in, as float16 would overflow
        final_logit_softcapping=fields.get("final_logit_softcapping"),
        local_layers=local,
        **windows(fields, local.__contains__) | settled,
    )


def _gemma2(saved: Fields) -> GemmaConfig:
    caps = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    fields = present(saved, vocab_size=256_000, max_position_embeddings=8192, **_DEFAULTS | caps)
    return _read(fields, 2, local_rope=rope_fields(fields), attn_logit_softcapping=fields.get("attn_logit_softcapping"))


def _gemma3_text(saved: Fields) -> GemmaConfig:
    fields = present(saved, vocab_size=262_208, max_position_embeddings=131_072, **_DEFAULTS)
    ropes = dict(fields.get("rope_parameters", {}))

    def rope(layer_type: str, theta: float, scaling: Fields) -> Fields:
        return rope_fields(fields | {"rope_theta": theta, "rope_scaling": (ropes.get(layer_type) or {}) | scaling})

    return _read(
        fields,
        fields.get("sliding_window_pattern", 6),
        rope=rope("full_attention", fields.get("rope_theta", 1e6), fields.get("rope_scaling", {})),
        local_rope=rope("sliding_attention", fields.get("rope_local_base_freq", 1e4), {}),
        attn_logit_softcapping=None,  # `transformers` does not apply one, whatever the config says
    )


def _gemma3(saved: Fields) -> GemmaConfig:
    """With the vision model around it, the logits have no cap either."""
    text = dict(saved.get("text_config") or {}) | {"architectures": None, "tie_word_embeddings": True}
    whole = {name: saved[name] for name in _OF_THE_WHOLE if name in saved}
    return _gemma3_text(text | whole | {"model_type": "gemma3", "final_logit_softcapping": None})


READERS: dict[str, Reader] = {"gemma2": _gemma2, "gemma3_text": _gemma3_text, "gemma3": _gemma3}
