"""The kernel that selects the top-k tokens of each row from the indexer's scores, exactly and without sorting.

A row's k-th largest score is found by bisection. That takes many passes, so it runs only on a few candidates. Lane `i`
of 2k lanes takes the largest of every 2k-th score from `i` on. At least k scores reach the k-th largest of those
maxima, and usually only 1.4k do. Those are the candidates.
"""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.kernels.mla.decode import PageTables, cache_slots
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_options

ROW_COLUMNS = tl.constexpr(3)  # the context's length, its page table's offset, and the offset of its scores
ALIGNMENT = tl.constexpr(16)  # of a row's scores, which are padded to it so that they load in vectors
MAX_TOP_K = 4096


@triton.jit
def to_sort_key(score: tl.tensor) -> tl.tensor:
    """A non-negative integer with the order of the float32 score, less its last bit. NaN has a place in it too."""
    bits = score.to(tl.int32, bitcast=True)
    return (tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits) >> 1) + 2**30


def select_top_k(
    scores: Tensor, spare: Tensor, table: Tensor, rows: range, contexts: PageTables, slots: Tensor, mask: Tensor | None
) -> None:
    """Writes the cache slots of these rows' best tokens to `slots`, [all rows, k], in the order of their positions.

    A context of up to k tokens is selected whole, and needs no scores. Among equal scores the earliest tokens win. The
    `scores` are sort keys. They are overwritten, and so is `spare`, which has the same size.

    If a row's context fits into its part of `mask`, the bits of the selected positions are set there too.
    """
    top_k = slots.shape[1]
    block = max(ALIGNMENT.value, 2 * triton.next_power_of_2(top_k))
    _select_top_k_kernel[(len(rows),)](
        scores,
        spare,
        table,
        contexts.pages,
        slots,
        mask,
        rows.start,
        TOP_K=top_k,
        MASK_WORDS=0 if mask is None else mask.stride(0),
        PAGE_SIZE=contexts.layout.page_size,
        PAGE_ROWS=contexts.layout.page_rows,
        BLOCK=block,
        num_warps=min(16, max(1, block // 256)),
        **pdl_options(slots.device),
    )


@triton.jit(do_not_specialize=["first_row"])
def _select_top_k_kernel(
    scores: tl.tensor,
    spare: tl.tensor,
    table: tl.tensor,
    pages: tl.tensor,
    slots: tl.tensor,
    mask: tl.tensor,
    first_row: tl.tensor,
    TOP_K: tl.constexpr,
    MASK_WORDS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, lanes = (first_row + tl.program_id(0)).to(tl.int64), tl.arange(0, BLOCK)
    entry = table + row * ROW_COLUMNS
    length, pages, offset = tl.load(entry), pages + tl.load(entry + 1), tl.multiple_of(tl.load(entry + 2), ALIGNMENT)
    scores, spare, slots = scores + offset, spare + offset, slots + row * TOP_K
    if mask is not None:
        mask += row * MASK_WORDS
    pdl_barrier(PDL, LAUNCH_FIRST=True)
    if length == 0:
        return
    if length <= TOP_K:
        _emit(lanes, lanes, lanes < length, length, pages, slots, mask, MASK_WORDS, PAGE_SIZE, PAGE_ROWS)
        return

    count = _gather_candidates(scores, spare, length, TOP_K, BLOCK)
    threshold = _threshold(scores, count, TOP_K, BLOCK)
    wanted_ties, better_before, ties_before = TOP_K - _count_above(scores, count, threshold, BLOCK), 0, 0
    for start in range(0, count, BLOCK):
        keys, positions = _load_block(scores, start, count, BLOCK), _load_block(spare, start, count, BLOCK)
        better, ties = (keys > threshold).to(tl.int32), (keys == threshold).to(tl.int32)
        better_so_far, ties_so_far = better_before + tl.cumsum(better, 0), ties_before + tl.cumsum(ties, 0)
        chosen = (keys > threshold) | ((keys == threshold) & (ties_so_far <= wanted_ties))
        places = better_so_far + tl.minimum(ties_so_far, wanted_ties) - 1
        _emit(tl.maximum(positions, 0), places, chosen, length, pages, slots, mask, MASK_WORDS, PAGE_SIZE, PAGE_ROWS)
        better_before, ties_before = better_before + tl.sum(better), ties_before + tl.sum(ties)


@triton.jit
def _gather_candidates(
    keys: tl.tensor, positions: tl.tensor, length: tl.tensor, TOP_K: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Moves the candidates to the front of `keys`, writes their `positions`, and returns their number."""
    UNROLL: tl.constexpr = 4  # loads in flight
    lanes, maxima = tl.arange(0, BLOCK), tl.full([BLOCK], -1, tl.int32)
    for start in range(0, length, UNROLL * BLOCK):
        for block in tl.static_range(UNROLL):
            maxima = tl.maximum(maxima, _load_block(keys, start + block * BLOCK, length, BLOCK))
    tl.store(positions + lanes, maxima, lanes < length)  # the memory is free until the candidates are known
    tl.debug_barrier()
    bound = _threshold(positions, tl.minimum(length, BLOCK), TOP_K, BLOCK)

    count, ahead = 0, _load_block(keys, 0, length, BLOCK)
    for start in range(0, length, BLOCK):
        current, ahead = ahead, _load_block(keys, start + BLOCK, length, BLOCK)
        is_kept = (current >= bound).to(tl.int32)
        places = count + tl.cumsum(is_kept, 0) - 1
        count += tl.sum(is_kept)
        tl.debug_barrier()  # every thread has read what is overwritten now
        tl.store(keys + places, current, current >= bound)
        tl.store(positions + places, start + lanes, current >= bound)
    tl.debug_barrier()
    return count


@triton.jit
def _threshold(keys: tl.tensor, count: tl.tensor, TOP_K: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """A value that at least TOP_K keys reach, and at most TOP_K exceed. It is found bit by bit."""
    threshold, bit, reaching = 0, 2**30, count
    while (bit > 0) & (reaching > TOP_K):
        found = _count_above(keys, count, threshold + (bit - 1), BLOCK)
        threshold = tl.where(found >= TOP_K, threshold + bit, threshold)
        reaching = tl.where(found >= TOP_K, found, reaching)
        bit //= 2
    return threshold


@triton.jit
def _count_above(keys: tl.tensor, count: tl.tensor, value: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    found = 0
    for start in range(0, count, BLOCK):
        found += tl.sum((_load_block(keys, start, count, BLOCK) > value).to(tl.int32))
    return found


@triton.jit
def _load_block(values: tl.tensor, start: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Gives -1 past `count`."""
    index = start + tl.arange(0, BLOCK)
    return tl.where(index < count, tl.load(values + index, index < tl.cdiv(count, ALIGNMENT) * ALIGNMENT), -1)


@triton.jit
def _emit(
    positions: tl.tensor,
    places: tl.tensor,
    chosen: tl.tensor,
    length: tl.tensor,
    pages: tl.tensor,
    slots: tl.tensor,
    mask: tl.tensor,
    MASK_WORDS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
) -> None:
    """Writes the chosen positions' cache slots to their places, and their bits to any mask."""
    tl.store(slots + places, cache_slots(pages, positions, length, PAGE_SIZE, PAGE_ROWS), chosen)
    if mask is not None:
        bits = tl.full([], 1, tl.int64) << (positions % 64).to(tl.int64)
        tl.atomic_or(mask + positions // 64, bits, chosen & (length <= 64 * MASK_WORDS), sem="relaxed")
