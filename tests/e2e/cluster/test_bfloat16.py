"""In bfloat16 on a GPU, a split cluster's answer is checked against `transformers` in float32."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.cluster import cluster
from tests.support.models import fresh_prompt, random_model, save

pytestmark = pytest.mark.gpu

TOLERANCE = 0.15  # how far a chosen token's logit may lie below the best, in standard deviations of the logits


@pytest.mark.parametrize(("width", "decode_tp"), [(1, 1), (4, 2)], ids=["narrow", "wide-enough-for-our-gemms"])
def test_the_split_answer_is_the_references_within_the_tolerance(width, decode_tp, tmp_path):
    shape = {"hidden_size": 1024 * width, "intermediate_size": 2048 * width, "num_attention_heads": 8 * width}
    shape |= {"num_hidden_layers": 4, "max_position_embeddings": 8192, "initializer_range": 0.04 / width**0.5}
    with torch.device("cuda"):
        save(random_model(**shape).bfloat16(), tmp_path)
    reference = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).cuda()
    # Graphs and single launches, paged and cuDNN attention, one chunk and several.
    prompts = [fresh_prompt(length) for length in (1, 16, 17, 100, 700, 2048, 2500, 5000)]

    ranks = {"decode_tp": decode_tp, "tp_backend": "gloo"}
    with cluster(tmp_path, dtype="bfloat16", kv_tokens=16384, step_tokens=4096, **ranks) as split:
        answers = split.generate_at_once(prompts, 48) + split.generate_at_once(prompts, 48)  # cold, then warm
        split.assert_clean()
        split.assert_no_fallback()
        decode = split.nodes()["decode-0"]
    assert decode["kv_bytes_received"] >= sum(map(len, prompts)) * 4 * 2 * 2 * 128 * 2

    shortfalls = []
    for prompt, answer in zip(prompts * 2, answers, strict=True):
        with torch.inference_mode():
            logits = reference(torch.tensor([prompt + answer[:-1]]).cuda()).logits[0, len(prompt) - 1 :]
        shortfalls += ((logits.max(1).values - logits[range(48), answer]) / logits.std(1)).tolist()
    print(f"worst shortfall {max(shortfalls):.3f}; {shortfalls.count(0)} of {len(shortfalls)} tokens are the best")
    assert max(shortfalls) <= TOLERANCE
