"""The number types of an engine."""

from dataclasses import dataclass

import torch

from kvrelay.checkpoint.config import Kind, ModelConfig
from kvrelay.checkpoint.generic import GenericConfig
from kvrelay.engine.layers.fp8 import FP8
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import NodeSettings


@dataclass(frozen=True, slots=True)
class Precision:
    """The data types of the activations, the KV cache and the weights."""

    dtype: torch.dtype
    kv_dtype: torch.dtype
    fp8_weights: bool  # of the layers; the embedding and the head stay in `dtype`

    def __str__(self) -> str:
        in_fp8 = ["weights"] * self.fp8_weights + ["KV"] * (self.kv_dtype == FP8)
        return str(self.dtype).removeprefix("torch.") + (f" with fp8 {' and '.join(in_fp8)}" if in_fp8 else "")

    def cache_dtype(self, kind: Kind) -> torch.dtype:
        """A recurrent state is a long sum, which would drift in fewer bits."""
        return torch.float32 if kind == "recurrent" else self.kv_dtype

    def weight_bytes(self, config: ModelConfig, device: torch.device) -> int:
        """A CPU keeps FP8 weights dequantized, in `dtype`."""
        in_fp8 = config.layer_parameters if self.fp8_weights and device.type != "cpu" else 0
        return in_fp8 + (_parameter_count(config) - in_fp8) * self.dtype.itemsize


def _parameter_count(config: ModelConfig) -> int:
    """On the `transformers` backend only the model's code knows the count, and that is slow to import."""
    if not isinstance(config, GenericConfig):
        return config.parameters
    from kvrelay.engine.generic.library import count_parameters

    return count_parameters(config)


def choose_precision(settings: NodeSettings, config: ModelConfig, device: torch.device) -> Precision:
    """`config` is the shape of one rank's shard."""
    dtype = _choose_dtype(settings, config, device)
    fp8_weights = config.fp8 is not None if settings.quantization == "auto" else settings.quantization == "fp8"
    precision = Precision(dtype, FP8 if settings.kv_dtype == "fp8" else dtype, fp8_weights)
    if settings.kv_dtype == "fp8" and config.model_type == "qwen2":
        raise StartupError("--kv-dtype fp8 is not for qwen2, whose keys have a bias so large that it drowns the rest")
    if device.type == "cuda":
        name, capability = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
        if (fp8_weights or settings.kv_dtype == "fp8") and capability < (8, 9):
            raise StartupError(f"the {name} has no FP8; use --quantization none and --kv-dtype auto")
        if fp8_weights and dtype == torch.float32 and capability[0] != 9:
            raise StartupError(f"on the {name}, --quantization fp8 needs a --dtype of 16 bits")
        if fp8_weights and (config.hidden_size % 16 or config.intermediate_size % 16):
            sizes = f"{config.hidden_size} and {config.intermediate_size}"
            raise StartupError(f"--quantization fp8 needs hidden and MLP sizes that are multiples of 16, not {sizes}")
    return precision


def _choose_dtype(settings: NodeSettings, config: ModelConfig, device: torch.device) -> torch.dtype:
    if settings.dtype != "auto":
        return {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}[settings.dtype]
    if device.type == "cpu":
        return torch.float32  # 16-bit GEMMs are several times slower on most CPUs
    return torch.float16 if config.dtype == "float16" else torch.bfloat16
