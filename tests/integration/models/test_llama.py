"""Our logits against those of `transformers`, through the runner that a node uses."""

import pytest

from kvrelay.bench.shapes import SHAPES
from kvrelay.protocol.errors import CheckpointError
from tests.support.engine import (
    assert_bfloat16_is_as_close_as_transformers,
    assert_logits_equal,
    four_layers_of_the_8b,
    logits_by_step,
)
from tests.support.in_process_nodes import assert_equals_transformers
from tests.support.models import random_model, save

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
    "mistral": {"family": "mistral", "sliding_window": 24},
    "granite": {
        "family": "granite",
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.1,
        "logits_scaling": 2.0,
    },
    "qwen2-in-bands-of-two": {"family": "qwen2", "num_hidden_layers": 12, "initializer_range": 0.1},
    "qwen3": {"family": "qwen3", "head_dim": 32},
}


@pytest.mark.parametrize("options", FAMILIES.values(), ids=FAMILIES)
def test_float32_logits_equal_transformers(options, tmp_path):
    model = random_model(**options)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    assert_logits_equal(model, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_bfloat16_logits_are_as_close_to_float32_as_those_of_transformers(family, tmp_path):
    assert_bfloat16_is_as_close_as_transformers(four_layers_of_the_8b(family, tmp_path), tmp_path)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"num_hidden_layers": 3}, "lack model.layers.2"), ({"intermediate_size": 128}, r"gate_proj.*\(96, 64\)")],
)
def test_weights_that_do_not_fit_the_config_are_named(change, complaint, tmp_path):
    random_model().save_pretrained(tmp_path)
    random_model(**change).config.save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=complaint):
        logits_by_step(tmp_path, "float32", [], [])


def test_a_torn_weight_file_is_named(tmp_path):
    random_model().save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(CheckpointError, match=r"cannot read .*model\.safetensors"):
        logits_by_step(tmp_path, "float32", [], [])


@pytest.mark.parametrize("options", FAMILIES.values(), ids=FAMILIES)
def test_answers_equal_transformers_across_a_hand_off(options, tmp_path):
    model = random_model(**options)
    assert_equals_transformers(model, save(model, tmp_path))
