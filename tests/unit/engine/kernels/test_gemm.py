from unittest.mock import patch

import pytest
import torch

from kvrelay.engine.kernels import linear
from kvrelay.engine.kernels.gemm import GATED_GEMM_MIN_ROWS, TILE_ROWS, add_partials, gated_gemm, splitk_gemm
from kvrelay.engine.kernels.ops import TRITON_OPS
from kvrelay.engine.layers import linear as linear_module
from kvrelay.engine.layers.fused_weight import FusedWeight, Projection
from kvrelay.engine.quantization import Fp8Tensor, quantize, split_rows, values_of
from kvrelay.scheduler.graph_rows import mixed_graph_rows
from tests.unit.engine.kernels.helpers import as_generation, assert_near, interleaved

SIXTEEN_BITS = ["float16", pytest.param("bfloat16", marks=pytest.mark.gpu)]


def operands(rows, outputs, inputs, fp8, device, dtype):
    """An input, a weight and a bias, and the exact result."""
    x, weight = torch.randn(rows, inputs, device=device), torch.randn(outputs, inputs, device=device) / inputs**0.5
    x, weight = (quantize(each.to(dtype)) if fp8 else each.to(dtype) for each in (x, weight))
    bias = torch.randn(outputs, device=device, dtype=dtype)
    exact = [each._replace(dtype=torch.float32).dequantize() if fp8 else each.float() for each in (x, weight)]
    return x, weight, bias, exact[0] @ exact[1].T + bias


@pytest.mark.parametrize("dtype", SIXTEEN_BITS, indirect=True)
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(("rows", "inputs", "splits"), [(1, 528, 1), (64, 1024, 3), (150, 1024, 4), (200, 16, 1)])
def test_split_k_partials_add_up_to_the_gemm(rows, inputs, splits, fp8, device, dtype):
    x, weight, bias, expected = operands(rows, 128, inputs, fp8, device, dtype)
    out = splitk_gemm(x, weight, bias, 64, splits)
    assert (len(out), out.dtype) == (splits, dtype)
    assert_near(out.float().sum(0), expected)


@pytest.mark.parametrize("dtype", SIXTEEN_BITS, indirect=True)
@pytest.mark.parametrize(("rows", "fp8", "gate"), [(5, False, "silu"), (90, True, "silu"), (5, False, "gelu")])
def test_the_split_k_gemm_with_a_fused_activation_equals_torch(rows, fp8, gate, device, dtype):
    x, weight, bias, expected = operands(rows, 256, 256, fp8, device, dtype)
    paired = Fp8Tensor(*map(interleaved, weight[:2]), dtype) if fp8 else interleaved(weight)
    assert_near(
        splitk_gemm(x, paired, interleaved(bias), 128, activation=gate)[0], linear_module.ACT_AND_MUL[gate](expected)
    )


@pytest.mark.parametrize("dtype", SIXTEEN_BITS, indirect=True)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "gate"), [(1, 64, 16, "silu"), (130, 576, 144, "gelu"), (3300, 320, 64, "silu")]
)
def test_the_gated_gemm_equals_torch_at_ragged_edges(rows, outputs, inputs, gate, device, dtype):
    x, weight, bias, expected = operands(rows, outputs, inputs, False, device, dtype)
    assert_near(
        gated_gemm(x, interleaved(weight), interleaved(bias), gate, programs=4),
        linear_module.ACT_AND_MUL[gate](expected),
    )
    assert_near(
        gated_gemm(x, interleaved(weight), None, gate, programs=1), linear_module.ACT_AND_MUL[gate](expected - bias)
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "fp8"), [("bfloat16", False), ("bfloat16", True)], indirect=["dtype"])
@pytest.mark.parametrize(
    ("kind", "outputs", "inputs"),
    [("linear", 6144, 4096), ("row_parallel_linear", 4096, 14336), ("gated_linear", 28672, 4096)],
)
def test_each_tiling_of_the_8b_shape_equals_torch(kind, outputs, inputs, fp8, device, dtype):
    x, weight, bias, expected = operands(4500, outputs, inputs, fp8, device, dtype)
    run = getattr(TRITON_OPS, kind)(
        Projection(*(FusedWeight(split_rows(each, [outputs // 2] * 2)) for each in (weight, bias)))
    )
    for rows in [size - 3 for size in TILE_ROWS] + [300, GATED_GEMM_MIN_ROWS, 4500]:
        some = Fp8Tensor(x.values[:rows], x.scales[:rows], dtype) if fp8 else x[:rows]
        out = run(some, None) if kind == "row_parallel_linear" else run(some)
        if isinstance(out, Fp8Tensor):  # already quantized for the next GEMM
            assert_near(out.dequantize().float(), linear_module.silu_and_mul(expected[:rows]), tolerance=0.04)
            continue
        wanted = linear_module.silu_and_mul(expected[:rows]) if kind == "gated_linear" else expected[:rows]
        assert_near(out.float().sum(0) if kind == "row_parallel_linear" else out, wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16"], indirect=True)
def test_the_gated_gemm_allocates_only_its_result(device, dtype):
    x, weight, _, _ = operands(GATED_GEMM_MIN_ROWS, 8192, 256, False, device, dtype)
    run = TRITON_OPS.gated_linear(Projection(FusedWeight(split_rows(weight, [4096, 4096]))))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = run(x)
    assert torch.cuda.max_memory_allocated() - before < 2 * out.nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 300])
def test_cublas_multiplies_fp8_into_any_dtype(rows, device, dtype):
    x, weight, bias, expected = operands(rows, 96, 64, True, device, dtype)
    assert values_of(x).itemsize == 1
    assert_near(linear.cublas_gemm(x, weight, bias), expected)


@pytest.mark.parametrize(
    ("outputs", "inputs", "splits"),
    [(4096, 4096, 2), (5376, 8192, 3), (2880, 4096, 4), (2560, 2048, 2), (8192, 8192, 1)],
)
def test_a_row_parallel_gemm_that_would_leave_many_sms_idle_gets_two_programs_on_each(outputs, inputs, splits):
    weight = torch.empty(outputs, inputs, dtype=torch.bfloat16, device="meta")
    with as_generation(9), patch.object(linear, "sm_count", lambda _: 132):
        assert linear.splitk_tiling(weight, max_splits=4) == (64, splits)
        assert linear.splitk_tiling(weight, max_splits=1) in (None, (64, 1))


def test_partial_sums_are_added_to_the_residual_in_place(device):
    partials, residual = torch.randn(2, 3, 400, device=device), torch.randn(3, 400, device=device)
    expected = residual + partials.sum(0)
    add_partials(partials, residual)
    torch.testing.assert_close(residual, expected)


def test_each_tile_has_a_cuda_graph_for_mixed_steps():
    assert mixed_graph_rows(TILE_ROWS[-1], has_long_graphs=False) == TILE_ROWS
