"""Steps for the tests of recurrent layers, and their results by definition: one token after another, in float64."""

import torch
from torch.nn import functional

from kvrelay.engine.batch import GraphSize, HostBatch, MetadataPacker
from kvrelay.engine.kernels.recurrent import TritonRecurrence
from kvrelay.engine.layers.recurrent import ConvWeights, channel_columns
from kvrelay.kvcache.state_allocations import ABSENT, StateSpan
from kvrelay.protocol.pages import NO_PAGES
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.step import Span

PAGES, DRAFT_TOKENS = 14, {16: 0, 2: 0, 1: 4}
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
    # Each token is a span of its own here, like a decoded token and its draft tokens.
    1: [(3, 8, {2: 1, 3: 1, 4: 2, 5: 3, 6: 4, 7: 5}), (4, 5, {3: 0, 4: 6}), (9, 11, {8: 7, 9: 8, 10: 9})],
}


def layout_of(spans, page_size):
    plan = []
    for start, end, pages in spans:
        source = pages[(start - 1) // page_size] if start else ABSENT
        written = [(min((n + 1) * page_size, end), page) for n, page in pages.items() if n >= start // page_size]
        parts = [(start, StateSpan(source, written))]
        if page_size == 1:
            sources = [source, *(page for _, page in written)]
            parts = [(start + n, StateSpan(sources[n], [each])) for n, each in enumerate(written)]
        for first, states in parts:
            plan.append(Span([0] * (states.written[-1][0] - first), first, NO_PAGES, SamplingParams(1), states=states))
    return HostBatch(plan, page_size)


def error(actual, expected):
    """The worst of any row, relative in the L2 norm."""
    return ((actual.cpu().double() - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


class RecurrentStep:
    """One of `STEPS`, bound to a backend, with random states and a random convolution. The kernels also get padding."""

    def __init__(self, backend, page_size, device):
        self.shape, self._spans, self._page_size = (shape := backend.shape), STEPS[page_size], page_size
        packer, layout = MetadataPacker([backend], device), layout_of(self._spans, page_size)
        staged, self.rows = packer.stage(layout), len(layout.tokens)
        size = GraphSize(self.rows + 5, len(layout.spans) + 1, 4)
        [room] = packer.layouts(size) if isinstance(backend, TritonRecurrence) else [staged.layout]
        packer.upload(room, staged)
        self._padded_rows, channels = room.lengths[None, "tokens"], shape.slices * shape.conv_channels
        self.conv = ConvWeights(0.5 * torch.randn(shape.d_conv, channels).to(device), torch.randn(channels).to(device))
        if not shape.conv_bias:
            self.conv.bias.zero_()
        self._expected = torch.full((shape.slices, PAGES, sum(shape.state_values)), torch.nan)
        for start, _, pages in self._spans:
            if start:
                self._expected[:, pages[(start - 1) // page_size]].normal_()
        conv_states = self._expected[..., shape.state_values[0] :].unflatten(2, (-1, shape.conv_channels)).movedim(0, 2)
        for by_slice in *(each.unflatten(-1, (shape.slices, -1)) for each in self.conv), conv_states:
            copies = by_slice.unflatten(-2, (shape.n_groups, -1))[..., -2 * shape.d_state :]  # of a group's B and C
            copies[..., 1:, :] = copies[..., :1, :].clone()
        self.cache = self._expected.repeat_interleave(2, dim=1).to(device)[:, 1::2]  # as in a band of two layers

    def random_rows(self, width, dtype):
        rows = torch.randn(self._padded_rows, width).to(dtype)
        rows[self.rows :] = torch.nan
        return rows

    def check(self, y, projected, advance, roundings=2):
        """Compares `y` and the cache with the definition: `advance(row, state, x, B, C)` gives a state and y."""
        expected, tolerance = self._expected, max(1e-5, roundings * torch.finfo(y.dtype).eps)
        worst = error(y[: self.rows], self._by_definition(projected.double(), advance))
        assert worst < tolerance, worst
        assert torch.equal(self.cache.isnan().cpu(), expected.isnan())
        assert torch.equal(self.cache[:, 0].nan_to_num().cpu(), expected[:, 0].nan_to_num())  # where padding points
        used = ~expected[0, :, 0].isnan()
        parts = (each[:, used].split(self.shape.state_values, 2) for each in (self.cache, expected))
        for ours, theirs in zip(*parts, strict=True):
            assert error(ours, theirs.double()) < tolerance

    def _by_definition(self, projected, advance):
        """Returns y, and writes the expected states."""
        shape, cache, page_size, ys = self.shape, self._expected, self._page_size, []
        weight, bias = (each.double().cpu() for each in self.conv)
        for start, end, pages in self._spans:
            saved = cache[:, pages[(start - 1) // page_size]] if start else torch.zeros_like(cache[:, 0])
            state, conv_state = saved.double().split(shape.state_values, dim=1)
            conv_state = conv_state.unflatten(1, (-1, shape.conv_channels))
            for position in range(start, end):
                seen = torch.cat([conv_state, projected[len(ys), channel_columns(shape)].view(shape.slices, 1, -1)], 1)
                convolved = functional.silu((seen.transpose(0, 1).flatten(1) * weight).sum(0) + bias)
                x, b, c = convolved.view(shape.slices, -1).tensor_split([-2 * shape.d_state, -shape.d_state], dim=1)
                b, c = (each.repeat_interleave(shape.n_heads // shape.slices, 0) for each in (b, c))
                (state, y), conv_state = advance(len(ys), state, x.reshape(shape.n_heads, -1), b, c), seen[:, 1:]
                ys.append(y.flatten())
                if (page := pages.get(position // page_size)) is not None:
                    cache[:, page] = torch.cat([state.reshape(shape.slices, -1), conv_state.flatten(1)], 1)
        return torch.stack(ys)
