"""Our logits against those of `transformers`, through the runner that a node uses."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from kvrelay.bench.shapes import SHAPES
from kvrelay.checkpoint.config import read_config
from kvrelay.checkpoint.files import weight_files
from kvrelay.checkpoint.shard import Shard
from kvrelay.engine.kv_memory import KvMemory
from kvrelay.engine.layers.parallel import TensorGroup
from kvrelay.engine.load import load_model, make_runner
from kvrelay.engine.sizing import choose_sizes
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.messages import Sampling
from kvrelay.scheduler.step import Span
from kvrelay.settings import NodeSettings
from tests.support.models import fresh_prompt, random_model

LLAMA3_ROPE = SHAPES["llama-8b"]["rope_parameters"] | {"original_max_position_embeddings": 64}
FAMILIES = {
    "llama3": {"family": "llama", "rope_parameters": LLAMA3_ROPE},
    "llama-tied-biased-linear-rope": {
        "family": "llama",
        "tie_word_embeddings": True,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 10_000.0},
    },
    "mistral": {"family": "mistral", "sliding_window": 256},
    "qwen2-in-bands-of-two": {"family": "qwen2", "num_hidden_layers": 12, "initializer_range": 0.1},
    "qwen3": {"family": "qwen3", "head_dim": 32},
}


def logits_by_step(folder, dtype, sequences, steps):
    """Runs `steps`, each a list of (sequence, start, end), and returns the logits at the end of every span."""
    config = read_config(folder)
    sizes = choose_sizes(NodeSettings(dtype=dtype, kv_tokens=8192, max_sequences=4, step_tokens=4096), config, Shard())
    model = load_model(weight_files(folder), config, sizes, TensorGroup())
    seen, sample = torch.zeros(sizes.max_spans, config.vocab_size, device=sizes.device), model.ops.sample
    model.ops = replace(model.ops, sample=lambda x, table: (seen[: len(x)].copy_(x), sample(x, table))[1])
    memory = KvMemory.allocate(config, sizes, lambda n, device: torch.full((n,), 255, dtype=torch.uint8, device=device))
    runner = make_runner(model, memory, sizes)
    pages = np.random.default_rng(0).permutation(sizes.pages).astype(np.int32).reshape(len(sequences), -1)

    logits = []
    for step in steps:
        plan = [Span(sequences[n][start:end], start, pages[n], Sampling(1)) for n, start, end in step]
        tokens = runner.launch(plan).result()
        logits.append(seen[: len(plan)].clone())
        assert tokens == logits[-1].argmax(1).tolist()
    return torch.cat(logits).cpu()


@torch.inference_mode()
def reference_logits(model, sequences, steps):
    whole = [model(torch.tensor([tokens], device=model.device)).logits[0] for tokens in sequences]
    return torch.stack([whole[n][end - 1] for step in steps for n, _, end in step]).float().cpu()


@pytest.mark.parametrize("options", FAMILIES.values(), ids=FAMILIES)
def test_float32_logits_equal_transformers(options, tmp_path):
    model = random_model(**options)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    sequences = [fresh_prompt(200), fresh_prompt(40)]
    steps = [[(0, 0, 150)], [(1, 0, 31), (0, 150, 197)], [(0, 197, 198), (1, 31, 39)], [(1, 39, 40), (0, 198, 199)]]

    ours = logits_by_step(tmp_path, "float32", sequences, steps)
    torch.testing.assert_close(ours, reference_logits(model, sequences, steps), atol=3e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_bfloat16_logits_are_as_close_to_float32_as_those_of_transformers(family, tmp_path):
    """Four layers of the 8B shape. Errors are relative, in the L2 norm of each row of logits."""
    shape = {name: value for name, value in SHAPES["llama-8b"].items() if name not in ("model_type", "dtype")}
    with torch.device("cuda"):
        model = random_model(family, **shape | {"num_hidden_layers": 4, "initializer_range": 0.02})
    for parameter in model.parameters():  # the rotary frequencies stay in float32, as they do in a loaded model
        parameter.data = parameter.data.bfloat16()
    model.save_pretrained(tmp_path)
    sequences = [fresh_prompt(3002), fresh_prompt(302)]
    steps = [[(0, 0, 2100), (1, 0, 1)], [(0, 2100, 3000)], [(0, 3000, 3001), (1, 1, 300)]]
    steps += [[(0, 3001, 3002), (1, 300, 301)], [(1, 301, 302)]]

    ours, theirs = logits_by_step(tmp_path, "bfloat16", sequences, steps), reference_logits(model, sequences, steps)
    exact = reference_logits(model.float(), sequences, steps)
    our_error, their_error = (((x - exact).norm(dim=1) / exact.norm(dim=1)) for x in (ours, theirs))
    print(f"worst errors: ours {our_error.max():.4f}, transformers' {their_error.max():.4f}")
    assert our_error.max() <= 0.04
    assert our_error.mean() <= 1.1 * their_error.mean()


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"num_hidden_layers": 3}, "lack model.layers.2"), ({"intermediate_size": 128}, r"gate_proj.*\(96, 64\)")],
)
def test_weights_that_do_not_fit_the_config_are_named(change, complaint, tmp_path):
    random_model().save_pretrained(tmp_path)
    random_model(**change).config.save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=complaint):
        logits_by_step(tmp_path, "float32", [], [])


def test_a_torn_weight_file_is_named(tmp_path):
    random_model().save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(StartupError, match=r"cannot read .*model\.safetensors"):
        logits_by_step(tmp_path, "float32", [], [])
