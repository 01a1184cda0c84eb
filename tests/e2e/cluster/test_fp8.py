"""FP8 weights and KV across a hand-off, and the KV scales across updates and restarts."""

import os
import signal

import pytest
import torch

from tests.support.cluster import cluster, eventually
from tests.support.engine import logits_by_step
from tests.support.fp8 import rescaled
from tests.support.models import fresh_prompt, random_model, save
from tests.support.quantized import change_tensors
from tests.support.versions import push

FP8 = {"quantization": "fp8", "kv_dtype": "fp8"}
PAGE_BYTES = 16 * 2 * 2 * 2 * 16  # tokens, layers, key and value, KV heads, head size


def test_the_split_answer_is_that_of_one_engine_and_a_value_travels_as_one_byte(tiny):
    prompt = list(range(3, 73))
    with cluster(tiny, kv_checksum=True, **FP8) as split:
        answer = split.generate(prompt, 20)["output_ids"]
        split.assert_no_fallback()
        decode = split.nodes()["decode-0"]
    assert decode["kv_bytes_received"] == 5 * PAGE_BYTES
    assert decode["fingerprint"]["kv_dtype"] == "float32 with fp8 weights and KV"

    steps = [[(0, 0, 70)]] + [[(0, end - 1, end)] for end in range(71, 90)]
    assert answer == logits_by_step(tiny, "float32", [prompt + answer], steps, **FP8).argmax(1).tolist()


def kv_scales(client):
    """The digest that all nodes share."""
    [digest] = {node["kv_scales"] for node in client.nodes().values()}
    return digest


def assert_answers_as(client, folder):
    prompt, sent = fresh_prompt(40), client.total("kv_bytes_sent")
    answer = client.generate(prompt, 8)["output_ids"]
    steps = [[(0, 0, 40)]] + [[(0, end - 1, end)] for end in range(41, 48)]
    assert answer == logits_by_step(folder, "float32", [prompt + answer], steps, kv_dtype="fp8").argmax(1).tolist()
    eventually(lambda: client.total("kv_bytes_sent") > sent)


@pytest.mark.long
def test_kv_scales_follow_updates_rollbacks_and_copies_between_nodes_of_unequal_size(tmp_path):
    model = random_model()
    large, larger = rescaled(model, 100, 1000), rescaled(model, 100, 30_000)
    save(large, first := tmp_path / "large"), save(larger, second := tmp_path / "larger")
    for folder in (first, second):
        change_tensors(folder, {"model.layers.0.self_attn.k_scale": torch.tensor([2.5, 3.5])})
    values = {name: tensor for name, tensor in larger.state_dict().items() if "v_proj" in name or "o_proj" in name}

    with cluster(first, kv_dtype="fp8", prefill_tp=2) as client:
        initial = kv_scales(client)
        assert initial
        assert_answers_as(client, first)

        update = {"update_id": client.post("/begin_weight_update", {})["update_id"]}
        assert push(client, larger.state_dict(), **update)[0] == 200
        client.post("/end_weight_update", update | {"abandon": True})
        eventually(lambda: {node["state"] for node in client.nodes().values()} == {"ready"})
        assert kv_scales(client) == initial
        assert_answers_as(client, first)

        assert push(client, values)[0] == 200
        updated = kv_scales(client)
        assert updated != initial
        assert_answers_as(client, second)

        os.kill(client.pids["decode-0"][0], signal.SIGKILL)  # its successor gets the weights from the prefill node
        client.await_successor("decode-0")
        assert kv_scales(client) == updated
        assert_answers_as(client, second)

        for folder, digest in ((first, initial), (second, updated)):
            client.post("/update_weights_from_disk", {"model_path": str(folder)})
            assert kv_scales(client) == digest
