"""Logits from the executor that a node uses, and from `transformers` for reference."""

from dataclasses import replace

import numpy as np
import torch

from kvrelay.bench.shapes import SHAPES
from kvrelay.checkpoint.config import Shard
from kvrelay.checkpoint.parallel_config import ParallelConfig
from kvrelay.checkpoint.saved_model import find_and_validate, find_checkpoint
from kvrelay.engine.executor import make_executor
from kvrelay.engine.kv_memory import KvMemory
from kvrelay.engine.layers.parallel import ParallelGroups, TensorParallelGroup
from kvrelay.engine.model_runner import ModelRunner, load_models
from kvrelay.engine.sizing import choose_sizes
from kvrelay.kvcache.state_allocations import ABSENT, StateSpan
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.step import Span
from kvrelay.settings import NodeSettings
from tests.support.models import fresh_prompt, random_model

SEQUENCES = [fresh_prompt(200, seed=1), fresh_prompt(40, seed=2)]
STEPS = [[(0, 0, 150)], [(1, 0, 31), (0, 150, 197)], [(0, 197, 198), (1, 31, 39)], [(1, 39, 40), (0, 198, 199)]]


def load_rank(folder, shard=None, draft=None, **flags):
    """A rank's models and sizes, found and loaded as a node does. The state pool is as large as the KV pool.

    A `draft` is only loaded: the sizes are those of an engine without speculative decoding.
    """
    shard, settings = shard or Shard(), NodeSettings(model=str(folder), **flags)
    checkpoint, _ = find_and_validate(settings)
    sizes = choose_sizes(settings, checkpoint.config, ParallelConfig(tp=shard.tp_size, rank=shard.rank))
    sizes = replace(sizes, state_groups=tuple(group._replace(pages=sizes.pages) for group in sizes.state_groups))
    return load_models(
        checkpoint, draft and find_checkpoint(str(draft)), sizes, ParallelGroups(TensorParallelGroup(shard))
    ), sizes


def allocate_kv(model, sizes, fill):
    return KvMemory.allocate(
        model.config, Shard(), sizes, lambda size, device: torch.full((size,), fill, dtype=torch.uint8, device=device)
    )


def load(folder, **flags):
    """A model, a KV pool that holds NaN, and their sizes."""
    models, sizes = load_rank(folder, **{"kv_tokens": 8192, "max_sequences": 4, "step_tokens": 4096} | flags)
    return models.model, allocate_kv(models.model, sizes, fill=255), sizes


def record_logits(model, sizes):
    """A tensor into which every step of the model copies its logits, also from within a CUDA graph."""
    recorded, sample = torch.zeros(sizes.max_spans, model.config.vocab_size, device=sizes.device), model.ops.sample

    def record_and_sample(logits, *rest):
        recorded[: len(logits)].copy_(logits)
        return sample(logits, *rest)

    model.ops = replace(model.ops, sample=record_and_sample)
    return recorded


def greedy_span(sizes, tokens, start, end, pages):
    """A span that names only the state pages that it may touch. Each has the number of the KV page at its index."""
    span = Span(tokens[start:end], start, pages, SamplingParams(1))
    last = (end - 1) // sizes.page_size
    for _, retention, _ in sizes.state_groups:
        first = retention.first(start)
        if retention.window:
            table = np.full_like(pages, ABSENT)
            table[first : last + 1] = pages[first : last + 1]
            span.window_pages += (table,)
        else:
            span.states = StateSpan(int(pages[first]) if start else ABSENT, [(end, int(pages[last]))])
    return span


def executor_for(model, memory, sizes):
    return make_executor(ModelRunner(model, None, memory, sizes))


def logits_by_step(folder, dtype, sequences, steps, **settings):
    """Runs `steps`, each a list of (sequence, start, end), and returns the logits at the end of every span."""
    model, memory, sizes = load(folder, dtype=dtype, **settings)
    seen = record_logits(model, sizes)
    executor = executor_for(model, memory, sizes)
    pages = np.random.default_rng(0).permutation(sizes.pages).astype(np.int32).reshape(len(sequences), -1)

    logits = []
    for step in steps:
        plan = [greedy_span(sizes, sequences[n], start, end, pages[n]) for n, start, end in step]
        tokens = executor.launch(plan).result().tokens
        logits.append(seen[: len(plan)].clone())
        assert tokens == logits[-1].argmax(1).tolist()
    return torch.cat(logits).cpu()


@torch.inference_mode()
def reference_logits(model, sequences, steps):
    whole = [model(torch.tensor([tokens], device=model.device)).logits[0] for tokens in sequences]
    return torch.stack([whole[n][end - 1] for step in steps for n, _, end in step]).float().cpu()


def assert_logits_equal(model, folder, steps=STEPS, **settings):
    ours = logits_by_step(folder, "float32", SEQUENCES, steps, **settings)
    torch.testing.assert_close(ours, reference_logits(model, SEQUENCES, steps), atol=3e-4, rtol=0)


def errors(logits, exact):
    """Relative, in the L2 norm of each row."""
    return (logits - exact).norm(dim=1) / exact.norm(dim=1)


def assert_bfloat16_is_as_close_as_transformers(model, folder):
    sequences, steps = steps_of_every_kind()
    ours, theirs = logits_by_step(folder, "bfloat16", sequences, steps), reference_logits(model, sequences, steps)
    exact = reference_logits(model.float(), sequences, steps)
    our_error, their_error = errors(ours, exact), errors(theirs, exact)
    print(f"worst errors: ours {our_error.max():.4f}, transformers' {their_error.max():.4f}")
    assert our_error.max() <= 0.04
    assert our_error.mean() <= 1.1 * their_error.mean()


def four_layers_of_the_8b(family, folder):
    shape = {name: value for name, value in SHAPES["llama-8b"].items() if name not in ("model_type", "dtype")}
    with torch.device("cuda"):
        model = random_model(family, **shape | {"num_hidden_layers": 4, "initializer_range": 0.02})
    for parameter in model.parameters():  # the rotary frequencies stay in float32, as they do in a loaded model
        parameter.data = parameter.data.bfloat16()
    model.save_pretrained(folder)
    return model


def steps_of_every_kind():
    """Two sequences, and steps that take them through CUDA graphs and eager launches, paged and cuDNN attention."""
    steps = [[(0, 0, 2100), (1, 0, 1)], [(0, 2100, 3000)], [(0, 3000, 3001), (1, 1, 150)], [(1, 150, 500)]]
    return [fresh_prompt(3002), fresh_prompt(502)], [*steps, [(0, 3001, 3002), (1, 500, 501)], [(1, 501, 502)]]
