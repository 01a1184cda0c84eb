"""CUDA graphs for the steps that are over sooner than the host could launch their kernels."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from kvrelay.engine.batch import Batch
from kvrelay.engine.kernels.product import TILE_ROWS
from kvrelay.engine.planner import GraphSize
from kvrelay.engine.sizing import Sizes
from kvrelay.engine.staging import Shape, Staged, Staging

_DECODE_ROWS = (1, 2, 4, 8, *TILE_ROWS, *range(288, 513, 32))
_MIXED_ROWS = (*TILE_ROWS, *range(320, 513, 64))
_MIXED_TILES = 8  # a step with more prompts than fit into these is launched kernel by kernel


class Graphs:
    """Captures on the current stream, which must not be the default one. All read their tables from one buffer."""

    def __init__(self, run: Callable[[Batch], Tensor], staging: Staging, sizes: Sizes) -> None:
        self._staging = staging
        self._shapes = [shape for size in _graph_sizes(sizes) for shape in staging.shapes(size)]
        self._graphs: dict[Shape, tuple[torch.cuda.CUDAGraph, Tensor]] = {}  # with what each returns
        pages = sizes.max_spans * -(-sizes.max_tokens // sizes.page_size) * (2 if sizes.tail else 1)
        tables = max(shape.size for shape in self._shapes)
        self._buffer = torch.zeros(tables + pages, dtype=torch.int32, device=sizes.device)
        memory = torch.cuda.graph_pool_handle()
        for shape in reversed(self._shapes):  # largest first, so that the others reuse its memory
            self._upload(shape, None)
            # The first run compiles, and lets cuBLAS set itself up, neither of which can be captured.
            run(staging.enter(shape, self._buffer, {}))
            graph = torch.cuda.CUDAGraph()
            with _no_collection():
                graph.capture_begin(memory, "thread_local")  # NCCL and the transfer libraries have threads of their own
                self._graphs[shape] = graph, run(staging.enter(shape, self._buffer, {}))
                graph.capture_end()

    def replay(self, staged: Staged) -> Tensor | None:
        """Runs the step in the smallest graph that holds it, if any does. What it returns lasts until the next."""
        if staged.loose or not (shape := next((each for each in self._shapes if each.holds(staged.shape)), None)):
            return None
        self._upload(shape, staged)
        graph, states = self._graphs[shape]
        graph.replay()
        return states

    def _upload(self, shape: Shape, staged: Staged | None) -> None:
        packed = self._staging.pack(shape, staged)
        self._buffer[: len(packed)].copy_(packed, non_blocking=True)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an earlier runner's graph would spoil the capture."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _graph_sizes(sizes: Sizes) -> list[GraphSize]:
    """In order of preference."""
    decode = sorted({min(rows, sizes.max_spans) for rows in _DECODE_ROWS})
    mixed = sorted({min(rows, sizes.step_tokens) for rows in _MIXED_ROWS})
    with_prompts = [GraphSize(rows, min(rows, sizes.max_spans), min(rows, _MIXED_TILES)) for rows in mixed]
    return [GraphSize(rows, rows, 0) for rows in decode] + with_prompts
