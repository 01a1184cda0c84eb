"""Small random models with Mamba-2 layers."""

import pytest
import torch

from tests.support.models import random_model

MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 32, "num_hidden_layers": 3}
GRANITE = MAMBA | {
    "family": "granitemoehybrid",
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_local_experts": 0,
    "shared_intermediate_size": 80,
    "attention_multiplier": 0.2,
}
BAMBA = MAMBA | {"family": "bamba", "attn_layer_indices": [1]}


def random_hybrid(**config):
    """A hybrid whose Mamba heads remember from one token to hundreds. By default, all would forget within a few."""
    model = random_model(**config)
    if config.get("mamba_n_groups", 1) > 1 and not any(hasattr(module, "group_size") for module in model.modules()):
        pytest.skip("this transformers normalises all of Mamba's groups as one")
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.copy_(torch.linspace(-6, 1, len(parameter)))
            elif name.endswith("dt_bias"):
                parameter -= 3
    return model
