from types import SimpleNamespace

import pytest
import torch

from kvrelay.engine.devices import HOPPER
from kvrelay.engine.group_tensor import pack
from kvrelay.engine.kernels import group_gemm, linear
from kvrelay.engine.kernels.group_gemm import GroupTiling, dequantize, group_tiling
from kvrelay.engine.kernels.group_gemm_hopper import hopper_tiling
from kvrelay.engine.kernels.ops import TRITON_OPS
from kvrelay.engine.layers.fused_weight import FusedWeight, Projection
from kvrelay.engine.layers.linear import silu_and_mul
from kvrelay.engine.quantization import quantize, split_rows
from kvrelay.protocol.errors import StartupError
from tests.support.group_weights import FORMATS, exact, random_weight
from tests.unit.engine.kernels.helpers import LONG_ON_A_CPU, assert_near

KINDS = ["linear", "row_parallel_linear", "gated_linear"]


def tolerance(dtype):
    return max(1e-5, 2 * torch.finfo(dtype).eps)


def layer(kind, weight, bias, fp8_output=False):
    """The layer, and its exact twin. Both return the sum of all partial sums."""
    fused = (FusedWeight(split_rows(each, [weight.shape[0] // 2] * 2)) for each in (weight, bias) if each is not None)
    run, plain = getattr(TRITON_OPS, kind)(Projection(*fused, fp8_output=fp8_output)), exact(weight)

    def ours(x):
        if kind != "row_parallel_linear":
            return run(x)
        residual = torch.zeros(len(exact(x)), len(plain), dtype=x.dtype, device=plain.device)
        return run(x, residual).float().sum(0) + residual

    def twin(x):
        out = exact(x) @ plain.T + (0 if bias is None else bias)
        return silu_and_mul(out) if kind == "gated_linear" else out

    return ours, twin


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("columns", [96, pytest.param(512, marks=LONG_ON_A_CPU)])
def test_every_code_is_dequantized_exactly_in_float32(name, columns, device):
    weight = random_weight(name, 35, columns, device, torch.float32)
    assert dequantize(weight).equal(weight.dequantize())


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_every_code_is_dequantized_exactly_in_16_bits_if_no_scale_is_rounded(name, half, device):
    weight = random_weight(name, 32, 256, device, half)
    if weight.scales.itemsize > 1:
        weight = weight._replace(scales=weight.scales.log2().round().exp2())
    weight = weight._replace(row_scales=None)
    assert dequantize(weight).equal(weight.dequantize())


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("block_k", "splits", "card"),
    [
        (256, 2, "sm90"),
        *(pytest.param(size, 3, card, marks=LONG_ON_A_CPU) for size in (32, 64, 128) for card in ("sm80", "sm90")),
    ],
    indirect=["card"],
)
def test_the_partial_sums_add_up_to_the_gemm(name, block_k, splits, card, device):
    weight, bias = random_weight(name, 64, 512, device, torch.float16), torch.randn(64, device=device).half()
    x = torch.randn(5, 512, device=device).half()
    out = group_gemm.group_gemm(x, weight, bias, GroupTiling(16, 64, block_k, 3, 4, splits, 255))
    assert len(out) == splits
    assert_near(out.float().sum(0), x.float() @ exact(weight).T + bias, tolerance(torch.float16))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("name", "rows", "outputs", "inputs", "has_bias", "dtype"),
    [
        ("awq", 3, 32, 192, True, "float32"),  # the last group is short
        ("mxfp4", 130, 128, 64, False, "float16"),  # several tiles each way
        ("int8", 2, 40, 96, True, "float16"),  # no tile divides the outputs
        *(pytest.param(name, 40, 96, 576, True, "float32", marks=LONG_ON_A_CPU) for name in FORMATS),
    ],
    indirect=["dtype"],
)
def test_a_layer_equals_its_dequantized_twin(kind, name, rows, outputs, inputs, has_bias, device, dtype):
    bias = torch.randn(outputs, device=device).to(dtype) if has_bias else None
    ours, twin = layer(kind, random_weight(name, outputs, inputs, device, dtype), bias)
    x = torch.randn(rows, inputs, device=device).to(dtype)
    assert_near(ours(x), twin(x), 2 * tolerance(dtype))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("max_rows", [2, 3])
def test_fp8_inputs_are_taken_by_the_kernel_and_by_cublas(kind, max_rows, device, monkeypatch):
    monkeypatch.setattr(group_gemm, "_MAX_ROWS", max_rows)
    ours, twin = layer(kind, random_weight("nvfp4", 32, 64, device, torch.float16), None)
    x = quantize(torch.randn(3, 64, device=device).half())
    assert_near(ours(x), twin(x))


@pytest.mark.parametrize("card", ["sm90"], indirect=True)
def test_the_largest_batches_take_the_gated_gemm_on_hopper(card, device, monkeypatch):
    monkeypatch.setattr(linear, "act_and_mul", None)
    ours, twin = layer("gated_linear", random_weight("mxfp4", 64, 32, device, torch.float16), None)
    x = torch.randn(linear.GATED_GEMM_MIN_ROWS, 32, device=device).half()
    assert_near(ours(x), twin(x))


@pytest.mark.parametrize(("card", "is_quantized"), [("sm80", False), ("sm90", True)], indirect=["card"])
@pytest.mark.parametrize("rows", [3, 65])
def test_block_fp8_quantizes_activations_from_hopper_on(rows, is_quantized, card, device, monkeypatch):
    monkeypatch.setattr(linear, "quantize", quantize)  # the interpreter rounds wrongly
    ours, twin = layer("linear", random_weight("block-fp8", 64, 320, device, torch.float16), None)
    x = torch.randn(rows, 320, device=device).half()
    assert_near(ours(x), twin(quantize(x) if is_quantized else x), 0.004)


@pytest.mark.parametrize("card", ["sm80", "sm90"], indirect=True)
@pytest.mark.parametrize("name", ["awq", "block-fp8"])
@pytest.mark.parametrize("outputs", [192, 4096])
def test_no_batch_needs_a_tiling_that_warm_up_has_not_compiled(name, outputs, card, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=132))
    weight = random_weight(name, outputs, 1024, torch.device("meta"), torch.float16)

    def compiled_for(rows):
        if tiling := hopper_tiling(weight, rows, 4):
            return {tiling._replace(splits=None), tiling.splits}
        return {group_tiling(weight, rows, 64, 4)} if group_gemm.suits_group_gemm(weight, rows) else set()

    warmed_up = set().union(*map(compiled_for, [*linear.TILE_ROWS, linear.GATED_GEMM_MIN_ROWS - 1]))
    assert set().union(*map(compiled_for, range(1, 9000, 7))) == warmed_up


@pytest.mark.parametrize(("columns", "group_size"), [(48, 48), (64, 8)])
def test_a_shape_that_the_kernels_cannot_take_is_refused(columns, group_size, device):
    codes, scales = torch.zeros(32, columns, device=device), torch.ones(32, columns // group_size, device=device)
    weight = pack(codes, scales, code_type="int8", group_size=group_size, dtype=torch.float16)
    with pytest.raises(StartupError, match=f"not {columns} in groups of {group_size}"):
        TRITON_OPS.linear(Projection(FusedWeight([weight])))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "card"), [*((name, None) for name in FORMATS), ("awq", "sm80"), ("block-fp8", "sm80")], indirect=["card"]
)
@pytest.mark.parametrize(
    ("kind", "outputs", "inputs"),
    [("linear", 6144, 4096), ("row_parallel_linear", 4096, 14336), ("gated_linear", 28672, 4096)],
)
def test_each_tiling_of_the_8b_shape_equals_torch(kind, outputs, inputs, name, card, device):
    ours, twin = layer(kind, random_weight(name, outputs, inputs, device, torch.bfloat16), None)
    is_rounded = name == "block-fp8" and group_gemm.compute_capability_major(device) >= HOPPER
    for rows in (1, 30, 64, 90, 125, 150, 190, 200, 300, 2100, 4200):
        x = torch.randn(rows, inputs, device=device).bfloat16()
        assert_near(ours(x), twin(x), 0.06 if is_rounded else 0.012)
        assert ours(x).equal(ours(x))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["awq", "nvfp4", "int8", "block-fp8"])
def test_the_hopper_gemm_takes_float16_a_bias_a_short_last_group_and_tile_and_scales_of_zero(kind, name, device):
    weight = random_weight(name, 320, 960, device, torch.float16)
    weight.scales.view(torch.uint8).unflatten(1, (weight.scales.shape[1], -1))[::3, ::2] = 0
    ours, twin = layer(kind, weight, torch.randn(320, device=device).half())
    for rows in (40, 150, 700):
        x = quantize(torch.randn(rows, 960, device=device).half())
        assert_near(ours(x), twin(x))


@pytest.mark.gpu
def test_a_narrow_gate_up_gemm_in_block_fp8_is_split_and_quantizes_its_output(device):
    weight, bias = random_weight("block-fp8", 4096, 7168, device, torch.bfloat16), torch.randn(4096, device=device)
    ours, twin = layer("gated_linear", weight, bias.bfloat16(), fp8_output=True)
    x = quantize(torch.randn(60, 7168, device=device).bfloat16())
    assert_near(ours(x).dequantize().float(), twin(x), 0.05)
