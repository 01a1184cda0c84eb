import numpy as np
import pytest
import torch

from kvrelay.engine.kernels.lora import LoRAMapping, TritonLoRA, fused_lora_gemm, group_tables, lora_expand, lora_shrink
from kvrelay.engine.layers.fused_weight import FusedWeight, Projection
from kvrelay.engine.layers.linear import silu_and_mul
from kvrelay.engine.layers.lora import LoRAWeights
from kvrelay.engine.quantization import quantize
from tests.support.group_weights import exact, random_weight
from tests.unit.engine.kernels.helpers import LONG_ON_A_CPU, interleaved

SLOTS = 11
SIXTEEN_BITS = ["float16", pytest.param("bfloat16", marks=pytest.mark.gpu)]


def adapters(x, bounds, slots, device, dtype):
    """Random LoRA weights, the mapping of rows to `slots`, and the expected update.

    The first slot is unused and holds NaN, and only the last has a second rank chunk.
    """
    inputs = x.shape[1]
    a = (torch.randn(SLOTS, 2, len(bounds) - 1, 16, inputs, device=device) / inputs**0.5).to(dtype)
    b = (torch.randn(SLOTS, 2, bounds[-1], 16, device=device) / 4).to(dtype)
    a[:-1, 1], b[:-1, 1], a[0], b[0] = 0, 0, torch.nan, torch.nan
    projection = torch.bucketize(torch.arange(bounds[-1]), torch.tensor(bounds[1:]), right=True).to(device)
    update = torch.zeros(len(x), bounds[-1], device=device)
    for row, slot in enumerate(slots):
        if slot >= 0:
            update[row] = ((a[slot].float() @ x[row])[:, projection] * b[slot]).sum((0, 2))
    row_slots = np.array([(slot, 0 if slot < 0 else 1 + (slot == SLOTS - 1)) for slot in slots], np.int32)
    tables = row_slots[:, 0].copy(), group_tables(row_slots, SLOTS).ravel()
    return LoRAWeights(a, b, bounds), LoRAMapping(*(torch.from_numpy(table).to(device) for table in tables)), update


def assert_near(actual, expected, dtype):
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < max(1e-5, 2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(("fp8", "splits"), [(False, 1), pytest.param(True, 2, marks=pytest.mark.long)])
def test_shrink_and_expand_give_each_row_its_own_adapter(fp8, splits, device, dtype):
    slots = [3, -1, 10, 7, 3] + [2] * 30 + [-1] * 95 + [5] * 3  # two groups, and some tiles without an adapter
    x, before = torch.randn(len(slots), 200, device=device).to(dtype), torch.randn(len(slots), 88, device=device)
    x, before = quantize(x) if fp8 else x, before.to(dtype)
    lora, mapping, update = adapters(exact(x), [0, 40, 64, 88], slots, device, dtype)
    out = lora_expand(before.clone(), lora_shrink(x, lora, mapping, splits), lora, mapping)
    assert_near(out, before + update, dtype)
    assert torch.equal(out[1], before[1])


@pytest.mark.parametrize("dtype", SIXTEEN_BITS, indirect=True)
@pytest.mark.parametrize(
    ("rows", "bounds", "splits", "fp8"),
    [
        (1, [0, 128], 2, True),
        (2, [0, 64, 128], 1, False),
        pytest.param(40, [0, 80, 112, 128], 1, False, marks=pytest.mark.long),
    ],
)
def test_the_fused_lora_gemm_equals_torch(rows, bounds, splits, fp8, device, dtype):
    x, weight = torch.randn(rows, 512, device=device).to(dtype), (torch.randn(128, 512, device=device) / 23).to(dtype)
    x, weight = (quantize(each) if fp8 else each for each in (x, weight))
    bias, slots = torch.randn(128, device=device).to(dtype), [[*range(1, SLOTS), -1][n % SLOTS] for n in range(rows)]
    lora, mapping, update = adapters(exact(x), bounds, slots, device, dtype)
    expected, gated = exact(x) @ exact(weight).T + bias + update, len(bounds) == 3
    if gated:
        plain = interleaved((exact(x) @ exact(weight).T + bias).T).T.to(dtype).contiguous()
        unfused = lora_expand(plain, lora_shrink(x, lora, mapping), lora, mapping, is_interleaved=True)
        assert_near(unfused, interleaved(expected.T).T, dtype)
        weight, bias, expected = interleaved(weight), interleaved(bias), silu_and_mul(expected)
    out = fused_lora_gemm(x, weight, bias, lora, mapping, 64, splits, "silu" if gated else None)
    assert_near(out.float().sum(0), expected, dtype)


@pytest.mark.parametrize(
    ("weight_format", "rows", "dtype"),
    [
        ("awq", 2, "float16"),
        pytest.param("nvfp4", 33, "float32", marks=LONG_ON_A_CPU),  # too many rows for the fused GEMM
        *(pytest.param("awq", rows, "bfloat16", marks=pytest.mark.gpu) for rows in (1, 30, 60, 128, 300, 1000)),
    ],
    indirect=["dtype"],
)
@pytest.mark.parametrize("kind", ["row_parallel_linear", "gated_linear"])
def test_adapters_are_added_to_a_group_quantized_weight(kind, weight_format, rows, device, dtype):
    shards = [random_weight(weight_format, 32, 256, device, dtype) for _ in range(2)]
    x, backend = torch.randn(rows, 256, device=device).to(dtype), object.__new__(TritonLoRA)
    lora, backend._mapping, update = adapters(exact(x), [0, 32, 64], [3] * (rows - 1) + [-1], device, dtype)
    expected, projection = exact(x) @ torch.cat(list(map(exact, shards))).T + update, Projection(FusedWeight(shards))
    if kind == "gated_linear":
        assert_near(backend.gated_linear(lora, projection, "silu")(x), silu_and_mul(expected), dtype)
    else:
        assert_near(backend.row_parallel_linear(lora, projection)(x, None).float().sum(0), expected, dtype)
