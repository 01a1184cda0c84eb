"""Small random models of families that have no code here."""

from copy import deepcopy

from tests.support.models import random_model

LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0}
FAMILIES = {
    "olmo2": {},
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 256, "sliding_window": 24},
    "gpt2": {"num_key_value_heads": 4, "scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": True},
    "cohere2": {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]},
}
MORE_FAMILIES = {
    "gpt_neox": {"num_key_value_heads": 4, "rope_parameters": DYNAMIC},
    "opt": {"num_key_value_heads": 4, "init_std": 0.25},
    "olmo3": {"sliding_window": 24, "num_hidden_layers": 4},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "gemma": {"head_dim": 24},
    "gpt_bigcode": {"num_key_value_heads": 1},
    **{family: {} for family in ("starcoder2", "cohere", "smollm3", "phi", "stablelm", "glm4", "nemotron")},
}


def generic(family, **options):
    options = (FAMILIES | MORE_FAMILIES).get(family, {}) | options
    return random_model(family, **{"attn_implementation": "eager", "pad_token_id": 0} | deepcopy(options))
