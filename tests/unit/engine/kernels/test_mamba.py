"""Mamba-2 on either device, against its definition: one token after another, in float64."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from kvrelay.checkpoint.config import MambaConfig
from kvrelay.engine.batch import GraphSize, HostBatch, MetadataPacker
from kvrelay.engine.kernels.mamba import TritonSsm
from kvrelay.engine.layers.norm import RMSNorm
from kvrelay.engine.layers.ssm import SsmParams, TorchSsm, channel_columns
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.step import Span
from tests.unit.engine.kernels.helpers import LONG_ON_A_CPU

BIASES = {"conv_bias": True, "proj_bias": False}
SMALL = MambaConfig(n_heads=4, d_head=16, d_state=32, n_groups=2, d_conv=4, slices=2, **BIASES)
WIDE = MambaConfig(n_heads=4, d_head=64, d_state=128, n_groups=1, d_conv=4, slices=2, **BIASES)  # Granite's heads
PAGES = 14
# By page size. A span is a start, an end, and the state page for each page index. With pages of 2 tokens, checkpoints
# are closer together than the convolution is wide.
STEPS = {
    16: [
        (0, 1, {0: 1}),
        (20, 120, {1: 2, 2: 3, 6: 4, 7: 5}),  # it overwrites what it reads
        (32, 33, {1: 0, 2: 6}),
        (32, 34, {1: 0, 2: 7}),  # from the same checkpoint
        (37, 38, {2: 8}),
        (0, 16, {0: 9}),
    ],
    2: [(3, 9, {1: 1, 2: 2, 3: 3, 4: 4}), (0, 3, {0: 5, 1: 6}), (4, 5, {1: 0, 2: 7})],
}


def by_definition(shape, projected, params, cache, spans, page_size):
    """Returns y, and writes the states to `cache`."""
    projected, (conv_weight, bias, dt_bias, A, D) = projected.double(), (each.double() for each in params)
    rows, ys = iter(projected), []
    for start, end, pages in spans:
        saved = cache[:, pages[(start - 1) // page_size]] if start else torch.zeros_like(cache[:, 0])
        state, conv_state = saved.double().split(shape.state_values, dim=1)
        state, conv_state = (
            state.reshape(shape.n_heads, shape.d_head, -1),
            conv_state.unflatten(1, (-1, shape.conv_channels)),
        )
        for position, row in zip(range(start, end), rows, strict=False):
            seen = torch.cat([conv_state, row[channel_columns(shape)].view(shape.slices, 1, -1)], dim=1)
            convolved = functional.silu((seen.transpose(0, 1).flatten(1) * conv_weight).sum(0) + bias).view(
                shape.slices, -1
            )
            x, b, c = convolved.tensor_split([-2 * shape.d_state, -shape.d_state], dim=1)
            x = x.reshape(shape.n_heads, -1)
            b, c = (each.repeat_interleave(shape.n_heads // shape.slices, 0)[:, None] for each in (b, c))
            dt = functional.softplus(row[: shape.in_proj_size][-shape.n_heads :] + dt_bias)
            state = (dt * A).exp()[:, None, None] * state + (dt[:, None] * x)[..., None] * b
            conv_state = seen[:, 1:]
            ys.append(((state * c).sum(2) + D[:, None] * x).flatten())
            if position // page_size in pages:
                cache[:, pages[position // page_size]] = torch.cat(
                    [state.view(shape.slices, -1), conv_state.flatten(1)], 1
                )
    return torch.stack(ys)


def layout_of(spans, page_size):
    plan = []
    for start, end, pages in spans:
        tail = np.array([pages.get(index, -1) for index in range(end // page_size + 1)], np.int32)
        plan.append(Span([0] * (end - start), start, tail, SamplingParams(1), state_pages=tail))
    return HostBatch(plan, page_size)


def error(actual, expected):
    """The worst of any row, relative in the L2 norm."""
    return ((actual.cpu().double() - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@pytest.mark.parametrize("page_size", STEPS)
@pytest.mark.parametrize(
    ("kind", "shape"),
    [("torch", SMALL), ("triton", SMALL), pytest.param("triton", WIDE, marks=LONG_ON_A_CPU)],
    ids=["torch", "triton", "triton-wide"],
)
def test_spans_write_their_state_at_each_checkpoint_and_touch_no_other_page(kind, shape, page_size, device, dtype):
    device = device if kind == "triton" else torch.device("cpu")
    backend = TritonSsm(shape, device) if kind == "triton" else TorchSsm(shape)
    spans, staging = STEPS[page_size], MetadataPacker([backend], device)
    staged = staging.stage(layout := layout_of(spans, page_size))
    rows, channels, heads = len(layout.tokens), shape.slices * shape.conv_channels, shape.n_heads
    [room] = staging.layouts(GraphSize(rows + 5, len(spans) + 1, 4)) if kind == "triton" else [staged.layout]
    staging.upload(room, staged)

    projected = torch.randn(room.lengths[None, "tokens"], -(-shape.in_proj_size // 128) * 128).to(dtype)
    projected[rows:] = torch.nan
    by_head = torch.linspace(-9, 1, heads), -torch.randn(heads).exp(), torch.randn(heads)
    params = SsmParams(0.5 * torch.randn(shape.d_conv, channels), torch.randn(channels), *by_head)
    expected = torch.full((shape.slices, PAGES, sum(shape.state_values)), torch.nan)
    for start, _, pages in spans:
        if start:
            expected[:, pages[(start - 1) // page_size]].normal_()
    cache = expected.repeat_interleave(2, dim=1).to(device)[:, 1::2]  # as in a band of two layers

    y = backend.run(projected.to(device), SsmParams(*(each.to(device) for each in params)), cache)
    tolerance = max(1e-5, 2 * torch.finfo(dtype).eps)
    assert error(y[:rows], by_definition(shape, projected, params, expected, spans, page_size)) < tolerance
    assert torch.equal(cache.isnan().cpu(), expected.isnan())
    assert torch.equal(cache[:, 0].nan_to_num().cpu(), expected[:, 0].nan_to_num())  # where padding points
    used = ~expected[0, :, 0].isnan()
    for ours, theirs in zip(*(each[:, used].split(shape.state_values, 2) for each in (cache, expected)), strict=True):
        assert error(ours, theirs.double()) < tolerance


@pytest.mark.parametrize("reduce_means", [None, lambda means: means / 2 + 1], ids=["alone", "pooled"])
def test_the_gated_norm_equals_torch(reduce_means, device, dtype, assert_close):
    y, projected, weight = (torch.randn(size, device=device).to(dtype) for size in ((3, 96), (3, 256), (96,)))
    expected = TorchSsm(SMALL).gated_norm(y.float(), projected, RMSNorm(weight, 1e-5), reduce_means)
    assert_close(TritonSsm(SMALL, device).gated_norm(y, projected, RMSNorm(weight, 1e-5), reduce_means), expected)
