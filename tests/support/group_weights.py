"""Random group-quantized weights in memory, in the layouts that the checkpoint formats are repacked into."""

from typing import NamedTuple

import torch

from kvrelay.engine.group_tensor import CODE_BITS, pack
from kvrelay.engine.quantization import FP8


class Format(NamedTuple):
    code_type: str
    group_size: int | None  # None is a whole row
    scale_dtype: torch.dtype
    has_zeros: bool = False


FORMATS = {
    "gptq": Format("int4", 128, torch.float16),
    "awq": Format("int4", 128, torch.float16, has_zeros=True),
    "int4-g32": Format("int4", 32, torch.bfloat16, has_zeros=True),
    "mxfp4": Format("fp4", 32, torch.uint8),
    "nvfp4": Format("fp4", 16, FP8),
    "int8": Format("int8", None, torch.bfloat16),
    "int8-g64": Format("int8", 64, torch.float16, has_zeros=True),
    "block-fp8": Format("fp8", 128, torch.float32),
}
_CODE_RMS = {"int4": 5, "int8": 80, "fp4": 3, "fp8": 100}


def random_weight(name, rows, columns, device, dtype):
    """Every code is as likely as any other. The weight about keeps the variance of its input."""
    code_type, group_size, scale_dtype, has_zeros = FORMATS[name]
    group_size, levels = group_size or columns, 2 ** CODE_BITS[code_type]
    groups = (rows, -(-columns // group_size))
    codes = torch.randint(levels, (rows, columns), dtype=torch.uint8, device=device)
    if code_type == "fp8":
        codes -= (codes & 0x7F == 0x7F).to(torch.uint8)  # not NaN
    scales, row_scales = (torch.rand(groups, device=device) + 0.5) / (_CODE_RMS[code_type] * columns**0.5), None
    if scale_dtype == torch.uint8:
        scales = scales.log2().round() + 127
    elif scale_dtype == FP8:
        row_scales = scales.amax(1) / 448
        scales = scales / row_scales[:, None]
    zeros = torch.randint(levels, groups, device=device) if has_zeros else None
    more = {"zeros": zeros, "row_scales": row_scales}
    return pack(codes, scales.to(scale_dtype), code_type=code_type, group_size=group_size, dtype=dtype, **more)


def exact(matrix):
    """The values of any matrix, in float32."""
    return matrix.float() if isinstance(matrix, torch.Tensor) else matrix._replace(dtype=torch.float32).dequantize()
