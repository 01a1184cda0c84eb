"""float32 products on a CPU, with the weight laid out once. Plain BLAS does so on every call."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

Product = Callable[[Tensor], Tensor]


def packed_linear(weight: Tensor, bias: Tensor | None) -> Product:
    if weight.is_cpu and weight.dtype == torch.float32:
        if "fbgemm" in torch.backends.quantized.supported_engines and (product := _in_16_bits(weight)):
            return product if bias is None else lambda x: product(x).add_(bias)
        if torch.backends.mkldnn.is_available():
            packed = torch.ops.mkldnn._reorder_linear_weight(weight)
            return lambda x: torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")
    return lambda x: functional.linear(x, weight, bias)


def _in_16_bits(weight: Tensor) -> Product | None:
    """For a weight that was saved in 16 bits. Reading it is most of a small batch's time; the sums stay in float32."""
    scales = torch.exp2(torch.frexp(weight.norm(torch.inf, dim=1)).exponent - 14.0)  # to the top of float16's range
    scaled = weight / scales[:, None]
    # Only values that are far below their row's largest may lose anything, and then less than a 10^11th of that.
    if not all((rows.half() - rows).abs().max() <= 2**-25 for rows in scaled.split(1024)):
        return None
    packed = torch.ops.quantized.linear_prepack_fp16(scaled, None)
    return lambda x: torch.ops.quantized.linear_dynamic_fp16.default(x, packed).mul_(scales)
