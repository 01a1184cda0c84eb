"""Nodes of several ranks, on a model with two KV heads."""

import os
import signal

import psutil
import pytest

from tests.support import models
from tests.support.answers import assert_same
from tests.support.cluster import cluster, eventually, generate_body
from tests.support.models import fresh_prompt, greedy

HEAD_PAGE_BYTES = 16 * 12 * 2 * 16 * 4  # tokens, layers, key and value, head size, float32


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Its vocabulary and MLP do not divide by the ranks, its layers come in bands, and it has every bias."""
    shape = {"vocab_size": 603, "intermediate_size": 98, "num_hidden_layers": 12, "initializer_range": 0.15}
    model = models.random_model(attention_bias=True, mlp_bias=True, **shape)
    return model, models.save(model, tmp_path_factory.mktemp("uneven"))


@pytest.mark.parametrize(
    ("prefill_tp", "decode_tp"),
    [(4, 2), *(pytest.param(*sizes, marks=pytest.mark.long) for sizes in [(1, 2), (2, 1), (2, 4)])],
)
def test_answers_equal_transformers_at_any_two_sizes(uneven, prefill_tp, decode_tp):
    model, folder = uneven
    prompts = [fresh_prompt(length) for length in (1, 16, 17, 100)]
    flags = {"prefill_tp": prefill_tp, "decode_tp": decode_tp, "tp_backend": "gloo", "kv_checksum": True}
    with cluster(folder, step_tokens=40, **flags) as client:
        expected = [greedy(model, prompt, 12) for prompt in prompts]
        assert client.generate_at_once(prompts, 12) == expected
        moved = (1 + 1 + 2 + 7) * max(2, decode_tp) * HEAD_PAGE_BYTES  # each copy of a head is sent
        assert client.total("kv_bytes_sent") == client.total("kv_bytes_received") == moved
        assert client.generate_at_once(prompts, 12) == expected  # from the caches

        client.assert_clean()
        client.assert_no_fallback()
        assert [len(client.pids[node]) for node in ("prefill-0", "decode-0")] == [prefill_tp, decode_tp]
        client.up.process.terminate()
        assert client.up.process.wait(60) == 0
        assert not any(word in client.up.output() for word in ("Traceback", "has gone"))


@pytest.fixture(scope="module")
def two_ranks(tiny):
    with cluster(tiny, prefill_tp=2, decode_tp=2, tp_backend="gloo") as client:
        yield client


def test_penalties_grammars_and_logprobs_give_the_same_answer_on_several_ranks(two_ranks, colocated):
    options = {
        "n": 3,
        "temperature": 1.0,
        "seed": 1,
        "repetition_penalty": 1.5,
        "regex": "[a-z ]+",
        "ignore_eos": False,
    }
    body = generate_body(fresh_prompt(50), 10, **options)
    body |= {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2, "return_hidden_states": True}
    assert_same(two_ranks.post("/generate", body), colocated.post("/generate", body))
    two_ranks.assert_clean()
    two_ranks.assert_no_fallback()


def test_a_dead_rank_ends_its_whole_node_which_starts_again(two_ranks, reference):
    first, second = two_ranks.pids["decode-0"]
    os.kill(second, signal.SIGKILL)
    eventually(lambda: not psutil.pid_exists(first))
    eventually(lambda: "rank 1 was killed by signal 9" in two_ranks.up.output())
    two_ranks.await_successor("decode-0")
    assert two_ranks.generate(prompt := fresh_prompt(20), 5)["output_ids"] == greedy(reference, prompt, 5)
