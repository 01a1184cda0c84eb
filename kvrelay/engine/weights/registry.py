"""The weight registry: where each checkpoint tensor lies on a rank, recorded while the model is built.

Weights are fused, sharded, quantized and repacked as they load. The registry lets them be overwritten, read back and
saved later, by their names in the checkpoint.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.checkpoint.files import strip_model_prefix
from kvrelay.engine.layers.fused_weight import FusedWeight, ShardSlot
from kvrelay.engine.quantization import FP8, Fp8Tensor, Matrix, concat_rows, quantize, tensors_of

TensorShape = tuple[int, ...]
Slices = tuple[slice, ...]

_QUANTIZED_AT_ONCE = 2**24  # values; each takes about 12 bytes meanwhile


class WeightFormat(NamedTuple):
    """The device and the data type that a weight is kept in."""

    device: torch.device
    dtype: torch.dtype
    fp8: bool

    def convert(self, values: Tensor, scales: Tensor | None) -> Matrix:
        """Converts what a source has read. The result may share its memory.

        FP8 from a checkpoint is kept as it is if it has one scale a row, and is quantized again otherwise.
        """
        scales = None if scales is None else scales.to(self.device, torch.float32)
        if self.fp8 and values.dtype == FP8 and scales is not None and scales.shape[-1] == 1:
            row_scales = scales.expand(*values.shape[:-1], 1).flatten()
            return Fp8Tensor(values.to(self.device).flatten(0, -2), row_scales, self.dtype)
        if scales is not None:
            values = values.to(self.device).float() * scales
        if not self.fp8:
            return values.to(self.device, self.dtype)
        blocks = values.flatten(0, -2).split(max(1, _QUANTIZED_AT_ONCE // values.shape[-1]))
        return concat_rows([quantize(block.to(self.device).to(self.dtype)) for block in blocks])


class ShardEntry(NamedTuple):
    """This rank's shard of a checkpoint tensor, and its position in a fused weight."""

    slices: Slices  # of the whole tensor, one for each dimension
    format: WeightFormat
    fused: FusedWeight
    position: int  # among the shards of `fused`

    @property
    def slot(self) -> ShardSlot:
        return self.fused.slots[self.position]

    def write(self, values: Tensor, scales: Tensor | None) -> None:
        """An unquantized shard is converted as it is copied, since an embedding is too large to hold twice."""
        piece = self.format.convert(values, scales) if self.format.fp8 or scales is not None else values
        self.slot.put(piece if isinstance(piece, Fp8Tensor) else piece.reshape(self.fused.shapes[self.position]))


class WeightAlias(NamedTuple):
    """Another name for a checkpoint tensor, or for several that are fused into one."""

    shape: TensorShape
    extractors: dict[str, Callable[[Tensor], Tensor]]  # by canonical name: cuts that tensor out of this one


class WeightRegistry:
    """Where each checkpoint tensor lies on a rank, recorded while the model is built.

    Weights are fused, sharded, quantized and repacked as they load. The registry lets them be overwritten, read back
    and saved later, by their names in the checkpoint.
    """

    def __init__(self, rank: int = 0) -> None:
        self.rank = rank
        self.shapes: dict[str, TensorShape] = {}  # whole shapes, also of tensors that only other ranks hold
        self.entries: dict[str, list[ShardEntry]] = defaultdict(list)
        self.on_update: dict[str, list[Callable[[], object]]] = defaultdict(list)  # recompute derived tensors
        self.aliases: dict[str, WeightAlias] = {}  # by name, without the model's prefix
        self.ignored_patterns = [r".*\binv_freq"]  # of names, without the model's prefix, that are not loaded
        self.buffers: list[Tensor] = []  # other tensors, which are offloaded with the weights
        self.by_tensor_id: dict[int, tuple[str, ShardEntry]] = {}  # for tensors that are used as they were loaded

    def add(self, name: str, shape: TensorShape, entry: ShardEntry) -> None:
        self.shapes[name] = shape
        self.entries[name].append(entry)

    def add_alias(self, alias: str, name: str) -> None:
        self.aliases[strip_model_prefix(alias)] = WeightAlias(self.shapes[name], {name: lambda whole: whole})

    def fused_weights(self) -> set[FusedWeight]:
        return {entry.fused for entries in self.entries.values() for entry in entries}

    def tensors(self) -> list[Tensor]:
        """All tensors that offloading has to move."""
        matrices = [fused.matrix for fused in self.fused_weights() if not fused.packed]
        return [tensor for matrix in matrices for tensor in tensors_of(matrix)] + self.buffers
