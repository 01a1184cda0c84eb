import itertools

import numpy as np
import pytest
import torch

from kvrelay.engine.batch import HostBatch
from kvrelay.engine.kernels.sampling import sample
from kvrelay.engine.sampling import reference as plain
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.step import NO_TOKEN, Span


def table(options, device, keeps=()):
    samplings = [SamplingParams(1, *each[:3], seed, frozenset(), *each[3:]) for seed, each in enumerate(options)]
    plan = [Span([0], 0, np.zeros(1, np.int32), *each) for each in itertools.zip_longest(samplings, keeps)]
    return torch.from_numpy(HostBatch(plan, 16).sampling).to(device)


@pytest.mark.parametrize("vocab", [300, 9000])
def test_the_kernel_picks_the_tokens_that_torch_picks(vocab, device, dtype):
    options = list(itertools.product([0.0, 0.7, 3.0], [1.0, 0.6], [0, 7]))
    options += [(1e-30, 1.0, 0), (1e300, 1.0, 2), (1.0, 1e-60, 0), (1.0, 1.0, 1), (1.0, 0.9, 10**9)]
    options += [(5.0, 1.0, 0, 0.5), (5.0, 1.0, 0, 1.0), (3.0, 0.9, 50, 0.3)]
    logits = 3 * torch.randn(len(options), vocab, device=device, dtype=dtype)
    logits[::2] -= 20  # so that some cut-offs are negative
    given = logits, table(options, device), logits
    assert sample(*given).tolist() == plain.sample(*given).tolist()


@pytest.mark.parametrize("sampler", [sample, plain.sample])
def test_logits_for_deferred_sampling_are_saved_exactly(sampler, device, dtype):
    logits = (4 + torch.rand(3, 9000, device=device)).to(dtype)
    kept = torch.zeros(4, 9000, device=device, dtype=torch.float16 if dtype.itemsize == 2 else dtype)
    tokens = sampler(logits, table([(0.0, 1.0, 0)] * 3, device, [3, None, 0]), kept)
    assert tokens[1] == logits[1].argmax()
    assert torch.equal(kept[[3, 0]].to(dtype), logits[[0, 2]]) and not kept[1:3].any()


def test_greedy_takes_the_first_of_equal_logits(device, dtype):
    logits = torch.zeros(1, 9000, device=device, dtype=dtype)
    logits[0, [8195, 77, 8999]] = 1
    assert sample(logits, table([(0.0, 1.0, 0)], device), logits).tolist() == [77]


@pytest.mark.parametrize("sampler", [sample, plain.sample])
def test_logits_that_are_not_finite_give_no_token(sampler, device, dtype):
    logits = torch.randn(5, 9000, device=device, dtype=dtype)
    logits[0], logits[1, 8999], logits[2, 7], logits[3] = torch.nan, torch.nan, torch.inf, -torch.inf
    logits[4, 1:] = -torch.inf  # as a mask leaves them
    kept = torch.zeros_like(logits)
    for option, keeps in [((0.0, 1.0, 0), ()), ((1.0, 1.0, 0), ()), ((1.0, 0.5, 5), ()), ((0.0, 1.0, 0), range(5))]:
        assert sampler(logits, table([option] * 5, device, keeps), kept).tolist() == [NO_TOKEN] * 4 + [0]
