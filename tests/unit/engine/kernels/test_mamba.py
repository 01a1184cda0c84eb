"""Mamba-2 on either device, against its definition: one token after another, in float64."""

import pytest
import torch
from torch.nn import functional

from kvrelay.checkpoint.mamba import MambaConfig
from kvrelay.engine.kernels.mamba import TritonSsm
from kvrelay.engine.layers.norm import RMSNorm
from kvrelay.engine.layers.ssm import SsmParams, TorchSsm
from tests.unit.engine.kernels.helpers import LONG_ON_A_CPU
from tests.unit.engine.kernels.recurrent_steps import DRAFT_TOKENS, STEPS, RecurrentStep

BIASES = {"conv_bias": True, "proj_bias": False}
SMALL = MambaConfig(n_heads=4, d_head=16, d_state=32, n_groups=2, d_conv=4, slices=2, **BIASES)
WIDE = MambaConfig(n_heads=4, d_head=64, d_state=128, n_groups=1, d_conv=4, slices=2, **BIASES)  # Granite's heads


@pytest.mark.parametrize("page_size", STEPS)
@pytest.mark.parametrize(
    ("kind", "shape"),
    [("torch", SMALL), ("triton", SMALL), pytest.param("triton", WIDE, marks=LONG_ON_A_CPU)],
    ids=["torch", "triton", "triton-wide"],
)
def test_spans_write_their_state_at_each_checkpoint_and_touch_no_other_page(kind, shape, page_size, device, dtype):
    device = device if kind == "triton" else torch.device("cpu")
    backend = TritonSsm(shape, device, DRAFT_TOKENS[page_size]) if kind == "triton" else TorchSsm(shape)
    step, heads = RecurrentStep(backend, page_size, device), shape.n_heads
    projected = step.random_rows(-(-shape.in_proj_size // 128) * 128, dtype)
    by_head = dt_bias, A, D = torch.linspace(-9, 1, heads), -torch.randn(heads).exp(), torch.randn(heads)

    def advance(row, state, x, b, c):
        dt = functional.softplus(projected[row, : shape.in_proj_size][-heads:].double() + dt_bias)
        state = (dt * A).exp()[:, None, None] * state.reshape(*x.shape, -1) + (dt[:, None] * x)[..., None] * b[:, None]
        return state, (state * c[:, None]).sum(2) + D[:, None] * x

    params = SsmParams(step.conv, *(each.to(device) for each in by_head))
    step.check(backend.run(projected.to(device), params, step.cache), projected, advance)


@pytest.mark.parametrize("reduce_means", [None, lambda means: means / 2 + 1], ids=["alone", "pooled"])
def test_the_gated_norm_equals_torch(reduce_means, device, dtype, assert_close):
    y, projected, weight = (torch.randn(size, device=device).to(dtype) for size in ((3, 96), (3, 256), (96,)))
    expected = TorchSsm(SMALL).gated_norm(y.float(), projected, RMSNorm(weight, 1e-5), reduce_means)
    assert_close(TritonSsm(SMALL, device).gated_norm(y, projected, RMSNorm(weight, 1e-5), reduce_means), expected)
