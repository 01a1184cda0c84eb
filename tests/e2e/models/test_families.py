"""Model families on real clusters, against `transformers`."""

from functools import partial

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.cluster import cluster
from tests.support.deepseek_relatives import RELATIVES, random_relative
from tests.support.families import (
    DEEPSEEK_MODELS,
    DEEPSEEK_PAGE_BYTES,
    GEMMA4_MODELS,
    GEMMA_FAMILIES,
    random_deepseek,
    random_gemma,
    random_gemma4,
    random_generic,
    random_gpt_oss,
)
from tests.support.models import fresh_prompt, greedy, save


@pytest.mark.parametrize(
    ("prefill_tp", "decode_tp"), [(2, 2), *(pytest.param(*sizes, marks=pytest.mark.long) for sizes in ((2, 1), (1, 2)))]
)
def test_each_decode_rank_gets_the_latents_once(prefill_tp, decode_tp, tmp_path):
    model = random_deepseek(**DEEPSEEK_MODELS["v3-biased-in-halves" if prefill_tp == decode_tp else "v2-lite"])
    prompts = [fresh_prompt(length) for length in (1, 16, 17, 100)]
    flags = {"prefill_tp": prefill_tp, "decode_tp": decode_tp, "tp_backend": "gloo", "kv_checksum": True}
    with cluster(save(model, tmp_path), step_tokens=40, **flags) as client:
        assert client.generate_at_once(prompts, 12) == [greedy(model, prompt, 12) for prompt in prompts]
        moved = (1 + 1 + 2 + 7) * decode_tp * DEEPSEEK_PAGE_BYTES
        assert client.total("kv_bytes_sent") == client.total("kv_bytes_received") == moved
        client.assert_clean()
        client.assert_no_fallback()


WITH_WINDOWS = {
    **{name: partial(random_gemma, **options) for name, options in GEMMA_FAMILIES.items()},
    **{name: partial(random_gemma4, **options) for name, options in GEMMA4_MODELS.items()},
    "gpt-oss": random_gpt_oss,
}


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "prefill_tp", "decode_tp"),
    [("gemma3", 2, 1), ("gemma2", 1, 2), ("26b", 2, 1), ("e2b", 1, 2), ("gpt-oss", 1, 2)],
)
def test_windows_equal_transformers_across_tensor_parallel_sizes(family, prefill_tp, decode_tp, tmp_path):
    assert_equal_across_sizes(WITH_WINDOWS[family](), prefill_tp, decode_tp, tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("family", RELATIVES)
def test_deepseeks_relatives_equal_transformers_across_tensor_parallel_sizes(family, tmp_path):
    """With one KV head, both of MiniMax's ranks hold the same keys, which its QK norm must not count twice."""
    model = random_relative(family, **{"num_key_value_heads": 1} if family == "minimax_m2" else {})
    assert_equal_across_sizes(model, *((2, 1) if family in ("deepseek_v32", "glm4_moe") else (1, 2)), tmp_path)


@pytest.mark.long
@pytest.mark.parametrize(("family", "prefill_tp", "decode_tp"), [("qwen2_moe", 2, 1), ("phi3", 1, 2)])
def test_the_transformers_backend_hands_off_across_tensor_parallel_sizes(family, prefill_tp, decode_tp, tmp_path):
    assert_equal_across_sizes(random_generic(family), prefill_tp, decode_tp, tmp_path)


def assert_equal_across_sizes(model, prefill_tp, decode_tp, tmp_path):
    prompts = [fresh_prompt(length) for length in (1, 17, 150)]
    flags = {"prefill_tp": prefill_tp, "decode_tp": decode_tp, "tp_backend": "gloo", "kv_checksum": True}
    with cluster(save(model, tmp_path), step_tokens=40, **flags) as client:
        assert client.generate_at_once(prompts, 30) == [greedy(model, prompt, 30) for prompt in prompts]
        client.assert_clean()
        client.assert_no_fallback()


@pytest.mark.long
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "EleutherAI/pythia-70m"])
def test_the_transformers_backend_serves_real_weights(name):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
    texts = ["The capital of France is", "One, two, three. " * 40]
    with cluster(name, step_tokens=100, kv_checksum=True) as client:
        assert client.generate_at_once(texts, 24) == [greedy(model, tokenizer.encode(text), 24) for text in texts]
        client.assert_clean()
        client.assert_no_fallback()
