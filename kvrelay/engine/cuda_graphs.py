"""CUDA graph capture and replay, for steps that the GPU finishes sooner than the host could launch their kernels."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial, reduce
from operator import and_

import torch
from torch import Tensor

from kvrelay.engine.batch import (
    PATCH_COLUMNS,
    BufferLayout,
    ForwardBatch,
    GraphSize,
    MetadataPacker,
    StagedStep,
    TableKey,
)
from kvrelay.engine.kernels.gemm import GATED_GEMM_MIN_ROWS, TILE_ROWS
from kvrelay.engine.model_forward import ModelForward
from kvrelay.engine.sizing import EngineSizes

_DECODE_ROWS = (1, 2, 4, 8, *TILE_ROWS, *range(288, 513, 32))
_MIXED_TILES = 8  # a step with more prefill tiles is launched eagerly


def capture_and_warm_up(model_forward: ModelForward, sizes: EngineSizes) -> None:
    """Prepares a model on the current stream, so that no request waits for a capture, a compiler or an allocation."""
    rows = model_forward.decode_rows
    if model_forward.model.supports_cuda_graph:
        graph_sizes = _decode_graph_sizes(rows) if rows else _graph_sizes(sizes)
        graphs = CudaGraphRunner(model_forward.forward, model_forward.packer, sizes, graph_sizes)
        model_forward.replay_graph = graphs.replay
        if model_forward.lockstep:
            model_forward.lockstep.graphs = graphs
    if rows:
        for layout in model_forward.packer.layouts(GraphSize(rows[-1], rows[-1], tiles=0)):
            model_forward.forward(model_forward.packer.upload(layout, None))
    else:
        _warm_up_eager_steps(model_forward, sizes)


class CudaGraphRunner:
    """Captures a CUDA graph for each batch size, on the current stream, which must not be the default one.

    All graphs read their inputs from one buffer, and share one memory pool.
    """

    def __init__(
        self,
        run: Callable[[ForwardBatch], Tensor],
        packer: MetadataPacker,
        sizes: EngineSizes,
        graph_sizes: list[GraphSize],
    ) -> None:
        self._packer = packer
        self._layouts = [layout for size in graph_sizes for layout in packer.layouts(size)]
        self._with_room = lru_cache(2**14)(partial(_graphs_with_room, self._layouts))
        self._graphs: dict[BufferLayout, tuple[torch.cuda.CUDAGraph, Tensor]] = {}  # with each one's hidden states
        page_tables = 1 + sum(group.spec.kind == "window" for group in sizes.state_groups)
        pages = sizes.max_spans * -(-sizes.max_tokens // sizes.page_size) * page_tables
        tables = max(layout.size for layout in self._layouts)
        patches = tables * (PATCH_COLUMNS + sizes.draft_tokens) if sizes.spec_config else 0
        self._buffer = torch.zeros(tables + pages + patches, dtype=torch.int32, device=sizes.device)
        memory_pool = torch.cuda.graph_pool_handle()
        for layout in reversed(self._layouts):  # largest first, so that the others reuse its memory
            packer.write(layout, None, self._buffer)
            # The first run compiles, and lets cuBLAS set itself up, neither of which can be captured.
            run(packer.bind(layout, self._buffer, {}))
            graph = torch.cuda.CUDAGraph()
            with _gc_disabled():
                # Not the global capture mode: NCCL and the transfer libraries have threads of their own.
                graph.capture_begin(memory_pool, "thread_local")
                try:
                    self._graphs[layout] = graph, run(packer.bind(layout, self._buffer, {}))
                finally:  # a node outlives a resume that runs out of memory, and an open capture fails all later work
                    graph.capture_end()

    def replay(self, staged: StagedStep) -> Tensor | None:
        """Runs the step in the smallest graph that fits, if any. The hidden states are valid until the next replay."""
        return self.replay_first(graphs, staged) if (graphs := self.fitting(staged)) else None

    def fitting(self, staged: StagedStep) -> int:
        """A bit for each graph that the step fits. The lowest is for the smallest graph."""
        return 0 if staged.eager_data else reduce(and_, map(self._with_room, staged.layout.lengths.items()))

    def replay_first(self, graphs: int, staged: StagedStep | None) -> Tensor:
        """Runs the step in the first of these graphs. Without `staged`, the step is all padding."""
        layout = self._layouts[(graphs & -graphs).bit_length() - 1]
        self._packer.write(layout, staged, self._buffer)
        graph, states = self._graphs[layout]
        graph.replay()
        return states


def _graphs_with_room(layouts: list[BufferLayout], table: tuple[TableKey, int]) -> int:
    """A bit for each layout that a table of this length fits."""
    alone = BufferLayout(dict([table]))
    return sum(layout.fits(alone) << number for number, layout in enumerate(layouts))


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """Freeing the graph of an earlier executor would invalidate the capture."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _graph_sizes(sizes: EngineSizes) -> list[GraphSize]:
    """In order of preference: graphs that only decode, and then graphs for mixed batches, each from small to large."""
    mixed = sizes.mixed_graph_rows
    with_prompts = [GraphSize(rows, min(rows, sizes.max_spans), min(rows, _MIXED_TILES)) for rows in mixed]
    return _decode_graph_sizes(range(1, sizes.max_spans + 1)) + with_prompts


def _decode_graph_sizes(possible: range) -> list[GraphSize]:
    captured = {min(rows, possible[-1]) for rows in _DECODE_ROWS if rows >= possible.start}
    return [GraphSize(rows, rows, 0) for rows in sorted(captured)]


def _warm_up_eager_steps(model_forward: ModelForward, sizes: EngineSizes) -> None:
    """Runs steps of padding, which allocate the activations' memory and compile and plan the kernels of each size."""
    model, packer = model_forward.model, model_forward.packer
    largest = (*TILE_ROWS, GATED_GEMM_MIN_ROWS - 1, sizes.step_tokens)  # the most rows of each GEMM kernel
    for rows in sorted({min(size, sizes.step_tokens) for size in largest}):
        for layout in packer.layouts(GraphSize(rows, min(rows, sizes.max_spans), tiles=1)):
            batch = packer.upload(layout, None)
            batch.all_rows = True
            states = model_forward.forward(batch)
        if model_forward.samples:
            model.compute_logits(states[: TILE_ROWS[-1]])
    for builder in packer.metadata_builders:
        builder.warm_up(sizes.step_tokens)
