"""CUDA graphs for the steps that are over sooner than the host could launch their kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from kvrelay.engine.batch import Batch
from kvrelay.engine.gpu.staging import Shape, Staging, Work
from kvrelay.engine.kernels.product import TILE_ROWS
from kvrelay.engine.sizing import Sizes

_DECODE_ROWS = (1, 2, 4, 8, *TILE_ROWS, *range(288, 513, 32))
_MIXED_ROWS = (*TILE_ROWS, *range(320, 513, 64))
_MIXED_TILES = 8  # a step with more prompts than fit into these is launched kernel by kernel


class Graphs:
    """Captures on the current stream, which must not be the default one."""

    def __init__(self, run: Callable[[Batch], Tensor], staging: Staging, sizes: Sizes, capture: bool) -> None:
        self._staging = staging
        self._graphs: dict[Shape, tuple[torch.cuda.CUDAGraph, Tensor]] = {}  # with what each returns
        self._shapes = _shapes(sizes, staging.decode_attention.max_pieces) if capture else []
        memory = torch.cuda.graph_pool_handle()
        for shape in reversed(self._shapes):  # largest first, so that the others reuse its memory
            staging.upload(shape, None)
            batch = staging.batch(shape, [])
            run(batch)  # compiles, and lets cuBLAS set itself up, neither of which can be captured
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(memory, "thread_local")  # NCCL and the transfer libraries have threads of their own
            self._graphs[shape] = graph, run(batch)
            graph.capture_end()

    def replay(self, work: Work) -> Tensor | None:
        """Runs the step in the smallest graph that holds it, if any does. What it returns lasts until the next."""
        shape = next((shape for shape in self._shapes if shape.holds(work.shape)), None)
        if shape is None or work.dense:
            return None
        self._staging.upload(shape, work)
        graph, states = self._graphs[shape]
        graph.replay()
        return states


def _shapes(sizes: Sizes, max_pieces: Callable[[int], int]) -> list[Shape]:
    """In order of preference."""
    decode = sorted({min(rows, sizes.max_spans) for rows in _DECODE_ROWS})
    mixed = sorted({min(rows, sizes.step_tokens) for rows in _MIXED_ROWS})
    shapes = [Shape(rows, rows, max_pieces(rows), 0) for rows in decode]
    for rows in mixed:
        spans = min(rows, sizes.max_spans)
        shapes.append(Shape(rows, spans, max_pieces(spans), min(rows, _MIXED_TILES)))
    return shapes
