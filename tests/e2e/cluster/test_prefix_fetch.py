"""Conversations on clusters of real processes: each backend carries KV from the decode node to the prefill node."""

from contextlib import nullcontext

import pytest
import torch

from tests.support.cluster import cluster
from tests.support.families import GEMMA_FAMILIES, GRANITE_HYBRID, random_gemma, random_hybrid
from tests.support.hosts import private_network
from tests.support.models import fresh_prompt, greedy, random_model, save

ANSWER, REPLY, TURNS = 33, 15, 3  # all of an answer but its last token fills whole pages
MODELS = {
    "plain": random_model,
    "window": lambda: random_gemma(**GEMMA_FAMILIES["gemma3"]),
    "recurrent": lambda: random_hybrid(**GRANITE_HYBRID),
}


def converse(client):
    """Returns each turn's prompt and answer, after checking that the prefill node has computed no KV twice."""
    prompt, turns, before = fresh_prompt(48), [], client.total("prompt_tokens_computed")
    for _ in range(TURNS):
        turns.append((prompt, client.generate(prompt, ANSWER)["output_ids"]))
        prompt = prompt + turns[-1][1] + fresh_prompt(REPLY)
    client.assert_clean()
    client.assert_no_fallback()
    assert client.total("prompt_tokens_computed") - before == 48 + (TURNS - 1) * (1 + REPLY)
    return turns


@pytest.mark.long
@pytest.mark.parametrize(
    ("transfer", "protocol", "kind", "prefill_tp", "decode_tp"),
    [
        ("local", "ipc", "window", 2, 1),
        ("mooncake", "tcp", "recurrent", 1, 2),
        ("nixl", "tcp", "window", 1, 2),
        ("nixl", "ipc", "plain", 2, 1),
    ],
)
def test_no_kv_is_computed_twice(tmp_path, transfer, protocol, kind, prefill_tp, decode_tp):
    model = MODELS[kind]()
    flags = {"transfer": transfer, "transfer_protocol": protocol, "prefill_tp": prefill_tp, "decode_tp": decode_tp}
    with (
        nullcontext() if transfer == "local" else private_network(),
        cluster(save(model, tmp_path), kv_checksum=True, **flags) as client,
    ):
        for prompt, answer in converse(client):
            assert answer == greedy(model, prompt, ANSWER)


@pytest.mark.long
def test_fetches_can_be_turned_off(tiny):
    with cluster(tiny, no_kv_fetch=True) as client:
        prompt = fresh_prompt(48)
        prompt += client.generate(prompt, ANSWER)["output_ids"]
        assert client.generate(prompt, 1)["meta_info"]["cached_tokens"] == 48


@pytest.mark.gpu
@pytest.mark.parametrize("decode_tp", [1, 2])
def test_cuda_ipc_carries_kv_back_also_after_a_release_of_memory(tmp_path, decode_tp):
    """The checksums show that the bytes are right. A release needs the decode node to unmap the prefill node's pool."""
    model = random_model(hidden_size=512, head_dim=128, initializer_range=0.04).bfloat16()
    flags = {"dtype": "bfloat16", "decode_tp": decode_tp, "tp_backend": "gloo", "step_tokens": 64, "max_sequences": 2}
    with cluster(save(model, tmp_path), kv_checksum=True, **flags) as client:
        turns = converse(client)
        client.post("/release_memory_occupation", {})
        client.post("/resume_memory_occupation", {})
        turns += converse(client)
        assert (client.total("fetched_tokens"), client.total("failed_fetches")) == (2 * (TURNS - 1) * (ANSWER - 1), 0)
    for prompt, answer in turns:
        with torch.inference_mode():
            logits = model.float()(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :]
        assert ((logits.amax(1) - logits[range(ANSWER), answer]) / logits.std(1)).max() <= 0.15
