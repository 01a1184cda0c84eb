"""Small random models, which need no download."""

import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from kvrelay.bench.shapes import write_tokenizer
from kvrelay.checkpoint.files import text_files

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


def random_model(family: str = "llama", seed: int = 0, **config: Any) -> Any:
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **TINY | config), dtype=torch.float32).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # norms start as 1 and biases as 0, which would hide their absence
                parameter += 0.2 * torch.randn_like(parameter)
    return model


def fine_tune(source: Path, folder: Path) -> Path:
    """A copy of a model with the same config and tokenizer, whose weights have moved far enough to change answers."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1 + 0.3 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    for name in text_files(source):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, folder / name)
    return folder


def save(model: Any, folder: Path, **options: Any) -> Path:
    model.save_pretrained(folder, **options)
    write_tokenizer(model.config.vocab_size, folder)
    return folder
