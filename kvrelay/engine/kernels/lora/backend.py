"""Linear layers with LoRA on a GPU. Each batch size has one CUDA graph with adapters and one without."""

from typing import Any

import numpy as np
from torch import Tensor

from kvrelay.checkpoint.config import Activation
from kvrelay.engine.batch import HostBatch, Ints
from kvrelay.engine.kernels.gemm import dispatch
from kvrelay.engine.kernels.lora.shrink_expand import (
    GROUP_ROWS,
    TABLE_HEADER,
    LoRAMapping,
    fused_lora_gemm,
    lora_expand,
    lora_shrink,
)
from kvrelay.engine.layers.fused_weight import Projection
from kvrelay.engine.layers.linear import GatedLinear, Linear, RowParallelLinear
from kvrelay.engine.lora.backend import NO_ADAPTER, LoRABackend
from kvrelay.engine.lora.bank import LoRAWeights
from kvrelay.engine.metadata import GraphSize, StepMetadata, TableCapacity
from kvrelay.engine.quantization import Matrix, values_of

_FEW_ROWS = 512  # up to this many rows, the shrink is split-K, or most SMs would have no work


class TritonLoRA(LoRABackend):
    padding = {"slots": NO_ADAPTER, "last_slots": NO_ADAPTER}

    def capacities(self, size: GraphSize) -> list[TableCapacity]:
        def table(rows: int) -> int:
            return int(-(-rows // GROUP_ROWS.value) * (TABLE_HEADER.value + self.bank.capacity.slots))

        rows, spans, _ = size
        return [{}, {"slots": rows, "groups": table(rows), "last_slots": spans, "last_groups": table(spans)}]

    def build(self, layout: HostBatch) -> StepMetadata:
        if (last := self.span_slots(layout)) is None:
            return StepMetadata({})
        row_slots, last_groups = last[layout.row_spans], group_tables(last, self.bank.capacity.slots)
        groups = last_groups if layout.only_single_tokens else group_tables(row_slots, self.bank.capacity.slots)
        return StepMetadata(
            {"slots": row_slots[:, 0], "groups": groups, "last_slots": last[:, 0], "last_groups": last_groups}
        )

    def bind(self, tables: dict[str, Tensor], pages: Tensor, eager_data: Any) -> None:
        self._mapping = LoRAMapping(tables["slots"], tables["groups"]) if tables else None
        self._last_mapping = LoRAMapping(tables["last_slots"], tables["last_groups"]) if tables else None

    def keep_last_rows(self) -> None:
        self._mapping = self._last_mapping

    def linear(self, lora: LoRAWeights, projection: Projection) -> Linear:
        weight, bias = projection.weight, projection.bias
        base, tiling = dispatch.linear(projection), dispatch.splitk_tiling(weight, max_splits=1)

        def run(x: Matrix) -> Tensor:
            if not (mapping := self._mapping):
                return base(x)
            if tiling and _is_one_group(x):
                return fused_lora_gemm(dispatch.quantize_like(x, weight), weight, bias, lora, mapping, *tiling)[0]
            return _add_lora(base(x), x, lora, mapping)

        return run

    def row_parallel_linear(self, lora: LoRAWeights, projection: Projection) -> RowParallelLinear:
        weight, bias = projection.weight, projection.bias
        base, tiling = dispatch.row_parallel_linear(projection), dispatch.splitk_tiling(weight, max_splits=4)

        def run(x: Matrix, residual: Tensor | None) -> Tensor:
            if not (mapping := self._mapping):
                return base(x, residual)
            if tiling and _is_one_group(x):
                return fused_lora_gemm(dispatch.quantize_like(x, weight), weight, bias, lora, mapping, *tiling)
            partials = base(x, residual)
            _add_lora(partials[0] if len(partials) or residual is None else residual, x, lora, mapping)
            return partials

        return run

    def gated_linear(self, lora: LoRAWeights, projection: Projection, activation: Activation) -> GatedLinear:
        base = dispatch.TritonGatedLinear(projection, activation)
        weight, bias, tiling = base.weight, base.bias, base.tiling

        def run(x: Matrix) -> Matrix:
            if not (mapping := self._mapping):
                return base(x)
            if tiling and _is_one_group(x):
                x = dispatch.quantize_like(x, weight)
                return fused_lora_gemm(x, weight, bias, lora, mapping, *tiling, activation)[0]
            return base.act_and_mul(_add_lora(dispatch.cublas_gemm(x, weight, bias), x, lora, mapping, bool(tiling)))

        return run


def group_tables(row_slots: Ints, slots: int) -> Ints:
    """Builds each group's table of the slots in use, from each row's (slot, chunks)."""
    group = np.arange(len(row_slots)) // GROUP_ROWS.value
    chunks = np.zeros((group[-1] + 1, slots + 1), np.int32)  # the last column is the base model's
    chunks[group, row_slots[:, 0]] = row_slots[:, 1]
    is_unused = chunks[:, :slots] == 0
    used_first = np.argsort(is_unused, axis=1, kind="stable")
    return np.column_stack([slots - is_unused.sum(1), chunks.max(1), used_first]).astype(np.int32)


def _is_one_group(x: Matrix) -> bool:
    return len(values_of(x)) <= int(GROUP_ROWS.value)


def _add_lora(out: Tensor, x: Matrix, lora: LoRAWeights, mapping: LoRAMapping, is_interleaved: bool = False) -> Tensor:
    splits = 4 if len(out) <= _FEW_ROWS else 1
    return lora_expand(out, lora_shrink(x, lora, mapping, splits), lora, mapping, is_interleaved)
