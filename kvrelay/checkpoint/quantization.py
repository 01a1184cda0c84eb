"""Reads a config's `quantization_config`. All FP8 formats store each weight beside the scales to multiply it by."""

from typing import Any

import msgspec
from msgspec import Struct

Block = tuple[int, int]  # the outputs and inputs that share one scale


class SavedFp8(Struct, frozen=True):
    """How a checkpoint is quantized. Every FP8 format stores each weight beside the scales to multiply it by."""

    block: Block | None = None  # None if there is one scale for each tensor or each row


class _Scheme(Struct):
    type: str = "int"
    num_bits: int = 8
    block_structure: Block | None = None


class _Group(Struct):
    weights: _Scheme | None = None


class _Quantization(Struct):
    quant_method: str
    quant_algo: str | None = None
    weight_block_size: Block | None = None
    config_groups: dict[str, _Group] = {}
    transform_config: dict[str, Any] | None = None  # rotations, which the model code would have to undo


def read_fp8(config: dict[str, Any]) -> SavedFp8 | None:
    """Reads a config's `quantization_config`, and refuses all but the FP8 formats."""
    if not (saved := config.get("quantization_config")):
        return None
    schemes = []
    match quantization := msgspec.convert(saved, _Quantization):
        case _Quantization("fp8" | "fbgemm_fp8") | _Quantization("modelopt", "FP8" | "FP8_PER_CHANNEL_PER_TOKEN"):
            return SavedFp8(quantization.weight_block_size)
        case _Quantization("compressed-tensors") if not quantization.transform_config:
            schemes = [group.weights for group in quantization.config_groups.values() if group.weights]
    if schemes and all((scheme.type, scheme.num_bits) == ("float", 8) for scheme in schemes):
        return SavedFp8(next((scheme.block_structure for scheme in schemes if scheme.block_structure), None))
    raise ValueError(f"this {quantization.quant_method} quantization_config is not one of the FP8 formats")
