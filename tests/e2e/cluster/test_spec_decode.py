"""A draft model between real nodes of different sizes."""

import pytest

from tests.support.adapters import random_adapter
from tests.support.answers import assert_same
from tests.support.cluster import cluster, eventually, generate_body
from tests.support.draft_heads import MTP, Eagle3
from tests.support.families import QWEN3_5, random_hybrid
from tests.support.models import blurred, fresh_prompt, greedy, random_model, save

pytestmark = pytest.mark.long

ONE_FULL_LAYER = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
SAMPLED = {"temperature": 1.0, "seed": 1, "n": 3, "repetition_penalty": 1.2}


@pytest.fixture(scope="module")
def model():
    return random_model(vocab_size=603)  # which does not divide by the ranks


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return save(model, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def plain(folder):
    with cluster(folder, prefill=0) as client:
        yield client


@pytest.fixture(scope="module")
def drafting(model, folder, tmp_path_factory):
    draft = save(blurred(model), tmp_path_factory.mktemp("draft"))
    flags = {"prefill_tp": 1, "decode_tp": 2, "tp_backend": "gloo", "transfer": "local", "kv_checksum": True}
    with cluster(folder, draft_model=draft, draft_fixed=True, step_tokens=40, **flags) as client:
        yield client
        client.assert_clean()
        client.assert_no_fallback()


def told(reply):
    """What a client makes of one choice."""
    meta = reply["meta_info"]
    kept = "finish_reason", "completion_tokens", "output_token_logprobs"
    return {"text": reply["text"], "output_ids": reply["output_ids"]} | {name: meta.get(name) for name in kept}


def test_answers_equal_transformers_and_each_rank_gets_the_drafts_kv(model, drafting):
    prompts = [fresh_prompt(length) for length in (1, 16, 17, 100)]
    expected = [greedy(model, prompt, 24) for prompt in prompts]
    assert drafting.generate_at_once(prompts, 24) == expected
    assert drafting.generate_at_once(prompts, 24) == expected  # from the caches
    assert drafting.total("kv_bytes_sent") == drafting.total("kv_bytes_received") > 0
    stats = eventually(lambda: (node := drafting.nodes()["decode-0"])["sequences"] == 0 and node["guesses"])
    assert stats["made"] / 8 < stats["accepted"] < stats["made"]


def test_a_head_drafts_with_the_embedding_and_the_lm_head_of_two_ranks(tmp_path):
    head, prompt = Eagle3(model := random_model(num_hidden_layers=3)), fresh_prompt(50)
    flags = head.save(save(model, tmp_path) / "head", head.config("speculators"))
    with cluster(tmp_path, decode_tp=2, tp_backend="gloo", transfer="local", kv_checksum=True, **flags) as client:
        noisy = client.post("/generate", generate_body(prompt, 30, temperature=100.0, seed=1))
        assert noisy["meta_info"]["spec_accept_length"] > 2  # by the noise that it shares with the target
        assert client.generate_at_once([prompt], 20) == [greedy(model, prompt, 20)]
        client.assert_no_fallback()


def test_mtp_drafts_with_an_adapter_and_after_a_release_of_memory_and_an_update(tmp_path):
    model, donor = random_hybrid(**QWEN3_5), random_hybrid(**QWEN3_5 | ONE_FULL_LAYER)
    updated, adapted = blurred(model), random_adapter(model, tmp_path / "adapter")
    for name, each in (("first", model), ("updated", updated)):
        flags = MTP(each, donor).add_to(save(each, tmp_path / name))

    def check(client, expected, **fields):
        prompt = fresh_prompt(40)
        noisy = client.post("/generate", generate_body(prompt, 30, temperature=100.0, seed=1) | fields)
        assert noisy["meta_info"]["spec_accept_length"] > 2
        answer = client.post("/generate", generate_body(prompt, 12) | fields)
        assert answer["output_ids"] == greedy(expected, prompt, 12)

    with cluster(tmp_path / "first", lora=f"a={tmp_path / 'adapter'}", weights_root=tmp_path, **flags) as client:
        check(client, adapted, lora_path="a")
        client.post("/release_memory_occupation", {})
        client.post("/resume_memory_occupation", {})
        check(client, model)
        client.post("/update_weights_from_disk", {"model_path": "updated"})
        check(client, updated)
        client.assert_clean()


@pytest.mark.parametrize(
    "options", [SAMPLED, SAMPLED | {"regex": "[a-z ]+", "ignore_eos": False}], ids=["free", "regex"]
)
def test_sampled_answers_are_unchanged(plain, drafting, options):
    body = generate_body(fresh_prompt(50), 20, **options) | {"return_logprob": True}
    assert_same(*([*map(told, client.post("/generate", body))] for client in (drafting, plain)))


def test_a_stop_string_cuts_accepted_draft_tokens_short(plain, drafting):
    prompt = fresh_prompt(30)
    text = plain.generate(prompt, 30)["text"]
    for start in range(4, len(text) - 3, 3):
        body = generate_body(prompt, 30, stop=[text[start : start + 3]]) | {"return_logprob": start % 2 == 0}
        expected = told(plain.post("/generate", body))
        assert_same(told(drafting.post("/generate", body)), expected)
        assert_same(told(drafting.stream("/generate", body)[-1]), expected)
