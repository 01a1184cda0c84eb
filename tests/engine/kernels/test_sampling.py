import itertools

import numpy as np
import pytest
import torch

from kvrelay.engine.batch import Layout
from kvrelay.engine.kernels.sampling import sample
from kvrelay.engine.layers import sampling as plain
from kvrelay.protocol.messages import Sampling
from kvrelay.scheduler.step import Span


def table(options, device):
    plan = [Span([0], 0, np.zeros(1, np.int32), Sampling(1, *option, seed=seed)) for seed, option in enumerate(options)]
    return torch.from_numpy(Layout(plan, 16, 16).sampling).to(device)


@pytest.mark.parametrize("vocab", [300, 9000])
def test_the_kernel_picks_the_tokens_that_torch_picks(vocab, device, dtype):
    options = list(itertools.product([0.0, 0.7, 3.0], [1.0, 0.6], [0, 7]))
    options += [(1e-30, 1.0, 0), (1e300, 1.0, 2), (1.0, 1e-60, 0), (1.0, 1.0, 1), (1.0, 0.9, 10**9)]
    logits = 3 * torch.randn(len(options), vocab, device=device, dtype=dtype)
    logits[::2] -= 20  # so that some cut-offs are negative
    assert sample(logits, table(options, device)).tolist() == plain.sample(logits, table(options, device)).tolist()


def test_greedy_takes_the_first_of_equal_logits(device, dtype):
    logits = torch.zeros(1, 9000, device=device, dtype=dtype)
    logits[0, [8195, 77, 8999]] = 1
    assert sample(logits, table([(0.0, 1.0, 0)], device)).tolist() == [77]


@pytest.mark.parametrize("sampler", [sample, plain.sample])
def test_logits_of_nan_still_give_a_token_of_the_vocabulary(sampler, device):
    logits = torch.full((3, 300), torch.nan, device=device)
    tokens = sampler(logits, table([(0.0, 1.0, 0), (1.0, 1.0, 0), (1.0, 0.5, 5)], device))
    assert all(0 <= token < 300 for token in tokens.tolist())
