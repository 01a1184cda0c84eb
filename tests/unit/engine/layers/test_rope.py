"""RoPE with YaRN scaling, against `transformers`."""

import pytest
import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from kvrelay.checkpoint.families import read_fields
from kvrelay.engine.layers.rope import make_cos_sin_cache
from tests.support.engine import logits_by_step, reference_logits
from tests.support.models import fresh_prompt, random_model

QWEN = {
    "model_type": "qwen2",
    "vocab_size": 100,
    "hidden_size": 256,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 32_768,
    "rope_theta": 1e6,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}


@pytest.mark.parametrize(
    "rope",
    [
        YARN,
        {"rope_type": "yarn", "factor": 2.0},
        YARN | {"attention_factor": 0.8, "beta_fast": 16.0, "beta_slow": 2.0, "truncate": False},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.707, "beta_fast": None},
        YARN | {"mscale": 0.5},
    ],
)
def test_yarn_frequencies_equal_transformers(rope):
    saved = QWEN | {"rope_scaling": rope}
    ours = make_cos_sin_cache(read_fields(saved).rope, 128, 2)
    frequencies, amplitude = ROPE_INIT_FUNCTIONS["yarn"](AutoConfig.for_model(**saved | {"rope_scaling": dict(rope)}))
    expected = amplitude * torch.stack([frequencies.cos(), frequencies.sin()])
    torch.testing.assert_close(ours[1], expected, rtol=1e-6, atol=0)


def test_yarn_lengthens_the_context():
    assert read_fields(QWEN | {"rope_scaling": YARN}).max_position_embeddings == 131_072


@pytest.mark.parametrize("name", ["factor", "beta_slow", "original_max_position_embeddings"])
def test_a_zero_is_refused_by_name(name):
    with pytest.raises(ValueError, match=name):
        read_fields(QWEN | {"rope_scaling": YARN | {name: 0}})


def test_qwen_with_yarn_equals_transformers(tmp_path):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 64}
    model = random_model("qwen3", head_dim=32, rope_parameters=rope)
    model.save_pretrained(tmp_path)
    sequences, steps = [fresh_prompt(200)], [[(0, 0, 199)], [(0, 199, 200)]]
    ours = logits_by_step(tmp_path, "float32", sequences, steps)
    torch.testing.assert_close(ours, reference_logits(model, sequences, steps), atol=3e-4, rtol=0)
