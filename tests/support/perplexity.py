"""The perplexity of a real model. The text is the Python language reference, which every Python carries."""

from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoTokenizer

from kvrelay.engine.batch import HostBatch
from kvrelay.engine.model_runner import ModelRunner
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.step import Span
from tests.support.engine import load

WINDOW = 512


def perplexity(folder, windows, device="cpu", **settings):
    return score(folder, windows, device, **settings)[0]


@torch.inference_mode()
def score(folder, windows, device="cpu", **settings):
    """The perplexity, and the likeliest token at each position."""
    model, memory, sizes = load(folder, device=device, **settings)
    [passes], losses, best = ModelRunner(model, None, memory, sizes).forwards, [], []
    for tokens in windows:
        span = Span(tokens[:-1].tolist(), 0, np.arange(WINDOW // sizes.page_size, dtype=np.int32), SamplingParams(1))
        layout = HostBatch([span], sizes.page_size)
        layout.needs_all_rows = True
        logits = model.compute_logits(passes.run(layout))
        losses.append(torch.nn.functional.cross_entropy(logits.float().cpu(), tokens[1:]))
        best.append(logits.argmax(1).cpu())
    return torch.stack(losses).mean().exp().item(), torch.cat(best)


def text_windows(folder, count):
    tokens = torch.tensor(AutoTokenizer.from_pretrained(folder).encode("\n".join(topics.values())))
    return tokens.unfold(0, WINDOW, len(tokens) // count)[:count]
