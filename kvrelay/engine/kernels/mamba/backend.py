"""Cuts a step's Mamba-2 work up for the kernels that do it on a GPU."""

# MERGED: The gate and the norm that end a Mamba-2 mixer, in one pass.

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.checkpoint.layer_configs import MambaConfig
from kvrelay.engine.batch import HostBatch
from kvrelay.engine.kernels.elementwise import row_launch_options
from kvrelay.engine.kernels.mamba.conv1d import CausalConv1d
from kvrelay.engine.kernels.mamba.ssm import ssm_chunk_scan, ssm_state_update
from kvrelay.engine.kernels.pdl import pdl_barrier
from kvrelay.engine.layers.norm import RMSNorm
from kvrelay.engine.layers.ssm import (
    DECODE_COLUMNS,
    PREFILL_COLUMNS,
    GroupMeanReduce,
    SsmBackend,
    SsmParams,
    decode_state_table,
    prefill_state_table,
)
from kvrelay.engine.metadata import GraphSize, StepMetadata, TableCapacity
from kvrelay.protocol.errors import StartupError


def gated_norm(y: Tensor, gates: Tensor, norm: RMSNorm, groups: int, reduce_means: GroupMeanReduce | None) -> Tensor:
    """RMSNorm of y * silu(gates) by group, in place. If ranks share a group, a first pass finds their mean squares."""

    def launch(means: Tensor | None, means_only: bool) -> None:
        options = row_launch_options(y.view(len(y) * groups, -1))
        _gated_norm_kernel[len(y), groups](
            y, gates, norm.weight, means, gates.stride(0), norm.eps, means_only, **options
        )

    if reduce_means:
        launch(means := y.new_empty(len(y), groups, dtype=torch.float32), means_only=True)
    launch(reduce_means(means) if reduce_means else None, means_only=False)
    return y


@triton.jit
def _gated_norm_kernel(
    y: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    means: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    EPS: tl.constexpr,
    MEANS_ONLY: tl.constexpr,
    WIDTH: tl.constexpr,  # of a group
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, group, columns = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    index, mask = row * tl.num_programs(1) + group, columns < WIDTH
    gain = tl.load(weight + group * WIDTH + columns, mask, 0.0).to(tl.float32)
    pdl_barrier(PDL, LAUNCH_FIRST=True)
    gate = tl.load(gates + row * GATE_STRIDE + group * WIDTH + columns, mask, 0.0).to(tl.float32)
    gated = tl.load(y + index * WIDTH + columns, mask, 0.0) * (gate * tl.sigmoid(gate))
    if MEANS_ONLY:
        tl.store(means + index, tl.sum(gated * gated) / WIDTH)
    else:
        mean = tl.sum(gated * gated) / WIDTH if means is None else tl.load(means + index)
        tl.store(y + index * WIDTH + columns, gated * tl.rsqrt(mean + EPS) * gain, mask)


class TritonSsm(SsmBackend):
    """Mamba-2 on a GPU: prefill spans go to the chunked scan, and decode spans to the state update."""

    def __init__(self, shape: MambaConfig, device: torch.device) -> None:
        super().__init__(shape)
        for name, size in (("mamba_d_head", shape.d_head), ("mamba_d_state", shape.d_state)):
            if size not in (16, 32, 64, 128, 256):
                raise StartupError(f"on a GPU, {name} must be a power of two from 16 to 256, not {size}")
        self._conv1d = CausalConv1d(shape, device)

    def capacities(self, size: GraphSize) -> list[TableCapacity]:
        return [{"decode": size.spans * DECODE_COLUMNS, "prefill": size.tiles * PREFILL_COLUMNS}]

    def build(self, layout: HostBatch) -> StepMetadata:
        return StepMetadata({"decode": decode_state_table(layout), "prefill": prefill_state_table(layout)})

    def bind(self, tables: dict[str, Tensor], pages: Tensor, eager_data: Any) -> None:
        self._decode_table = tables["decode"].view(-1, DECODE_COLUMNS)
        self._prefill_table = tables["prefill"].view(-1, PREFILL_COLUMNS)

    def run(self, projected: Tensor, params: SsmParams, cache: Tensor) -> Tensor:
        shape, (states, conv_states) = self.shape, cache.split(self.shape.state_values, dim=2)
        convolved, y = (
            projected.new_empty(len(projected), n) for n in (shape.slices * shape.conv_channels, shape.inner_size)
        )
        dt = projected[:, shape.in_proj_size - shape.n_heads :]
        if len(self._prefill_table):
            self._conv1d.all_rows(projected, params, convolved)
        for spans, advance in ((self._prefill_table, ssm_chunk_scan), (self._decode_table, ssm_state_update)):
            if len(spans):
                self._conv1d.span_edges(projected, params, convolved, conv_states, spans)
                advance(shape, convolved, dt, params, y, states, spans)
        return y

    def gated_norm(self, y: Tensor, projected: Tensor, norm: RMSNorm, reduce_means: GroupMeanReduce | None) -> Tensor:
        return gated_norm(y, projected, norm, self.shape.n_groups, reduce_means)
