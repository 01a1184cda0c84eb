import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from kvrelay.engine.batch import HostBatch
from kvrelay.engine.sampling.reference import sample
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.step import Span

DRAWS = 4000
PAGES = np.zeros(DRAWS, np.int32)


@pytest.mark.parametrize("varied", ["seed", "position"])
@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k", "min_p"), [(1, 1, 0, 0), (0.6, 0.8, 0, 0), (2, 0.7, 6, 0), (2, 0.95, 0, 0.4)]
)
def test_tokens_are_drawn_from_the_distribution_that_transformers_samples(varied, temperature, top_p, top_k, min_p):
    logits = torch.randn(1, 12, generator=torch.Generator().manual_seed(0))
    scores = TemperatureLogitsWarper(float(temperature))(None, logits)
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 12)(None, scores))
    expected = DRAWS * MinPLogitsWarper(min_p)(None, scores).softmax(1)[0]

    draws = [(n, 0) if varied == "seed" else (0, n) for n in range(DRAWS)]
    plan = [Span([0], at, PAGES, SamplingParams(1, temperature, top_p, top_k, seed, min_p=min_p)) for seed, at in draws]
    tokens = sample(logits.expand(DRAWS, -1), torch.from_numpy(HostBatch(plan, 1).sampling), None)
    counts = torch.bincount(tokens, minlength=12)

    assert ((counts - expected).abs() <= 4 * expected.sqrt()).all()  # and so never a token that was cut off
