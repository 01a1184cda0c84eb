"""Random adapters on all seven projections of every layer, in PEFT's format."""

from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
from safetensors.numpy import save_file

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.lora.config import CONFIG_FILE, LoraConfig
from kvrelay.checkpoint.lora.file import WEIGHTS_FILE
from kvrelay.settings import NodeSettings

RANK = 16


def adapter_name(number: int) -> str:
    return f"random-{number}"


def with_adapters(node: NodeSettings, config: ModelConfig, count: int, scratch: Path) -> NodeSettings:
    """Node settings with `count` more LoRA adapters, whose random weights are written under `scratch`."""
    flags = [f"{adapter_name(n)}={_write(config, scratch / adapter_name(n), seed=n)}" for n in range(count)]
    return replace(node, lora=[*(node.lora or ()), *flags]) if flags else node


def _write(config: ModelConfig, folder: Path, seed: int) -> Path:
    """Writes a PEFT adapter on all seven projections of every layer."""
    hidden, inner, rng = config.hidden_size, config.intermediate_size, np.random.default_rng(seed)
    queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    attention = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
    mlp = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    tensors = {}
    for layer in range(config.num_hidden_layers):
        for name, (outputs, inputs) in (attention | mlp).items():
            module = f"base_model.model.model.layers.{layer}.{'mlp' if name in mlp else 'self_attn'}.{name}_proj"
            for factor, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
                values = 0.02 * rng.standard_normal(shape, np.float32)
                tensors[f"{module}.lora_{factor}.weight"] = values.astype(np.float16)
    folder.mkdir()
    save_file(tensors, folder / WEIGHTS_FILE)
    (folder / CONFIG_FILE).write_bytes(msgspec.json.encode(LoraConfig("LORA", RANK, lora_alpha=RANK)))
    return folder
