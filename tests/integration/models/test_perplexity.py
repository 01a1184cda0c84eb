"""What FP8 costs a real model. The text is the Python language reference, which every Python carries."""

from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from kvrelay.checkpoint.files import find_model
from kvrelay.engine.batch import HostBatch
from kvrelay.engine.model_runner import ModelRunner
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.step import Span
from tests.support.engine import load

WINDOW, WINDOWS = 512, 16


@torch.inference_mode()
def perplexity(folder, windows, **settings):
    model, memory, sizes = load(folder, device="cpu", **settings)
    [passes], losses = ModelRunner(model, None, memory, sizes).forwards, []
    for tokens in windows:
        span = Span(tokens[:-1].tolist(), 0, np.arange(WINDOW // sizes.page_size, dtype=np.int32), SamplingParams(1))
        layout = HostBatch([span], sizes.page_size)
        layout.needs_all_rows = True
        logits = model.compute_logits(passes.run(layout))
        losses.append(torch.nn.functional.cross_entropy(logits, tokens[1:]))
    return torch.stack(losses).mean().exp().item()


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("size", ["135M", "360M"])
def test_fp8_raises_the_perplexity_of_smollm_by_a_few_percent_at_most(size):
    folder = find_model(f"HuggingFaceTB/SmolLM2-{size}-Instruct", weights=True)
    tokens = torch.tensor(AutoTokenizer.from_pretrained(folder).encode("\n".join(topics.values())))
    windows = tokens.unfold(0, WINDOW, len(tokens) // WINDOWS)[:WINDOWS]

    exact = perplexity(folder, windows)
    for settings in ({"quantization": "fp8"}, {"kv_dtype": "fp8"}, {"quantization": "fp8", "kv_dtype": "fp8"}):
        narrow = perplexity(folder, windows, **settings)
        print(f"{size} {settings}: {narrow:.3f}, against {exact:.3f} in float32")
        assert exact != narrow < 1.1 * exact
