"""Small random models, and the answers that `transformers` gives for them."""

import copy
import json
import random

import torch

from chaos.live.models import EOS, VOCAB, random_model, save
from tests.support.seeds import fresh_seed

__all__ = ["EOS", "SMOLLM", "VOCAB", "blurred", "change_config", "fresh_prompt", "greedy", "random_model", "save"]

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.inference_mode()
def greedy(model, prompt, new_tokens, eos=None):
    ids = torch.tensor([prompt], device=model.device)
    options = {"max_new_tokens": new_tokens, "do_sample": False, "eos_token_id": eos, "pad_token_id": 0}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()


@torch.no_grad()
def blurred(model):
    """A draft that is right about half the time."""
    draft, noise = copy.deepcopy(model), torch.Generator().manual_seed(1)
    for parameter in draft.parameters():
        parameter += 0.012 * torch.randn(parameter.shape, generator=noise)
    return draft


def change_config(folder, file="config.json", /, **fields):
    path = folder / file
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def fresh_prompt(length, seed=None):
    """One that no cache has seen. A module's constant names its `seed`, as no test is running to give one."""
    return random.Random(seed or fresh_seed()).choices(range(EOS), k=length)
