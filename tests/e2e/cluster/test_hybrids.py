"""Recurrent states between real nodes of any two sizes, on every backend. Mooncake needs a network of its own."""

import pytest

from tests.support.cluster import cluster
from tests.support.families import (
    BAMBA,
    GRANITE_HYBRID,
    NEMOTRON_3_LATENT,
    QWEN3_5,
    QWEN3_NEXT,
    QWEN4_NGRAMS,
    random_hybrid,
)
from tests.support.hosts import private_network
from tests.support.models import fresh_prompt, greedy, save

BIASED = BAMBA | {"mamba_proj_bias": True}
GROUPED = GRANITE_HYBRID | {"mamba_n_groups": 2, "num_local_experts": 4}


@pytest.mark.parametrize(
    ("options", "prefill_tp", "decode_tp", "transfer"),
    [
        (BIASED, 1, 2, "local"),
        pytest.param(GROUPED, 4, 2, "local", marks=pytest.mark.long),
        pytest.param(GRANITE_HYBRID, 2, 1, "mooncake", marks=pytest.mark.long),
        pytest.param(BAMBA, 1, 2, "nixl", marks=pytest.mark.long),
        pytest.param(QWEN3_5, 2, 1, "local", marks=pytest.mark.long),
        pytest.param(QWEN3_NEXT, 2, 4, "local", marks=pytest.mark.long),  # two ranks share each key head
        pytest.param(QWEN4_NGRAMS, 1, 2, "local", marks=pytest.mark.long),
        pytest.param(NEMOTRON_3_LATENT, 2, 1, "local", marks=pytest.mark.long),
    ],
)
def test_answers_equal_transformers(options, prefill_tp, decode_tp, transfer, tmp_path):
    model, prompts = random_hybrid(**options), [fresh_prompt(length) for length in (1, 16, 100)]
    flags = {"prefill_tp": prefill_tp, "decode_tp": decode_tp, "tp_backend": "gloo", "transfer": transfer}
    with private_network(), cluster(save(model, tmp_path), step_tokens=40, kv_checksum=True, **flags) as client:
        expected = [greedy(model, prompt, 12) for prompt in prompts]
        assert client.generate_at_once(prompts, 12) == expected
        choices = client.generate(prompts[2], 12, n=2)
        assert [(each["output_ids"], each["meta_info"]["cached_tokens"]) for each in choices] == [(expected[2], 96)] * 2
        assert client.total("kv_bytes_sent") == client.total("kv_bytes_received") > 0
        client.assert_clean()
        client.assert_no_fallback()
