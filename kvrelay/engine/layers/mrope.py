"""Multimodal RoPE (M-RoPE) as Qwen3-VL has it: each frequency turns with a token's time, height or width.

The three are equal for text, so text after an image needs only plain RoPE at a shifted position, also in a CUDA graph.
A step with rows of an image gets a table of cosines and sines by row. No kernel knows of either.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from kvrelay.engine.batch import HostBatch
from kvrelay.engine.devices import upload
from kvrelay.scheduler.step import MediaSlice


def apply_mrope(
    batch: HostBatch, slices: list[tuple[int, MediaSlice]], section: tuple[int, int, int], device: torch.device
) -> Callable[[Tensor], Tensor] | None:
    """Sets the batch's `rope_positions`. With images, returns what makes the table that they index."""
    shifts = [span.rope_shift for span in batch.spans]
    if any(shifts):
        batch.rope_positions = batch.positions - np.array(shifts, np.int32)[batch.row_spans]
    if not slices:
        return None
    positions = batch.rope_positions[:, None].repeat(3, axis=1).astype(np.int64)  # [rows, axis]
    for row, each in slices:
        assert each.piece.grid is not None
        end, corner = row + each.count, positions[row, 0] - each.first
        lines, columns = np.divmod(each.first + np.arange(each.count), each.piece.grid[1])
        positions[row:end] = corner + np.stack([np.zeros_like(lines), lines, columns], axis=1)
        positions[end : batch.last_rows[batch.row_spans[row]] + 1] -= each.piece.rows - max(each.piece.grid)
    batch.rope_positions = np.arange(len(positions), dtype=np.int32)

    @cache  # all layers have one table
    def by_row(by_position: Tensor) -> Tensor:
        frequencies = np.arange(by_position.shape[-1])
        axes = np.where(frequencies < 3 * np.array(section)[frequencies % 3], frequencies % 3, 0)  # interleaved
        entries = upload(positions, device).index_select(1, upload(axes, device))
        return by_position.gather(0, entries[:, None].expand(-1, 2, -1))

    return by_row
