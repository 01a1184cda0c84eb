"""The form in which a rank holds a weight, and the conversion into it of whatever a checkpoint or an update gives."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.checkpoint.quantization import ROW_FP8, CodeType, Scheme
from kvrelay.engine.group_tensor import PACKED_RUN, scales_as_float
from kvrelay.engine.quantization import Matrix, concat_rows, quantize
from kvrelay.engine.weights.quantized_slice import CONVERTED_AT_ONCE, QuantizedSlice, Slices, round_to_nearest
from kvrelay.engine.weights.sources import TensorShape, WeightSource
from kvrelay.protocol.errors import CheckpointError, StartupError

_ROW_ALIGNMENT = 128  # a whole row's group is longer than the row, so that it covers a GPU's padding
# A GPU's GEMM multiplies scales by a power of two before it rounds them (`kernels/group_tiles.py`).
_MAX_FLOAT16_SCALES: dict[CodeType, int] = {"int4": 127, "int8": 127, "fp8": 255, "fp4": 2**15}


class WeightFormat(NamedTuple):
    device: torch.device
    dtype: torch.dtype  # of the values, or of the dequantized ones
    scheme: Scheme | None = None
    group_size: int | None = None  # of the `GroupTensor` that holds this rank's columns; None for any other matrix

    def quantized(self, scheme: Scheme | None, shards: Sequence[tuple[str, slice]]) -> "WeightFormat":
        """The format in which these shards, each a name and its columns, can lie in one matrix.

        If tensor parallelism cuts a group, the groups are held smaller, with their scales repeated.
        """
        if scheme is None or scheme == ROW_FP8:
            return self._replace(scheme=scheme)
        for name, columns in shards:
            if scheme.bits == 4 and (width := columns.stop - columns.start) % PACKED_RUN:
                raise StartupError(
                    f"weights of 4 bits need a multiple of {PACKED_RUN} columns on each rank, and {name} has {width}; "
                    "use another --tp, or --quantization none"
                )
        if scheme.group_size:
            size = math.gcd(scheme.group_size, *(columns.start for _, columns in shards))
        else:
            size = -(-max(columns.stop - columns.start for _, columns in shards) // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        return self._replace(scheme=scheme, group_size=size)

    def check(self, name: str, given: Scheme | None) -> None:
        """Refuses a quantized weight that would have to be quantized a second time."""
        if self.scheme and given and not self.scheme.holds(given):
            raise CheckpointError(
                f"weight {name} is in {given}, but this node holds it in {self.scheme}, and does not quantize a weight "
                "twice; give it in 16 bits, or start the node with a checkpoint in that format"
            )

    def check_scales(self, name: str, given: QuantizedSlice) -> None:
        """Refuses scales that would overflow in a GEMM. A CPU does so too, so that all nodes take the same weights."""
        if not (self.group_size and self.dtype == torch.float16):
            return
        if (scales_as_float(given.scales).abs() > (limit := _MAX_FLOAT16_SCALES[given.scheme.code_type])).any():
            raise CheckpointError(f"weight {name} has a scale above {limit}, which needs --dtype bfloat16")

    def needed(self, slices: Slices, shape: TensorShape) -> Slices:
        """What `convert` needs of an unquantized tensor: whole rows, if a scale may span the columns of two ranks."""
        return (*slices[:-1], slice(0, shape[-1])) if self.group_size else slices

    def read(self, source: WeightSource, name: str, shape: TensorShape, slices: Slices) -> Tensor | QuantizedSlice:
        """Reads what `convert` needs for this shard."""
        given = source.read(name, shape, slices)
        if isinstance(given, QuantizedSlice):
            self.check(name, given.scheme)
        elif (needed := self.needed(slices, shape)) != slices:
            return source.read(name, shape, needed)
        return given

    def convert(self, name: str, given: Tensor | QuantizedSlice, slices: Slices) -> Matrix:
        """The shard at `slices`, which may share the memory of `given`. Only an unquantized tensor is rounded."""
        if isinstance(given, QuantizedSlice):
            given = given.with_tensors(each.to(self.device) for each in given.tensors())
            if self.scheme:
                return self._to_matrix(name, given)
            return torch.cat([block.to(self.dtype) for block in given.dequantized_blocks()], dim=-2)
        if not self.scheme:
            return given.to(self.device, self.dtype)
        blocks = given.flatten(0, -2).split(max(1, CONVERTED_AT_ONCE // given.shape[-1]))
        return concat_rows([self._quantize(name, each.to(self.device).to(self.dtype), slices[-1]) for each in blocks])

    def _quantize(self, name: str, rows: Tensor, columns: slice) -> Matrix:
        if not (self.scheme and self.group_size):
            return quantize(rows)
        whole = round_to_nearest(rows, self.scheme)
        return self._to_matrix(name, whole.narrow((whole.slices[0], columns)))

    def _to_matrix(self, name: str, quantized: QuantizedSlice) -> Matrix:
        self.check_scales(name, quantized)
        return quantized.to_matrix(self.group_size, self.dtype)
