"""Configs of Qwen3-VL, dense and MoE. Its text models are Qwen3's, with M-RoPE and other defaults."""

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.families import llama
from kvrelay.checkpoint.hf_config import ConfigFields, ConfigReader, require_full_attention, with_defaults
from kvrelay.checkpoint.towers import qwen_tower, with_tower
from kvrelay.checkpoint.wrappers import text_model_reader

_DEFAULTS = {"vocab_size": 151_936, "max_position_embeddings": 128_000, "rope_theta": 500_000.0}
_DENSE = _DEFAULTS | {"hidden_size": 4096, "intermediate_size": 22_016, "num_hidden_layers": 32}
_DENSE |= {"num_attention_heads": 32, "num_key_value_heads": 32}
_MOE = _DEFAULTS | {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 24}
_MOE |= {"num_attention_heads": 16, "num_key_value_heads": 16}
_MOE |= {"moe_intermediate_size": 1408, "num_experts": 60, "num_experts_per_tok": 4}


def _dense(saved: ConfigFields) -> ModelConfig:
    require_full_attention(with_defaults(saved, **_DENSE))
    return llama.READERS["qwen3"](_DENSE | saved | {"model_type": "qwen3", "use_sliding_window": False})


def _moe(saved: ConfigFields) -> ModelConfig:
    require_full_attention(with_defaults(saved, **_MOE))
    fixed = {"model_type": "qwen3_moe", "use_sliding_window": False, "norm_topk_prob": True}
    return llama.READERS["qwen3_moe"](_MOE | saved | fixed)


def _wrapper(family: str, text_reader: ConfigReader) -> ConfigReader:
    """As in `transformers`, only the wrapper can tie the LM head."""
    read_text = text_model_reader({family: text_reader})
    tower = qwen_tower(mrope_section=(24, 20, 20), deepstack=(8, 16, 24))
    return with_tower(lambda saved: read_text({"tie_word_embeddings": False} | saved), tower, image_token=151_655)


READERS: dict[str, ConfigReader] = {
    "qwen3_vl": _wrapper("qwen3_vl_text", _dense),
    "qwen3_vl_moe": _wrapper("qwen3_vl_moe_text", _moe),
}
