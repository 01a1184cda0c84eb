import pytest
import torch

from kvrelay.checkpoint.rope import RopeConfig
from kvrelay.engine.kernels import elementwise
from kvrelay.engine.layers import linear, rope
from kvrelay.engine.layers import norm as norm_module
from kvrelay.engine.layers.attention import QKVLayout
from kvrelay.engine.layers.rope import make_cos_sin_cache
from tests.unit.engine.kernels.helpers import interleaved


@pytest.mark.parametrize(
    ("width", "splits", "normed"), [(64, 0, False), (576, 1, False), (4096, 2, False), (96, 2, True)]
)
def test_add_rms_norm_equals_torch(width, splits, normed, device, dtype, assert_close):
    x, residual = (torch.randn(*shape, 5, width, device=device, dtype=dtype) for shape in ([splits], []))
    weight = torch.randn(width, device=device, dtype=dtype)
    norm = norm_module.RMSNorm(weight, 1e-5)
    if normed:
        norm = norm._replace(post_norm_weight=torch.randn(width, device=device), residual_scale=weight[:1])
    expected_residual = residual.to(torch.float32, copy=True)
    expected = norm_module.add_rms_norm(x.float(), expected_residual, norm._replace(weight=weight.float()))

    assert_close(elementwise.add_rms_norm(x, residual, norm), expected)
    assert_close(residual, expected_residual)


def test_add_rms_norm_takes_some_columns_of_split_k_partials(device, dtype, assert_close):
    partials = torch.randn(3, 5, 112, device=device, dtype=dtype)
    weight, before = torch.randn(96, device=device, dtype=dtype), partials.clone()
    out = elementwise.add_rms_norm(partials[1:, :, :96], partials[0, :, :96], norm_module.RMSNorm(weight, 1e-5))
    assert_close(out, norm_module.rms_norm(before[:, :, :96].float().sum(0), weight.float(), 1e-5))
    assert torch.equal(partials[:, :, 96:], before[:, :, 96:])


@pytest.mark.parametrize(("width", "activation"), [(96, "silu"), (1536, "gelu"), (2048, "silu")])
def test_act_and_mul_equals_torch(width, activation, device, dtype, assert_close):
    x = 2 * torch.randn(3, 2 * width, device=device, dtype=dtype)
    expected = linear.ACT_AND_MUL[activation](x.float())
    assert_close(elementwise.act_and_mul(x, None, False, activation), expected)
    assert_close(elementwise.act_and_mul(interleaved(x.T).T.contiguous(), 8, False, activation), expected)
    assert_close(elementwise.act_and_mul(torch.stack([x / 2, x, -x / 2]), None, False, activation), expected)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "rotated", "normed", "layout"),
    [
        (9, 3, 64, 64, "", QKVLayout()),
        (32, 8, 128, 128, "qk", QKVLayout()),
        (2, 1, 80, 80, "qk", QKVLayout()),
        (6, 2, 256, 64, "qk", QKVLayout(gated=True)),
        (2, 1, 80, 20, "", QKVLayout()),
        (4, 2, 32, 32, "qkv", QKVLayout()),
        (4, 2, 512, 512, "qkv", QKVLayout("qk")),
        (4, 2, 32, 32, "qkv", QKVLayout("q")),
    ],
)
def test_rope_and_store_equals_torch_and_stores_no_padding(
    heads, kv_heads, dim, rotated, normed, layout, device, dtype, assert_close
):
    row_heads = heads * (1 + layout.gated) + (len(layout.projections) - 1) * kv_heads
    qkv = torch.randn(4, row_heads, dim, device=device, dtype=dtype)
    pool = torch.randn(kv_heads, 21, 2, dim, device=device, dtype=dtype)  # the cache, and one row before it
    cos_sin_cache = make_cos_sin_cache(RopeConfig(), rotated, 100).to(device)
    positions = torch.tensor([0, 99, 7, 0], device=device, dtype=torch.int32)
    slots = torch.tensor([19, 0, 4, -1], device=device, dtype=torch.int32)
    weights = torch.randn(2, dim, device=device, dtype=dtype)
    expected_qkv, expected_pool = qkv[:3].to(torch.float32, copy=True), pool.to(torch.float32, copy=True)

    norm = norm_module.QKNorm(*weights.float(), 1e-6, values="v" in normed) if normed else None
    rope.rope_and_store(
        expected_qkv, cos_sin_cache, positions[:3], expected_pool[:, 1:], slots[:3].long(), norm, None, layout
    )
    norm = norm_module.QKNorm(*weights, 1e-6, values="v" in normed) if normed else None
    elementwise.rope_and_store(qkv, cos_sin_cache, positions, pool[:, 1:], slots, norm, None, layout)

    read = heads if layout.projections == "qk" else row_heads  # by attention
    assert_close(qkv[:3, :read], expected_qkv[:, :read])
    assert_close(pool, expected_pool)


def test_the_squared_relu_equals_torch_and_keeps_nan(device, dtype):
    x = torch.randn(3, 100, device=device).to(dtype)
    x[0, 0] = torch.nan
    torch.testing.assert_close(elementwise.squared_relu(x.clone()), x.relu().square(), equal_nan=True)


def test_a_scaled_copy_equals_torch(device, dtype, assert_close):
    x = torch.randn(3, 40, device=device, dtype=dtype)
    assert_close(elementwise.scaled_copy(x, 0.22), x.float() * 0.22)
