"""Embeddings and classes, against `transformers`."""

import json

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.support.cluster import cluster
from tests.support.models import fresh_prompt, greedy, random_model, save

openai = pytest.importorskip("openai")


@torch.inference_mode()
def embedding(model, ids, pool=lambda states: states[-1], dimensions=None):
    vector = pool(model(torch.tensor([ids])).last_hidden_state[0])[:dimensions]
    return pytest.approx((vector / vector.norm()).tolist(), abs=1e-4)


def refusal(client, path, body):
    status, reply = client.call(path, body)
    assert (status, "message" in reply) == (400, not path.startswith("/v1")), reply
    return reply.get("message") or reply["error"]["message"]


@pytest.mark.parametrize(
    "options", [{}, {"encoding_format": "float"}, {"dimensions": 16}]
)  # the client asks for base64
def test_a_generation_model_embeds_every_form_of_input(colocated, tiny, reference, options):
    texts, tokenizer = ["a cab", "é🙂 " * 20], AutoTokenizer.from_pretrained(tiny)
    ids = [tokenizer.encode(text) for text in texts]
    with openai.OpenAI(base_url=f"{colocated.url}/v1", api_key="unused", max_retries=0) as client:
        for given, prompts in ((texts, ids), (ids, ids), (texts[0], ids[:1]), (ids[0], ids[:1])):
            reply = client.embeddings.create(model="default", input=given, **options)
            expected = [embedding(reference.model, each, dimensions=options.get("dimensions")) for each in prompts]
            assert [(each.index, each.embedding) for each in reply.data] == list(enumerate(expected))
            assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, prompts))


def test_one_node_takes_the_largest_batch_that_openai_does(colocated, reference):
    prompts = [fresh_prompt(3) for _ in range(8)]
    reply = colocated.post("/v1/embeddings", {"input": prompts * 256})
    assert [each["embedding"] for each in reply["data"]] == [embedding(reference.model, each) for each in prompts] * 256


def test_encode_has_sglangs_shapes(colocated, reference):
    prompts = [fresh_prompt(50), fresh_prompt(1)]
    batch = colocated.post("/encode", {"input_ids": prompts, "rid": "r"})
    assert [each["embedding"] for each in batch] == [embedding(reference.model, each) for each in prompts]
    assert [(each["meta_info"]["id"], each["meta_info"]["prompt_tokens"]) for each in batch] == [
        ("r_0", 50),
        ("r_1", 1),
    ]
    _, again = colocated.call("/encode", {"input_ids": prompts[0]}, method="PUT")
    assert (again["embedding"], again["meta_info"]["cached_tokens"]) == (embedding(reference.model, prompts[0]), 48)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/embeddings", {"input": ""}, "empty"),
        ("/v1/embeddings", {"input": []}, "empty"),
        ("/v1/embeddings", {"input": {"text": "a"}}, "`input`"),
        ("/v1/embeddings", {"input": "a", "dimensions": 65}, "`dimensions` can be at most 64"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("/encode", {}, "`text` and `input_ids`"),
        ("/encode", {"text": ["a"], "rid": ["a", "b"]}, "rid"),
        ("/classify", {"text": "a"}, "no classification head"),
    ],
)
def test_bad_input_is_named_in_the_routes_format(split, path, body, cause):
    assert cause in refusal(split, path, body)


def test_a_bare_model_pools_as_its_folder_says_and_needs_no_tokenizer(reference, tmp_path):
    reference.model.save_pretrained(tmp_path)
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_mean_tokens": True}))
    prompts = [fresh_prompt(100), fresh_prompt(1)]
    expected = [embedding(reference.model, each, lambda states: states.mean(0)) for each in prompts]
    with cluster(tmp_path, step_tokens=40, prefill=0, skip_tokenizer_init=True) as client:
        for _ in range(2):  # the second time, the prompts are in the cache
            assert [each["embedding"] for each in client.post("/v1/embeddings", {"input": prompts})["data"]] == expected
        assert "cannot generate" in refusal(client, "/generate", {"input_ids": [1]})
        assert client.status("/health_generate") == 200
        client.assert_clean()


def test_a_classifier_gives_the_logits_of_transformers(tmp_path):
    body = random_model(num_labels=3).model
    model = AutoModelForSequenceClassification.from_config(body.config, dtype=torch.float32).eval()
    model.model = body
    prompts = [fresh_prompt(100), fresh_prompt(1)]
    expected = [pytest.approx(model(torch.tensor([each])).logits[0].tolist(), abs=1e-3) for each in prompts]
    with cluster(save(model, tmp_path), step_tokens=40, prefill=0) as client:
        for path in ("/classify", "/encode"):
            assert [each["embedding"] for each in client.post(path, {"input_ids": prompts})] == expected
        assert client.post("/v1/embeddings", {"input": prompts[0]})["data"][0]["embedding"] == embedding(
            body, prompts[0]
        )
        scoring = {"prompt": [1, 2], "echo": True, "logprobs": 0, "max_tokens": 0}
        assert "cannot generate or score" in refusal(client, "/v1/completions", scoring)
        client.assert_clean()


@pytest.mark.long
def test_a_split_cluster_generates_and_embeds_from_a_folder_without_a_tokenizer(reference, tmp_path):
    reference.save_pretrained(tmp_path)
    with cluster(tmp_path, skip_tokenizer_init=True) as client:
        reply = client.generate(prompt := fresh_prompt(40), 10)
        assert (reply["output_ids"], "text" in reply) == (greedy(reference, prompt, 10), False)
        client.assert_no_fallback()
        received, reply = client.total("kv_bytes_received"), client.post("/encode", {"input_ids": prompt[::-1]})
        assert reply["embedding"] == embedding(reference.model, prompt[::-1])
        assert client.total("kv_bytes_received") == received
