"""Tiny random DeepSeek-V4 models."""

import pytest
import torch
from transformers import CONFIG_MAPPING

from tests.support.models import random_model

SLIDING, SPARSE, HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
DEEPSEEK_V4 = {"num_hidden_layers": 4, "layer_types": [SLIDING, SPARSE, HEAVY, SPARSE], "num_hash_layers": 1}
DEEPSEEK_V4 |= {"num_key_value_heads": 1, "head_dim": 32, "qk_rope_head_dim": 8, "q_lora_rank": 32}
DEEPSEEK_V4 |= {"o_groups": 2, "o_lora_rank": 32, "sliding_window": 12, "compress_rates": {SPARSE: 4, HEAVY: 32}}
DEEPSEEK_V4 |= {"index_n_heads": 24, "index_head_dim": 16, "index_topk": 6}  # with few heads, scores would tie at 0
DEEPSEEK_V4 |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64, "swiglu_limit": 1.0}


@torch.no_grad()
def random_deepseek_v4(**options):
    """With values in the tensors that `transformers` starts at zero. A few tokens are given one expert twice."""
    if "deepseek_v4" not in CONFIG_MAPPING:
        pytest.skip("this transformers has no deepseek_v4")
    model = random_model("deepseek_v4", **DEEPSEEK_V4 | options)
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.random_(model.config.n_routed_experts)
        elif name.endswith(("position_bias", "e_score_correction_bias")):
            tensor.normal_(0, 0.5)
    return model
