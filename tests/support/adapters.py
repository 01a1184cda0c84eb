"""Random adapters, made and saved by `peft`, whose models are the reference."""

from copy import deepcopy
from types import SimpleNamespace

import torch
from peft import LoraConfig, get_peft_model

from kvrelay.protocol.sampling_params import SamplingParams, SequenceOptions
from tests.support.models import random_model, save

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
_CONFIGS = {
    "all": {"target_modules": "all-linear", "lora_alpha": 16},
    "some": {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1], "r": 8, "lora_alpha": 32},
    "patterns": {
        "use_rslora": True,
        "rank_pattern": {"v_proj": 20, r"layers\.0\.mlp\.down_proj": 33},
        "alpha_pattern": {"^model.layers.1.self_attn.o_proj": 3, "gate_proj": 20},
    },
}


def random_adapter(model, folder, seed=1, spread=0.1, **config):
    """A copy of the model with the adapter that has been saved in `folder`."""
    torch.manual_seed(seed)
    adapted = get_peft_model(deepcopy(model), LoraConfig(**{"r": 4, "target_modules": PROJECTIONS} | config)).eval()
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if ".lora_B." in name:  # it starts as 0
                parameter.normal_(0, spread)
    adapted.save_pretrained(folder)
    return adapted


def model_with_adapters(folder):
    """A small model in `folder`, with each adapter in a folder below it. `models` has the base model as ""."""
    model = random_model("qwen2")
    models = {
        name: random_adapter(model, folder / name, seed, **config)
        for seed, (name, config) in enumerate(_CONFIGS.items())
    }
    flags = [f"{name}={folder / name}" for name in _CONFIGS]
    return SimpleNamespace(folder=save(model, folder), models=models | {"": model}, flags=flags)


def digests(harness):
    """By name, with "" for the base model."""
    return {"": ""} | {name: each.digest for name, each in harness.decode.rank.reconciler.lora.report.named.items()}


def submit(harness, prompt, digest, new_tokens=12, outputs=None, **fields):
    options = SequenceOptions(len(prompt), outputs=outputs, adapter=digest)
    return harness.submit(prompt, SamplingParams(new_tokens), options=options, **fields)
