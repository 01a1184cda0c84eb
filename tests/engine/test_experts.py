"""The families with experts, against `transformers`."""

import pytest
import torch

from tests.support.engine import logits_by_step, reference_logits
from tests.support.models import fresh_prompt, random_model, save
from tests.support.relay import assert_equals_transformers

QWEN = {"family": "qwen3_moe", "head_dim": 32, "num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
FAMILIES = {
    "mixtral": {"family": "mixtral"},
    "qwen3": QWEN | {"norm_topk_prob": True},
    "qwen3-partly-dense": QWEN | {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "granite": {
        "family": "granitemoe",
        "num_experts_per_tok": 4,
        "tie_word_embeddings": True,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.25,
        "logits_scaling": 2.0,
    },
}


@pytest.mark.parametrize("options", FAMILIES.values(), ids=FAMILIES)
def test_float32_logits_equal_transformers(options, tmp_path):
    model = random_model(**options)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    sequences = [fresh_prompt(200), fresh_prompt(40)]
    steps = [[(0, 0, 150)], [(1, 0, 31), (0, 150, 197)], [(0, 197, 198), (1, 31, 39)], [(1, 39, 40), (0, 198, 199)]]

    ours = logits_by_step(tmp_path, "float32", sequences, steps)
    torch.testing.assert_close(ours, reference_logits(model, sequences, steps), atol=3e-4, rtol=0)


@pytest.mark.parametrize("family", ["mixtral", "qwen3", "granite"])
def test_answers_equal_transformers_across_a_hand_off(family, tmp_path):
    model = random_model(**FAMILIES[family])
    assert_equals_transformers(model, save(model, tmp_path))
