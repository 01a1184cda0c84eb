"""Triton's interpreter rounds to FP8 wrongly where that carries into the exponent, so these need a GPU."""

import pytest
import torch

from kvrelay.checkpoint.rope import RopeConfig
from kvrelay.engine import quantization
from kvrelay.engine.kernels import elementwise
from kvrelay.engine.kernels.elementwise import quantize
from kvrelay.engine.layers import norm, rope
from kvrelay.engine.layers.rope import make_cos_sin_cache

pytestmark = pytest.mark.gpu


def assert_rounded_alike(actual, expected):
    """Equal, except for the few values that lie almost midway between two FP8 values."""
    actual, expected = actual.float(), expected.float()
    assert (actual != expected).float().mean() < 0.01
    torch.testing.assert_close(actual, expected, rtol=1 / 8, atol=2**-9)


@pytest.mark.parametrize("width", [96, 14336])
def test_quantize_equals_torch_also_for_a_row_of_zeros(width, device, dtype):
    x = (torch.randn(4, width, device=device) * torch.tensor([[1e-3], [1], [3000], [0]], device=device)).to(dtype)
    actual, expected = quantize(x), quantization.quantize(x)
    torch.testing.assert_close(actual.scales, expected.scales, rtol=1e-6, atol=0)
    assert_rounded_alike(actual.values, expected.values)


def test_rms_norm_quantizes_for_the_next_gemm(device, dtype):
    x, residual = torch.randn(2, 1, 5, 576, device=device, dtype=dtype)
    weight = torch.randn(576, device=device, dtype=dtype)
    plain = norm.add_rms_norm(x.float(), residual[0].to(torch.float32, copy=True), norm.RMSNorm(weight.float(), 1e-5))
    actual, expected = (
        elementwise.add_rms_norm(x, residual[0], norm.RMSNorm(weight, 1e-5, True)),
        quantization.quantize(plain),
    )
    torch.testing.assert_close(actual.scales, expected.scales)
    assert_rounded_alike(actual.values, expected.values)


def test_fp8_kv_is_saturated_both_in_the_cache_and_in_qkv(device, dtype):
    qkv = torch.randn(2, 8, 64, device=device, dtype=dtype)
    qkv[0, :, 0] = 5000
    cos_sin_cache, rows = (
        make_cos_sin_cache(RopeConfig(), 64, 2).to(device),
        torch.arange(2, device=device, dtype=torch.int32),
    )
    cache, expected = torch.zeros(2, 2, 2, 2, 64, device=device, dtype=quantization.FP8)
    rope.rope_and_store(qkv.to(torch.float32, copy=True), cos_sin_cache, rows, expected, rows.long(), None)
    elementwise.rope_and_store(qkv, cos_sin_cache, rows, cache, rows, None)

    assert_rounded_alike(cache, expected)
    assert cache.float().max() == 448
    assert qkv[:, 4:].float().equal(cache.float().permute(1, 2, 0, 3).flatten(1, 2))
    assert qkv[0, 0, 0] > 4900, "a query is left as it is"


def test_kv_scales_divide_what_is_stored_and_leave_attention_over_qkv_as_it_was(device, dtype, assert_close):
    scales = torch.tensor([[8.0, 0.3, 1.0], [0.01, 20.0, 2.0]], device=device)
    qkv = torch.randn(2, 18, 64, device=device)
    qkv[:, 12:] *= 100 * scales.view(6, 1)
    qkv, rows = qkv.to(dtype), torch.arange(2, device=device, dtype=torch.int32)
    cos_sin_cache, theirs = make_cos_sin_cache(RopeConfig(), 64, 2).to(device), qkv.to(torch.float32, copy=True)
    cache, expected = torch.zeros(2, 3, 2, 2, 64, device=device, dtype=quantization.FP8)
    rope.rope_and_store(theirs, cos_sin_cache, rows, expected, rows.long(), None, scales)
    elementwise.rope_and_store(qkv, cos_sin_cache, rows, cache, rows, None, scales)

    assert_rounded_alike(cache, expected)
    keys, values = cache.float().permute(2, 1, 0, 3)
    assert_close(qkv[:, :12], theirs[:, :12])
    assert qkv[:, 12:15].float().equal(keys)
    assert_close(qkv[:, 15:], values * scales[1, :, None])
