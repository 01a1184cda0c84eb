"""The two kernels of a hyper-connection, each a pass over the streams. `layers/hyper_connection.py` has their twin."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.kernels.elementwise import row_launch_options
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_options
from kvrelay.engine.layers.hyper_connection import HyperConnection, Residual

_ROWS, _COLUMNS = 64, 32  # of a tile of the first kernel
_FEW_ROWS = 256  # up to this many rows, a program has one tile, or few SMs would read the weight
_WIDE_CHUNK = 512  # the columns of a program otherwise


def read_streams(residual: Residual, connection: HyperConnection) -> tuple[Tensor, Residual]:
    (rows, count, hidden), logits = residual.streams.shape, len(connection.bias)
    streams = residual.streams if residual.partials is None else torch.empty_like(residual.streams)
    chunk = _COLUMNS if rows <= _FEW_ROWS else _WIDE_CHUNK
    chunks, lanes = triton.cdiv(hidden, chunk), max(16, triton.next_power_of_2(count * (2 + count) + 1))
    sums = streams.new_empty(rows, chunks, lanes, dtype=torch.float32)
    _mix_and_project_kernel[(chunks, triton.cdiv(rows, _ROWS))](
        *residual,
        connection.weight,
        streams,
        sums,
        rows,
        SPLITS=0 if residual.partials is None else len(residual.partials),
        STREAMS=count,
        WIDTH=hidden,
        LOGITS=logits,
        LANES=lanes,
        ROWS=_ROWS,
        COLUMNS=_COLUMNS,
        CHUNK=chunk,
        PRECISION="ieee" if streams.itemsize > 2 else "tf32",
        num_warps=4,
        num_stages=1,
        **pdl_options(streams.device),
    )
    x = streams.new_empty(rows, hidden)
    mix = sums.new_empty(rows, 1 + count, count) if connection.has_block else None
    _read_kernel[(rows, 1 + connection.has_block)](
        streams,
        sums,
        connection.bias,
        connection.scales,
        connection.norm.weight,
        x,
        mix,
        NORM_EPS=connection.norm.eps,
        EPS=connection.eps,
        ITERATIONS=connection.sinkhorn_iterations,
        STREAMS=count,
        STREAM_LANES=triton.next_power_of_2(count),
        CHUNKS=chunks,
        CHUNK_LANES=triton.next_power_of_2(chunks),
        LANES=lanes,
        **row_launch_options(x),
    )
    return x, Residual(streams, mix)


@triton.jit(do_not_specialize=["rows"])
def _mix_and_project_kernel(
    streams: tl.tensor,
    mix: tl.tensor,
    partials: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    SPLITS: tl.constexpr,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    LOGITS: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes a chunk of columns of the new streams, and its part of each logit. The last lane sums its squares."""
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lanes, logits, squares = (
        tl.arange(0, LANES)[None, :],
        tl.zeros([ROWS, LANES], tl.float32),
        tl.zeros([ROWS], tl.float32),
    )
    pdl_barrier(PDL)
    if mix is not None:
        shares = _load_columns(mix + row * ((1 + STREAMS) * STREAMS), row < rows, (1 + STREAMS) * STREAMS, LANES)
    for start in range(0, CHUNK, COLUMNS):
        columns = tl.program_id(0) * CHUNK + start + tl.arange(0, COLUMNS)
        mask, at = (row < rows) & (columns < WIDTH)[None, :], row * (STREAMS * WIDTH) + columns[None, :]
        block = tl.zeros([ROWS, COLUMNS], tl.float32)
        old: tl.tuple = ()
        for split in tl.static_range(SPLITS):
            block += tl.load(partials + (split * rows + row) * WIDTH + columns[None, :], mask, 0.0)
        for source in tl.static_range(STREAMS):
            old += (tl.load(streams + at + source * WIDTH, mask, 0.0).to(tl.float32),)
        for stream in tl.static_range(STREAMS):
            new = old[stream]
            if mix is not None:
                new = shares[stream] * block
                for source in tl.static_range(STREAMS):
                    new += shares[(1 + source) * STREAMS + stream] * old[source]
                new = new.to(out.dtype.element_ty).to(tl.float32)  # rounded as it is read later, and so exact in TF32
                tl.store(out + at + stream * WIDTH, new, mask)
            squares += tl.sum(new * new, 1)
            weights = weight + (lanes * STREAMS + stream) * WIDTH + columns[:, None]
            weights = tl.load(weights, (lanes < LOGITS) & (columns < WIDTH)[:, None], 0.0)
            logits = tl.dot(new, weights, logits, input_precision=PRECISION)
    logits = tl.where(lanes == LANES - 1, squares[:, None], logits)
    tl.store(sums + (row * tl.num_programs(0) + tl.program_id(0)) * LANES + lanes, logits, row < rows)


@triton.jit
def _load_columns(rows: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    """Each of the rows' values, as [rows, 1]. If they were loaded one by one, every thread would load many rows'."""
    lanes = tl.arange(0, LANES)[None, :]
    columns: tl.tuple = ()
    values = tl.load(rows + lanes, mask & (lanes < COUNT), 0.0)
    for column in tl.static_range(COUNT):
        columns += (tl.sum(tl.where(lanes == column, values, 0.0), 1)[:, None],)
    return columns


@triton.jit
def _read_kernel(
    streams: tl.tensor,
    sums: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    mix: tl.tensor,
    NORM_EPS: tl.constexpr,
    EPS: tl.constexpr,
    ITERATIONS: tl.constexpr,
    STREAMS: tl.constexpr,
    STREAM_LANES: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHUNK_LANES: tl.constexpr,
    LANES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A row's first program writes the block's input. The second writes the mix, whose iteration takes as long."""
    row, chunks, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNK_LANES)[:, None], tl.arange(0, LANES)
    pdl_barrier(PDL, LAUNCH_FIRST=True)
    projected = tl.sum(tl.load(sums + (row * CHUNKS + chunks) * LANES + lanes[None, :], chunks < CHUNKS, 0.0), 0)
    projected *= tl.rsqrt(tl.sum(tl.where(lanes == LANES - 1, projected, 0.0)) / (STREAMS * WIDTH) + NORM_EPS)
    exists = lanes < (STREAMS if mix is None else STREAMS * (2 + STREAMS))
    logits = projected * tl.load(scales + tl.minimum(lanes // STREAMS, 2), exists, 0.0) + tl.load(
        bias + lanes, exists, 0.0
    )
    if tl.program_id(1) == 0:
        columns, total = tl.arange(0, BLOCK), tl.zeros([BLOCK], tl.float32)
        for stream in tl.static_range(STREAMS):
            gate = tl.sum(tl.where(lanes == stream, tl.sigmoid(logits), 0.0)) + EPS
            total += gate * tl.load(streams + (row * STREAMS + stream) * WIDTH + columns, columns < WIDTH, 0.0)
        total *= tl.rsqrt(tl.sum(total * total) / WIDTH + NORM_EPS) * tl.load(gain + columns, columns < WIDTH, 0.0)
        tl.store(out + row * WIDTH + columns, total, columns < WIDTH)
    elif mix is not None:
        own = mix + row * ((1 + STREAMS) * STREAMS)
        tl.store(own + lanes - STREAMS, 2 * tl.sigmoid(logits), (lanes >= STREAMS) & (lanes < 2 * STREAMS))
        sources, targets = tl.arange(0, STREAM_LANES)[:, None], tl.arange(0, STREAM_LANES)[None, :]
        places, is_real = sources * STREAMS + targets, (sources < STREAMS) & (targets < STREAMS)
        between = tl.sum(
            tl.where(lanes[None, None, :] == 2 * STREAMS + places[:, :, None], logits[None, None, :], 0.0), 2
        )
        tl.store(own + STREAMS + places, _sinkhorn(between, is_real, EPS, ITERATIONS), is_real)


@triton.jit
def _sinkhorn(logits: tl.tensor, is_real: tl.tensor, EPS: tl.constexpr, ITERATIONS: tl.constexpr) -> tl.tensor:
    logits = tl.where(is_real, logits, -1e30)
    mix = tl.exp(logits - tl.max(logits, 1)[:, None])
    mix = tl.where(is_real, mix / tl.sum(mix, 1)[:, None] + EPS, 0.0)
    mix /= tl.sum(mix, 0)[None, :] + EPS
    for _ in range(ITERATIONS - 1):
        mix /= tl.sum(mix, 1)[:, None] + EPS
        mix /= tl.sum(mix, 0)[None, :] + EPS
    return mix
