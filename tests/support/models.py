"""Small random models, and the answers that `transformers` gives for them."""

import itertools
import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from kvrelay.bench.shapes import write_tokenizer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 600
EOS = 599

TINY = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "initializer_range": 0.25,  # large, so that one wrong key or value changes the answer
    "bos_token_id": None,
    "eos_token_id": EOS,
}


def random_model(family="llama", seed=0, **config):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **TINY | config), dtype=torch.float32).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # norms start as 1 and biases as 0, which would hide their absence
                parameter += 0.2 * torch.randn_like(parameter)
    return model


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    write_tokenizer(model.config.vocab_size, folder)
    return folder


@torch.inference_mode()
def greedy(model, prompt, new_tokens, eos=None):
    ids = torch.tensor([prompt], device=model.device)
    options = {"max_new_tokens": new_tokens, "do_sample": False, "eos_token_id": eos, "pad_token_id": 0}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()


_seeds = itertools.count()


def fresh_prompt(length):
    """One that no cache has seen."""
    return random.Random(next(_seeds)).choices(range(EOS), k=length)
