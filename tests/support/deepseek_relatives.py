"""Small random models of the families that have DeepSeek-V3's attention or routing, and of Mistral 3's text models."""

from copy import deepcopy
from unittest.mock import patch

import pytest
import torch
import transformers

from chaos.live.models import TINY
from tests.support.families import DEEPSEEK_MODELS, DEEPSEEK_V3, random_deepseek

_V3 = {name: value for name, value in DEEPSEEK_V3.items() if name != "family"}
_EXPERTS = {name: value for name, value in _V3.items() if not name.endswith(("_rank", "_dim", "_heads"))}
_YARN = DEEPSEEK_MODELS["v3"]["rope_parameters"]
# With few heads, many tokens would tie at a score of 0.
INDEXER = {"index_topk": 24, "index_n_heads": 24, "index_head_dim": 32}
QUERY_SCALING = _YARN | {"original_max_position_embeddings": 16, "factor": 128.0, "llama_4_scaling_beta": 0.3}
RELATIVES = {
    "deepseek_v32": _V3 | INDEXER | {"rope_parameters": _YARN, "attention_bias": True},
    "glm_moe_dsa": _V3 | INDEXER | {"num_hidden_layers": 3, "index_topk_pattern": "FSF", "qk_nope_head_dim": 48},
    "glm4_moe": _EXPERTS | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": _V3 | {"mlp_layer_types": ["sparse", "dense"]},
    "minimax_m2": {"head_dim": 32, "partial_rotary_factor": 0.5, "num_local_experts": 8, "num_experts_per_tok": 3},
    "ministral3": {"head_dim": 32, "rope_parameters": QUERY_SCALING},
    "mistral4": _V3 | {"rope_parameters": QUERY_SCALING},
    "sarvam_mla": _V3 | {"q_lora_rank": None},
    "youtu": _V3 | {"tie_word_embeddings": True},
}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def random_relative(family, **changes):
    _require(family)
    # `AutoModelForCausalLM` does not list Mistral 4.
    kind = transformers.AutoModelForPreTraining if family == "mistral4" else transformers.AutoModelForCausalLM
    with patch("chaos.live.models.AutoModelForCausalLM", kind):
        return random_deepseek(family=family, **deepcopy(RELATIVES[family]) | changes)


@torch.no_grad()
def random_wrapper(family, text_family):
    """A multimodal model, whose text model has random weights of the usual size."""
    _require(family)
    fields = TINY | deepcopy((RELATIVES | {"deepseek_v3": _V3}).get(text_family, {})) | {"model_type": text_family}
    parts = {"text_config": fields, "vision_config": dict(_TOWER), "tie_word_embeddings": False}
    config = transformers.AutoConfig.for_model(family, **parts, projection_hidden_size=_TOWER["hidden_size"])
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    model.lm_head.weight.normal_(0, 0.25)
    return model


def _require(family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
