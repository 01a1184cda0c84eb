"""The two halves of an adapter's update: down to its rank, and up into a product's outputs.

Rows are taken in groups. A group's table lists the slots that its rows use, and each of those is multiplied with all
rows at hand, of which a mask keeps its own. So a step reads each adapter once, and needs no sorting.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.checkpoint.lora import sources
from kvrelay.engine.kernels.overlap import await_inputs, early_launch, prefetch
from kvrelay.engine.kernels.product import GATE_RUN
from kvrelay.engine.layers.fp8 import Matrix, Scaled, values_of
from kvrelay.engine.lora.bank import Factors

GROUP, CHUNK = tl.constexpr(128), tl.constexpr(sources.CHUNK)  # rows, and ranks
HEAD = tl.constexpr(2)  # a group's table has the number of its slots, the most chunks that any has, and then the slots

_SHRINK_ROWS, _SHRINK_BYTES = 32, 256  # that a program takes, and of each at a time
_SHRINK_SLOTS = 8  # side by side. With more, programs take several in turn.


class Choices(NamedTuple):
    """Of one step."""

    slots: Tensor  # [rows]
    groups: Tensor  # [groups, HEAD + the bank's slots], flat


class Form(NamedTuple):
    """What kernels are compiled for."""

    slots: int
    chunks: int
    inputs: int
    outputs: int
    projections: int
    second: int  # the first output of the second projection
    third: int
    is_paired: bool  # a gate's outputs alternate with the others, in runs of `GATE_RUN`


def form_of(factors: Factors, is_paired: bool = False) -> Form:
    (slots, chunks, projections, _, inputs), outputs = factors.a.shape, factors.bounds[-1]
    second, third = [*factors.bounds[1:], outputs][:2]
    return Form(slots, chunks, inputs, outputs, projections, second, third, is_paired)


def shrink(x: Matrix, factors: Factors, choices: Choices, parts: int = 1) -> Tensor:
    """[rows, chunks, projections, parts, CHUNK], each from one part of the inputs. What no adapter has is not set."""
    inputs, form = values_of(x), form_of(factors)
    low = inputs.new_empty(len(inputs), form.chunks, form.projections, parts, CHUNK.value, dtype=torch.float32)
    _shrink[(triton.cdiv(len(inputs), _SHRINK_ROWS), form.projections * parts, min(form.slots, _SHRINK_SLOTS))](
        *(inputs, x.scales if isinstance(x, Scaled) else None, factors.a, *choices, low, len(inputs)),
        *(
            form.slots,
            form.chunks,
            form.inputs,
            form.projections,
            parts,
            _SHRINK_ROWS,
            _SHRINK_BYTES // factors.a.itemsize,
        ),
        num_stages=4,
        **early_launch(low.device),
    )
    return low


@triton.jit(do_not_specialize=["rows"])
def _shrink(
    x: tl.tensor,
    scales: tl.tensor,
    a: tl.tensor,
    row_slots: tl.tensor,
    groups: tl.tensor,
    low: tl.tensor,
    rows: tl.tensor,
    SLOTS: tl.constexpr,
    CHUNKS: tl.constexpr,
    INPUTS: tl.constexpr,
    PROJECTIONS: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    SHARE: tl.constexpr = (INPUTS + PARTS * BLOCK - 1) // (PARTS * BLOCK) * BLOCK
    row, rank = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, CHUNK)
    projection, part = tl.program_id(1) // PARTS, tl.program_id(1) % PARTS
    table = groups + tl.program_id(0) * ROWS // GROUP * (HEAD + SLOTS)
    count, chunks, row_slot = tl.load(table), tl.load(table + 1), tl.load(row_slots + row, row < rows, -1)
    if EARLY and tl.program_id(2) < count:  # our first weights can come while the kernel before still runs
        first = tl.load(table + HEAD + tl.program_id(2)).to(tl.int64) * CHUNKS * PROJECTIONS + projection
        lines = tl.minimum(part * SHARE + tl.arange(0, 8) * (BLOCK // 2), INPUTS - 1)
        prefetch(a + (first * CHUNK + rank)[:, None] * INPUTS + lines[None, :])
    await_inputs(EARLY)  # not briefly: the product after us reads `x` as soon as it is let in
    for index in range(tl.program_id(2), count * chunks, tl.num_programs(2)):
        slot, chunk = tl.load(table + HEAD + index % count), index // count
        is_ours = row_slot == slot
        if tl.max(is_ours.to(tl.int32)):
            ranks = a + (((slot.to(tl.int64) * CHUNKS + chunk) * PROJECTIONS + projection) * CHUNK + rank) * INPUTS
            total = tl.zeros([ROWS, CHUNK], tl.float32)
            for start in range(0, SHARE, BLOCK):
                column = part * SHARE + start + tl.arange(0, BLOCK)
                inside = (column < INPUTS)[None, :]
                ours = tl.load(x + row[:, None].to(tl.int64) * INPUTS + column[None, :], is_ours[:, None] & inside, 0.0)
                weights = tl.load(ranks[:, None] + column[None, :], inside, 0.0)
                total = tl.dot(ours.to(weights.dtype), tl.trans(weights), total, input_precision="ieee")
            if scales is not None:
                total *= tl.load(scales + row, is_ours, 0.0)[:, None]
            at = (((row * CHUNKS + chunk) * PROJECTIONS + projection) * PARTS + part) * CHUNK
            tl.store(low + at[:, None] + rank[None, :], total, is_ours[:, None])


@triton.jit
def updated(
    total: tl.tensor,  # [outputs, rows], of which all are in one group
    start: tl.tensor,  # of the outputs
    row: tl.tensor,
    row_slot: tl.tensor,
    table: tl.tensor,
    count: tl.tensor,
    chunks: tl.tensor,
    b: tl.tensor,
    low: tl.tensor,
    FORM: tl.constexpr,
    PARTS: tl.constexpr,
    AT_ONCE: tl.constexpr,  # slots, whose chunks lie side by side as the inputs of one product
) -> tl.tensor:
    ROWS: tl.constexpr = total.shape[1]
    output = start + tl.arange(0, total.shape[0])
    if FORM.is_paired:
        projection, first, last = output // GATE_RUN % 2, 0, 1
        output = projection * FORM.second + output // (2 * GATE_RUN) * GATE_RUN + output % GATE_RUN
    else:
        projection, first = _projection(output, FORM), _projection(start, FORM)
        last = _projection(start + total.shape[0] - 1, FORM)
    side = tl.arange(0, AT_ONCE * CHUNK)
    parts = low + (tl.arange(0, PARTS) * CHUNK)[:, None, None] + tl.arange(0, CHUNK)[None, None, :]
    for index in tl.range(tl.cdiv(count, AT_ONCE) * chunks, num_stages=1):
        chunk, place = index % chunks, index // chunks * AT_ONCE + side // CHUNK
        slot = tl.load(table + HEAD + place, place < count, -2)
        columns = b + (slot.to(tl.int64) * FORM.chunks + chunk) * FORM.outputs * CHUNK + side % CHUNK
        inside = (slot >= 0)[None, :] & (output < FORM.outputs)[:, None]
        weights = tl.load(columns[None, :] + output[:, None] * CHUNK, inside, 0.0)
        for each in tl.range(first, last + 1, num_stages=1):
            at = ((row * FORM.chunks + chunk) * FORM.projections + each) * PARTS * CHUNK
            own = tl.sum(tl.load(parts + at[None, :, None], (row_slot >= 0)[None, :, None], 0.0), 0)
            wide = tl.broadcast_to(own.to(weights.dtype)[:, None, :], [ROWS, AT_ONCE, CHUNK])
            wide = tl.where(row_slot[:, None] == slot[None, :], tl.reshape(wide, [ROWS, AT_ONCE * CHUNK]), 0.0)
            ours = tl.where((projection == each)[:, None], weights, 0.0) if FORM.projections > 1 else weights
            total = tl.dot(ours, tl.trans(wide), total, input_precision="ieee")
    return total


@triton.jit
def _projection(output: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    return tl.minimum((output >= FORM.second).to(tl.int32) + (output >= FORM.third).to(tl.int32), FORM.projections - 1)


def expand(out: Tensor, low: Tensor, factors: Factors, choices: Choices, is_paired: bool = False) -> Tensor:
    """Adds to `out` in place."""
    tile, rows = 64, 128 // out.itemsize
    _expand[(triton.cdiv(out.shape[1], tile), triton.cdiv(len(out), rows))](
        *(out, low, factors.b, *choices, len(out), form_of(factors, is_paired), low.shape[3], tile, rows),
        **early_launch(out.device),
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _expand(
    out: tl.tensor,
    low: tl.tensor,
    b: tl.tensor,
    row_slots: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    FORM: tl.constexpr,
    PARTS: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    start = tl.program_id(0) * TILE
    output, row = start + tl.arange(0, TILE), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    table = groups + tl.program_id(1) * ROWS // GROUP * (HEAD + FORM.slots)
    count, chunks, row_slot = tl.load(table), tl.load(table + 1), tl.load(row_slots + row, row < rows, -1)
    await_inputs(EARLY)
    at = out + row[None, :].to(tl.int64) * FORM.outputs + output[:, None]
    inside = (row_slot >= 0)[None, :] & (output < FORM.outputs)[:, None]
    total = tl.load(at, inside, 0.0).to(tl.float32)
    tl.store(at, updated(total, start, row, row_slot, table, count, chunks, b, low, FORM, PARTS, 2), inside)
