"""`/v1/score` and `/v1/rerank` on real nodes, against the methods of sentence-transformers."""

import json

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from kvrelay.router.tokenizer import Tokenizer
from tests.support.chat import write_framing_tokenizer
from tests.support.embedders import PROMPTED, write_embedder
from tests.support.in_process_router import InProcessRouter
from tests.support.models import change_config, random_model, save
from tests.support.router_harness import RouterHarness

QUERY, DOCUMENTS = "a red cab", ["cabs are red", "é" * 30, "no", "a bus"]
SCORE = {"queries": QUERY, "documents": DOCUMENTS}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<eos>{% endfor %}"
    "{{ instruction }}{% if add_generation_prompt %}answer:{% endif %}"
)


def write_reranker(folder, model=(), transformer=(), logit_score=None):
    modules = [{"type": "sentence_transformers.base.modules.transformer.Transformer", "path": ""}]
    files = {"config_sentence_transformers.json": dict(model), "sentence_bert_config.json": dict(transformer)}
    if logit_score:
        modules.append({"type": "sentence_transformers.cross_encoder.modules.logit_score.LogitScore", "path": "1"})
        files["1/config.json"] = logit_score
        (folder / "1").mkdir()
    for name, content in (files | {"modules.json": modules}).items():
        (folder / name).write_text(json.dumps(content))


def classifier_in(folder, labels=1):
    body = random_model(num_labels=labels).model
    model = AutoModelForSequenceClassification.from_config(body.config, dtype=torch.float32).eval()
    model.model = body
    return model, write_framing_tokenizer(save(model, folder))


def scores(router, path="/v1/score", **fields):
    data = router.post(path, SCORE | fields)["data"]
    assert [each["index"] for each in data] == [*range(len(data))]
    return pytest.approx([each["score"] for each in data], abs=2e-4)


@torch.inference_mode()
def logits_of(model, ids):
    return model(torch.tensor([ids])).logits[0]


def test_an_embedding_model_scores_by_cosine(start_router, tmp_path):
    model = random_model()
    tokenizer = write_framing_tokenizer(write_embedder(save(model, tmp_path), model=PROMPTED))
    router = start_router(InProcessRouter(tmp_path))

    @torch.inference_mode()
    def cosine(*texts, **options):
        states = (model.model(**tokenizer(f"ask: {each}", return_tensors="pt", **options))[0] for each in texts)
        return float(torch.cosine_similarity(*(each.mean(1) for each in states)))

    expected = [cosine(QUERY, each) for each in DOCUMENTS]
    assert scores(router) == expected == scores(router, "/score")
    for first, second in ("text_1", "text_2"), ("data_1", "data_2"), ("queries", "items"):
        pairs = {"queries": None, "documents": None, first: DOCUMENTS[:2], second: DOCUMENTS[2:]}
        assert scores(router, **pairs) == [*map(cosine, DOCUMENTS[:2], DOCUMENTS[2:])]
    assert scores(router, truncate_prompt_tokens=9) == [
        cosine(QUERY, each, truncation=True, max_length=9) for each in DOCUMENTS
    ]
    assert (
        router.post("/v1/embeddings", {"input": "a" * 9000, "truncate_prompt_tokens": 7})["usage"]["total_tokens"] == 7
    )

    best = sorted(range(4), key=lambda index: -expected[index])
    for path in "/rerank", "/v1/rerank", "/v2/rerank":
        reply = router.post(path, {"model": "tiny", "query": QUERY, "documents": DOCUMENTS, "top_n": 3})
        assert reply["results"] == [
            {"index": at, "document": {"text": DOCUMENTS[at]}, "relevance_score": pytest.approx(expected[at], abs=2e-4)}
            for at in best[:3]
        ]
    assert reply["usage"]["total_tokens"] == sum(len(tokenizer.encode(f"ask: {each}")) for each in (QUERY, *DOCUMENTS))
    reply = router.post("/v1/rerank", {"query": QUERY, "documents": DOCUMENTS, "return_documents": False})
    assert [(each["index"], "document" in each) for each in reply["results"]] == [(at, False) for at in best]

    for cause, fields in [
        ("2 queries for 4 documents", {"queries": ["a", "b"]}),
        ("documents", {"documents": []}),
        ("documents", {"documents": [{"content": []}]}),
        ("`text_2`", {"documents": None, "text_2": ["a"] * 2049}),
        ("`instruction`", {"instruction": "a"}),
        ("`max_tokens_per_doc`", {"max_tokens_per_doc": 10**9}),
        ("`label_token_ids`", {"label_token_ids": [1]}),
        ("`top_k`", {"top_k": 1}),
        ("prompt is too long", {"documents": "\1" * 3000}),
    ]:
        assert cause in router.refusal("/v1/score", SCORE | fields)


def test_documents_that_a_reply_repeats_count_against_the_budget_for_bodies(start_router, tmp_path):
    classifier_in(tmp_path)
    router = start_router(RouterHarness(Tokenizer(tmp_path)))
    router.node.mode = "hold"
    with router.sent("/v1/rerank", {"query": "a", "documents": ["b" * 10**5], "max_tokens_per_doc": 1}):
        router.node.rooms(1)
        assert router.admission.body_reader.held_bytes == 10**5


def test_a_classifier_reads_each_pair_together(start_router, tmp_path):
    model, tokenizer = classifier_in(tmp_path)
    write_reranker(tmp_path, transformer={"max_seq_length": 80})
    router = start_router(InProcessRouter(tmp_path))

    def logits(query=QUERY, documents=DOCUMENTS, **options):
        return torch.cat([logits_of(model, tokenizer(query, each, **options).input_ids) for each in documents])

    assert scores(router) == logits().sigmoid().tolist()
    assert scores(router, use_activation=False) == logits().tolist()

    def start_of(text, tokens):
        return tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)[:tokens]).rstrip("\ufffd")

    shortened = logits(start_of(QUERY, 2), [start_of(each, 3) for each in DOCUMENTS]).sigmoid().tolist()
    assert scores(router, max_tokens_per_query=2, max_tokens_per_doc=3) == shortened
    long = ["b" * 9000]
    assert "`max_seq_length`" in router.refusal("/v1/score", SCORE | {"documents": "b" * 99})
    truncated = logits(documents=long, truncation=True, max_length=80).sigmoid().tolist()
    assert scores(router, documents=long, truncate_prompt_tokens=-1) == truncated
    assert "characters" in router.refusal("/v1/score", {"queries": "a" * 2**15, "documents": ["a"] * 2048})


def test_a_language_model_scores_by_its_answer_to_the_chat_template(start_router, tmp_path):
    model = random_model()
    tokenizer = write_framing_tokenizer(save(model, tmp_path))
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    transformer = {
        "modality_config": {"message": {}},
        "processing_kwargs": {"chat_template": {"add_generation_prompt": True}},
    }
    saved = PROMPTED | {"activation_fn": "torch.nn.modules.linear.Identity"}
    write_reranker(tmp_path, saved, transformer, {"true_token_id": 5, "false_token_id": 9})
    router = start_router(InProcessRouter(tmp_path))

    def log_odds(document, instruction="", keep=None):
        ids = tokenizer.encode(f"system: ask: <eos>query: {QUERY}<eos>document: {document}", add_special_tokens=False)
        ending = tokenizer.encode(f"<eos>{instruction}answer:", add_special_tokens=False)
        logits = logits_of(model, ids[: keep and keep - len(ending)] + ending)[-1]
        return float(logits[5] - logits[9])

    assert scores(router) == [*map(log_odds, DOCUMENTS)]
    truncated = [log_odds(each, "be fair", keep=60) for each in DOCUMENTS]
    assert scores(router, instruction="be fair", truncate_prompt_tokens=60) == truncated
    scores(router, documents="<eos>")
    assert router.node.submits[-1].prompt.count(tokenizer.convert_tokens_to_ids("<eos>")) == 3


def test_a_classifier_takes_its_layout_from_its_config_or_from_a_given_template(start_router, tmp_path):
    model, tokenizer = classifier_in(tmp_path)
    change_config(tmp_path, use_sep_token=False, problem_type="regression")
    (template := tmp_path / "pairs.jinja").write_text(TEMPLATE)
    for flags, ids in [
        ({}, tokenizer.encode("ab")),
        ({"chat_template": str(template)}, tokenizer.encode("query: a<eos>document: b<eos>", add_special_tokens=False)),
    ]:
        router = start_router(InProcessRouter(tmp_path, **flags))
        assert scores(router, queries="a", documents="b") == logits_of(model, ids).tolist()


def test_a_model_whose_scores_would_be_wrong_is_refused(start_router, router, tmp_path):
    def refusal(router):
        status, reply = router.call("/v1/score", SCORE)
        assert (status, router.node.submits) == (400, [])
        return reply["error"]["message"]

    def refusal_of_folder():
        return refusal(start_router(RouterHarness(Tokenizer(tmp_path))))

    assert "language model without" in refusal(router)
    classifier_in(tmp_path, labels=3)
    assert "3 labels" in refusal_of_folder()
    classifier_in(tmp_path)
    write_reranker(tmp_path, {"activation_fn": "torch.nn.modules.activation.Tanh"})
    assert "Tanh" in refusal_of_folder()
    write_reranker(tmp_path, transformer={"modality_config": {"message": {}}})
    (tmp_path / "chat_template.jinja").write_text(
        "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    )
    assert "`query` and `document`" in refusal_of_folder()
