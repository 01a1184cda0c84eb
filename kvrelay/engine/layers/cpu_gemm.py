"""Float32 GEMMs on a CPU with prepacked weights. Plain BLAS would repack the weight on every call."""

from collections.abc import Callable
from threading import RLock
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.engine.group_tensor import GroupTensor
from kvrelay.engine.quantization import (
    FP8,
    Fp8Tensor,
    Matrix,
    concat_rows,
    dequantized,
    map_tensors,
    saturating_cast,
    split_rows,
)

Gemm = Callable[[Tensor], Tensor]


class PackedGemm(NamedTuple):
    gemm: Gemm
    unpack: Callable[[], Tensor]


class PackedWeight:
    """A prepacked weight whose shards can be replaced. It is repacked once all have been, or else on its next use."""

    def __init__(self, weight: Matrix, bias: Tensor | None, lengths: list[int]) -> None:
        self._bias, self._lengths, self._lock = bias, lengths, RLock()
        self._pending: dict[int, Matrix] = {}
        self._pack(weight)

    def run(self, x: Tensor) -> Tensor:
        if self._pending:
            self.repack()
        return self._packed.gemm(x)

    def put(self, index: int, shard: Matrix) -> None:
        with self._lock:
            dtype = self._dtype if isinstance(shard, Tensor) else None
            self._pending[index] = map_tensors(lambda x: x.to("cpu", dtype, copy=True), shard)
            if len(self._pending) == len(self._lengths):
                self.repack()

    def get(self, index: int) -> Matrix:
        with self._lock:
            return self._pending[index] if index in self._pending else self._unpacked()[index]

    def repack(self) -> None:
        with self._lock:
            if self._pending:
                old = self._unpacked() if len(self._pending) < len(self._lengths) else []
                shards = dict(enumerate(old)) | self._pending
                self._pack(concat_rows([shards[index] for index in sorted(shards)]))
                self._pending = {}

    def _pack(self, weight: Matrix) -> None:
        self._dtype, self._scales = weight.dtype, weight.scales if isinstance(weight, Fp8Tensor) else None
        self._codes = weight if isinstance(weight, GroupTensor) else None
        self._packed = prepack(dequantized(weight), self._bias)

    def _unpacked(self) -> list[Matrix]:
        """The shards as they were given. Float32 is far finer than FP8, so quantizing with the same scales is exact."""
        if self._codes:
            return split_rows(self._codes, self._lengths)
        weight = self._packed.unpack()
        if self._scales is None:
            return split_rows(weight, self._lengths)
        values = saturating_cast((weight / self._scales[:, None]).nan_to_num_(), FP8)  # a scale may be 0
        return split_rows(Fp8Tensor(values, self._scales, self._dtype), self._lengths)


def prepack(weight: Tensor, bias: Tensor | None) -> PackedGemm:
    """Packs the weight for the fastest backend that keeps float32 accuracy: FBGEMM, oneDNN, or none."""
    if weight.is_cpu and weight.dtype == torch.float32:
        if "fbgemm" in torch.backends.quantized.supported_engines and (half := _prepack_float16(weight)):
            gemm = half.gemm
            return half if bias is None else PackedGemm(lambda x: gemm(x).add_(bias), half.unpack)
        if torch.backends.mkldnn.is_available():
            packed, multiply = (
                torch.ops.mkldnn._reorder_linear_weight(weight),
                torch.ops.mkldnn._linear_pointwise.default,
            )
            return PackedGemm(lambda x: multiply(x, packed, bias, "none", [], ""), packed.to_dense)
    return PackedGemm(lambda x: functional.linear(x, weight, bias), lambda: weight)


def _prepack_float16(weight: Tensor) -> PackedGemm | None:
    """Packs a weight that was saved in 16 bits as float16, or returns None if that would lose precision.

    Reading the weight is most of a small batch's time. Accumulation stays in float32.
    """
    scales = torch.exp2(torch.frexp(weight.norm(torch.inf, dim=1)).exponent - 14.0)  # to the top of float16's range
    scaled = weight / scales[:, None]
    # Only values that are far below their row's largest may lose anything, and then less than a 10^11th of that.
    if not all((rows.half() - rows).abs().max() <= 2**-25 for rows in scaled.split(1024)):
        return None
    packed = torch.ops.quantized.linear_prepack_fp16(scaled, None)
    return PackedGemm(
        lambda x: torch.ops.quantized.linear_dynamic_fp16.default(x, packed).mul_(scales),
        lambda: torch.ops.quantized.linear_unpack_fp16(packed)[0] * scales[:, None],
    )
