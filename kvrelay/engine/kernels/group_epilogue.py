"""The epilogue that the dense and the MoE GEMMs of `group_pipeline.py` share. A tile is [outputs, rows]."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kvrelay.engine.kernels.group_pipeline import HALF_N, scale_rows


@gluon.jit
def finish_sums(
    tile: gl.tensor,  # from `multiply`
    x_scales: gl.tensor,  # [rows], or None
    weight: gl.tuple,  # GroupPointers
    first: gl.tensor,  # of the tile's rows of the weight
    biases: gl.tensor,  # [outputs], or None
) -> gl.tensor:
    """Applies the scales that are the same in all groups, and adds the biases."""
    OUTPUTS: gl.constexpr = gl.SliceLayout(1, tile.type.layout)
    if x_scales is not None:
        tile = scale_rows(tile, x_scales)
    if weight.row_scales is not None:
        tile *= gl.load(weight.row_scales + first + gl.arange(0, HALF_N, OUTPUTS))[:, None]
    if biases is not None:
        tile += gl.convert_layout(biases, OUTPUTS, assert_trivial=True)[:, None]
    return tile


@gluon.jit
def halve_rows(tile: gl.tensor) -> gl.tuple:
    """The first and the second half of a tile's rows. A large tile is stored by halves, to save shared memory."""
    return gl.split(gl.permute(gl.reshape(tile, [tile.shape[0], 2, tile.shape[1] // 2]), (0, 2, 1)))
