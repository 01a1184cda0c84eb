"""Random adapters, made and saved by `peft`, whose models are the reference."""

from copy import deepcopy

import torch
from peft import LoraConfig, get_peft_model

from kvrelay.protocol.sampling_params import SamplingParams, SequenceOptions

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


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


def digests(relay):
    """By name, with "" for the base model."""
    return {"": ""} | {name: each.digest for name, each in relay.decode.rank.reconciler.lora.report.named.items()}


def submit(relay, prompt, digest, new_tokens=12, wanted=None, **fields):
    options = SequenceOptions(len(prompt), outputs=wanted, adapter=digest)
    return relay.submit(prompt, SamplingParams(new_tokens), options=options, **fields)
