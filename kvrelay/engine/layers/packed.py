"""float32 products on a CPU, with the weight laid out once. Plain BLAS does so on every call."""

from collections.abc import Callable
from threading import RLock
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.engine.layers.fp8 import FP8, Matrix, Scaled, mapped, narrowed, split, stacked

Product = Callable[[Tensor], Tensor]


class Layout(NamedTuple):
    product: Product
    unpack: Callable[[], Tensor]


class Packed:
    """A matrix whose pieces can be replaced. It is packed anew once all have been, or else when it is next needed."""

    def __init__(self, weight: Matrix, bias: Tensor | None, lengths: list[int]) -> None:
        self._bias, self._lengths, self._lock = bias, lengths, RLock()
        self._new: dict[int, Matrix] = {}
        self._pack(weight)

    def run(self, x: Tensor) -> Tensor:
        if self._new:
            self.settle()
        return self._layout.product(x)

    def put(self, number: int, piece: Matrix) -> None:
        with self._lock:
            is_scaled = isinstance(piece, Scaled)
            self._new[number] = mapped(lambda x: x.to("cpu", None if is_scaled else self._dtype, copy=True), piece)
            if len(self._new) == len(self._lengths):
                self.settle()

    def get(self, number: int) -> Matrix:
        with self._lock:
            return self._new[number] if number in self._new else self._unpacked()[number]

    def settle(self) -> None:
        with self._lock:
            if self._new:
                old = self._unpacked() if len(self._new) < len(self._lengths) else []
                pieces = dict(enumerate(old)) | self._new
                self._pack(stacked([pieces[number] for number in sorted(pieces)]))
                self._new = {}

    def _pack(self, weight: Matrix) -> None:
        self._dtype, self._scales = weight.dtype, weight.scales if isinstance(weight, Scaled) else None
        self._layout = lay_out(weight.widened() if isinstance(weight, Scaled) else weight, self._bias)

    def _unpacked(self) -> list[Matrix]:
        """Widening is far finer than FP8, so rounding by the same scales undoes it."""
        weight = self._layout.unpack()
        if self._scales is None:
            return split(weight, self._lengths)
        values = narrowed((weight / self._scales[:, None]).nan_to_num_(), FP8)  # a scale may be 0
        return split(Scaled(values, self._scales, self._dtype), self._lengths)


def lay_out(weight: Tensor, bias: Tensor | None) -> Layout:
    if weight.is_cpu and weight.dtype == torch.float32:
        if "fbgemm" in torch.backends.quantized.supported_engines and (layout := _in_16_bits(weight)):
            product = layout.product
            return layout if bias is None else Layout(lambda x: product(x).add_(bias), layout.unpack)
        if torch.backends.mkldnn.is_available():
            packed, multiply = (
                torch.ops.mkldnn._reorder_linear_weight(weight),
                torch.ops.mkldnn._linear_pointwise.default,
            )
            return Layout(lambda x: multiply(x, packed, bias, "none", [], ""), packed.to_dense)
    return Layout(lambda x: functional.linear(x, weight, bias), lambda: weight)


def _in_16_bits(weight: Tensor) -> Layout | None:
    """For a weight that was saved in 16 bits. Reading it is most of a small batch's time; the sums stay in float32."""
    scales = torch.exp2(torch.frexp(weight.norm(torch.inf, dim=1)).exponent - 14.0)  # to the top of float16's range
    scaled = weight / scales[:, None]
    # Only values that are far below their row's largest may lose anything, and then less than a 10^11th of that.
    if not all((rows.half() - rows).abs().max() <= 2**-25 for rows in scaled.split(1024)):
        return None
    packed = torch.ops.quantized.linear_prepack_fp16(scaled, None)
    return Layout(
        lambda x: torch.ops.quantized.linear_dynamic_fp16.default(x, packed).mul_(scales),
        lambda: torch.ops.quantized.linear_unpack_fp16(packed)[0] * scales[:, None],
    )
