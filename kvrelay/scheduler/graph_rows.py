"""The sizes of a GPU's CUDA graphs for steps with prompt chunks, for the engine, the scheduler and the simulator."""

# Up to 256 these are the split-K GEMM's tiles. On an H100, cuBLAS takes longer for 448 rows than for 512.
_ROWS = 16, *range(32, 257, 32), 320, 384, 512
_LONG_ROWS = 640, 768, 896, 1024, 1280, 1536


def mixed_graph_rows(step_tokens: int, has_long_graphs: bool) -> tuple[int, ...]:
    """The sizes in rising order. A shared node `has_long_graphs`, as its steps are as long as its ITL target allows."""
    return tuple(sorted({min(rows, step_tokens) for rows in _ROWS + _LONG_ROWS * has_long_graphs}))
