from types import SimpleNamespace

import pytest

from tests.support.adapters import random_adapter
from tests.support.models import random_model, save

CONFIGS = {
    "all": {"target_modules": "all-linear", "lora_alpha": 16},
    "some": {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1], "r": 8, "lora_alpha": 32},
    "patterns": {
        "use_rslora": True,
        "rank_pattern": {"v_proj": 20, r"layers\.0\.mlp\.down_proj": 33},
        "alpha_pattern": {"^model.layers.1.self_attn.o_proj": 3, "gate_proj": 20},
    },
}


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    """A small model in `folder`, with each adapter in a folder below it. `models` has the base model as ""."""
    model, folder = random_model("qwen2"), tmp_path_factory.mktemp("lora")
    models = {
        name: random_adapter(model, folder / name, seed, **config)
        for seed, (name, config) in enumerate(CONFIGS.items())
    }
    flags = [f"{name}={folder / name}" for name in CONFIGS]
    return SimpleNamespace(folder=save(model, folder), models=models | {"": model}, flags=flags)
