"""The gated delta rule on either device, against its definition: one token after another, in float64."""

from unittest.mock import patch

import pytest
import torch
from torch.nn import functional

from kvrelay.checkpoint.mamba import MambaConfig
from kvrelay.engine.kernels import delta_rule
from kvrelay.engine.kernels.delta_rule import NARROW_TILING, WIDE_TILING, TritonDeltaRule
from kvrelay.engine.layers.delta_rule import DeltaParams, TorchDeltaRule
from kvrelay.engine.layers.norm import RMSNorm
from kvrelay.protocol.errors import StartupError
from tests.unit.engine.kernels.helpers import LONG_ON_A_CPU, as_generation
from tests.unit.engine.kernels.recurrent_steps import DRAFT_TOKENS, STEPS, RecurrentStep

HIDDEN = 48


def heads(count, groups, d_head, d_state, d_conv=4):
    sizes = {"n_heads": count, "n_groups": groups, "slices": count, "d_head": d_head, "d_state": d_state}
    return MambaConfig(d_conv=d_conv, conv_bias=False, proj_bias=False, **sizes)


def check(backend, page_size, device, dtype, repeats=False, gate="silu"):
    shape, step = backend.shape, RecurrentStep(backend, page_size, device)
    x, projected = (step.random_rows(width, dtype) for width in (HIDDEN, shape.in_proj_size - shape.n_heads))
    ab_weight, gain = (torch.randn(2 * shape.n_heads, HIDDEN) / HIDDEN**0.5).to(dtype), torch.randn(shape.d_head)
    dt_bias, A = torch.linspace(-9, 1, shape.n_heads), -torch.randn(shape.n_heads).exp()
    if repeats:
        projected[: step.rows, 2 * shape.inner_size :] = projected[0, 2 * shape.inner_size :].clone()
        x[:], ab_weight[shape.n_heads :] = 1, 0.1

    def advance(row, state, value, key, query):
        key, query = (each / (each.square().sum(1, keepdim=True) + 1e-6).sqrt() for each in (key, query))
        a, b = (ab_weight.double() @ x[row].double()).chunk(2)
        state = (functional.softplus(a + dt_bias) * A).exp()[:, None, None] * state.reshape(*key.shape, -1)
        update = b.sigmoid()[:, None] * (value - (key[..., None] * state).sum(1))
        state = state + key[..., None] * update[:, None]
        y = functional.rms_norm((query[..., None] * state).sum(1) / shape.d_state**0.5, gain.shape, gain.double(), 1e-4)
        return state, y.flatten() * getattr(functional, gate)(projected[row, : shape.inner_size].double())

    by_head = (each.to(device) for each in (ab_weight, dt_bias, A))
    params = DeltaParams(step.conv, *by_head, RMSNorm(gain.to(device), 1e-4), gate)
    y = backend.run(x.to(device), projected.to(device), params, step.cache)
    step.check(y, projected, advance, roundings=8 if repeats else 4)


@pytest.mark.parametrize("page_size", STEPS)
def test_torch_writes_the_state_at_each_checkpoint_and_touches_no_other_page(page_size):
    check(TorchDeltaRule(heads(6, 2, 16, 32)), page_size, torch.device("cpu"), torch.float32)


# The shape, the page size, and the one dtype that a CPU tries by default. A GPU tries all.
SHAPES = {
    "small": (heads(4, 2, 16, 32, d_conv=3), 2, "float16"),
    "draft-tokens": (heads(2, 1, 32, 16), 1, "float32"),
    "qwen": (heads(6, 2, 128, 128), 16, None),
}
CASES = [
    pytest.param(shape, page_size, dtype, id=f"{name}-{dtype}", marks=() if dtype == default else marks)
    for name, (shape, page_size, default) in SHAPES.items()
    for dtype, marks in (("float32", LONG_ON_A_CPU), ("float16", LONG_ON_A_CPU), ("bfloat16", pytest.mark.gpu))
]


@pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")  # in rows of padding
@pytest.mark.parametrize(("shape", "page_size", "dtype"), CASES, indirect=["dtype"])
def test_the_kernels_write_the_state_at_each_checkpoint_and_touch_no_other_page(shape, page_size, device, dtype):
    check(TritonDeltaRule(shape, device, DRAFT_TOKENS[page_size]), page_size, device, dtype)


@pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")
def test_the_kernels_stay_accurate_if_all_keys_are_equal_and_beta_is_near_one(device):
    """This is the worst case for a chunk's triangular system, and a prompt that repeats one token comes close."""
    check(TritonDeltaRule(heads(1, 1, 32, 32), device), 16, device, torch.float16, repeats=True)


@pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")
def test_the_output_gate_may_be_a_sigmoid(device):
    check(TritonDeltaRule(heads(1, 1, 16, 16), device), 2, device, torch.float32, gate="sigmoid")


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", [NARROW_TILING, WIDE_TILING])
def test_the_scan_is_right_with_the_tiles_for_few_and_for_many_spans(tiling, device):
    with patch.object(delta_rule, "scan_tiling", lambda *_: tiling):
        check(TritonDeltaRule(heads(6, 2, 128, 128), device), 16, device, torch.bfloat16)


@pytest.mark.parametrize(("rows", "spans", "block"), [(8192, 1, 32), (8192, 2, 64), (8192, 8, 128), (512, 8, 64)])
def test_the_scan_s_tiles_widen_with_the_number_of_spans(rows, spans, block):
    y = torch.empty(rows, 0, dtype=torch.bfloat16)
    with as_generation(9), patch.object(delta_rule, "sm_count", lambda _: 132):
        assert delta_rule.scan_tiling(heads(32, 16, 128, 128), y, spans).block == block


def test_a_head_size_that_the_kernels_lack_is_refused(device):
    with pytest.raises(StartupError, match=r"linear_key_head_dim must be a power of two .* not 96"):
        TritonDeltaRule(heads(2, 1, 32, 96), device)
