"""For every option, in float32: split, colocated and moved in mid-stream agree, and agree with `transformers`."""

import json
import os
import random
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from kvrelay.router.native.generate import GenerateRequest, NativeSamplingParams
from kvrelay.router.openai.chat_request import ChatRequest
from kvrelay.router.openai.completions import CompletionRequest
from tests.e2e.options import reference
from tests.e2e.options.table import CHAT, ELSEWHERE, NEW_TOKENS, PROMPT_TOKENS, TABLE
from tests.support import models
from tests.support.answers import assert_same
from tests.support.chat import CITY, TOOLS, write_marked_tokenizer
from tests.support.cluster import cluster, eventually

PLUG_IN = """
def counting(params, vocab_size):
    def process(logits, prompt, output):
        logits[len(prompt) + params["step"] * len(output)] += 1000
    return process
"""
WAYS = {
    "colocated": {"prefill": 0},
    "split": {"kv_checksum": True},
    "moved": {"decode": 2, "faults": "move_after=3"},
    "guessing": {"kv_checksum": True, "draft_tokens": 3},
}
NAMES = "token_logprobs", "top_logprobs", "token_ids_logprobs"
FILL_TOKENS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    model, folder = models.random_model(), tmp_path_factory.mktemp("options")
    words = write_marked_tokenizer(models.save(model, folder))
    saved = (folder / "tokenizer.json").read_text()
    for old, new in zip(("[TOOL_CALLS]", "<|python_tag|>", "<pad>"), FILL_TOKENS, strict=True):
        saved = saved.replace(old, new)
    (folder / "tokenizer.json").write_text(saved)
    (folder / "plug_in.py").write_text(PLUG_IN)
    (folder / "plug_in-1.dist-info").mkdir()
    (folder / "plug_in-1.dist-info/entry_points.txt").write_text(
        "[kvrelay.logit_processors]\ncounting = plug_in:counting"
    )
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        flags = {"step_tokens": 40, "reasoning_parser": "qwen3"}
        draft = models.save(models.blurred(model), tmp_path_factory.mktemp("draft"))
        (draft / "tokenizer.json").write_text(saved)
        ways = WAYS | {"guessing": WAYS["guessing"] | {"draft_model": draft}}
        clusters = {way: stack.enter_context(cluster(folder, **flags | own)) for way, own in ways.items()}
        yield SimpleNamespace(model=model, words=words.from_str(saved), clusters=clusters)
        for client in clusters.values():
            client.assert_clean()
        clusters["split"].assert_no_fallback()
        assert {node["fallbacks"] for node in clusters["moved"].nodes().values()} == {0}


def request(world, name):
    prompt = random.Random(name).choices(range(256, 590), k=PROMPT_TOKENS)
    embeds = world.model.get_input_embeddings().weight[prompt].tolist()
    plain = SimpleNamespace(
        ids=models.greedy(world.model, prompt, NEW_TOKENS), decode=world.words.decode, embeds=embeds
    )
    params, fields = (
        {key: each(plain) if callable(each) else each for key, each in part.items()} for part in TABLE[name][:2]
    )
    params = {"temperature": 0, "ignore_eos": True} | params
    if TABLE[name].route == "/generate":
        params = {"max_new_tokens": NEW_TOKENS} | params
        return {"input_ids": prompt, "sampling_params": params} | fields, prompt, plain.ids
    given = {"messages": [{"role": "user", "content": name}]} if TABLE[name].route == CHAT else {"prompt": prompt}
    return given | {"max_tokens": NEW_TOKENS} | params | fields, prompt, plain.ids


def expected_answer(world, prompt, body, choice):
    params = body["sampling_params"]
    ids = reference.generate(world.model, world.words, prompt, params, body, choice)
    stop = params.get("stop_regex") or re.escape(params.get("stop", "no such text"))
    for count in range(1, len(ids) + 1):
        shown = [token for token in ids[:count] if token not in params.get("stop_token_ids", ())]
        text = world.words.decode(shown, skip_special_tokens=params.get("skip_special_tokens", True))
        if match := re.search(stop, text):
            keeps = params.get("no_stop_trim") or params.get("include_stop_str_in_output")
            return ids[:count], text[: match.end() if keeps else match.start()]
    return ids, text


@torch.inference_mode()
def assert_readings(world, prompt, body, result):
    tokens, meta = prompt + result["output_ids"], result["meta_info"]
    computed = world.model(torch.tensor([tokens[:-1]]), output_hidden_states=True)
    if body.get("return_hidden_states"):
        of_prompt, *later = meta["hidden_states"]
        assert_same(of_prompt + later, computed.hidden_states[-1][0].tolist())
    if not body.get("return_logprob"):
        return
    start = body.get("logprob_start_len", len(prompt) - 1) + 1
    logprobs = computed.logits[0].log_softmax(1)[start - 1 :]
    listed = {name: meta.get(f"input_{name}", [])[1:] + meta.get(f"output_{name}", []) for name in NAMES}
    assert [token for _, token, _ in listed["token_logprobs"]] == tokens[start:]
    for name, width in zip(
        NAMES, (1, body.get("top_logprobs_num"), len(body.get("token_ids_logprob", ()))), strict=True
    ):
        for row, triples in zip(logprobs, listed[name], strict=True) if width else ():
            triples = [triples] if name == "token_logprobs" else triples
            assert len(triples) == width
            assert_same([value for value, *_ in triples], row[[token for _, token, _ in triples]].tolist())
            if name == "top_logprobs":
                assert_same([value for value, *_ in triples], row.topk(width).values.tolist())


@pytest.mark.filterwarnings("ignore:Passing `repetition_penalty` with `inputs_embeds`")
@pytest.mark.parametrize("name", TABLE)
def test_every_way_gives_the_answer_of_transformers(world, name):
    route, (body, prompt, plain) = TABLE[name].route, request(world, name)
    moved, moves = world.clusters["moved"], world.clusters["moved"].call("/cluster")[1]["moves"]
    with ThreadPoolExecutor() as threads:
        colocated, *others = threads.map(lambda client: client.post(route, body), world.clusters.values())
    assert moved.call("/cluster")[1]["moves"] > moves
    for other in (*others, world.clusters["split"].post(route, body)):  # the last finds its prompt in the caches
        assert_same(other, colocated)
    if route != "/generate":
        return

    results = colocated if isinstance(colocated, list) else [colocated]
    last_events = {event.get("index", 0): event for event in moved.stream(route, body)}
    for choice, result in enumerate(results):
        assert_same(last_events[choice] | {"index": choice}, result | {"index": choice})
        assert (result["output_ids"], result["text"]) == expected_answer(world, prompt, body, choice)
        assert_readings(world, prompt, body, result)
    assert len({tuple(result["output_ids"]) for result in results}) == body["sampling_params"].get("n", 1)
    assert not TABLE[name].params or results[0]["output_ids"] != plain  # or the row would prove nothing


def test_the_choices_of_a_prompt_cost_one_prefill_and_one_transfer(world):
    split, costs = world.clusters["split"], []
    for n in (1, 16):
        before = split.total("prompt_tokens_computed"), split.total("kv_bytes_received")
        split.generate(models.fresh_prompt(PROMPT_TOKENS), 5, temperature=1.0, n=n)
        costs.append((split.total("prompt_tokens_computed") - before[0], split.total("kv_bytes_received") - before[1]))
    assert costs[0] == costs[1] > (PROMPT_TOKENS - 1, 0)


def test_a_continued_message_and_its_reply_fit_the_grammar_together(world):
    def reply(client, begun, **fields):
        messages = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": begun}]
        body = {"messages": messages, "continue_final_message": True, "max_tokens": 60, "seed": 1} | fields
        return client.post(CHAT, body)["choices"][0]["message"]

    valid, call = [{"city": "Oslo"}, {"city": "Zürich"}], '<tool_call>\n{"name": "weather", "arguments": {"city": "Z'
    for client in world.clusters.values():
        for thought, begun in [("", '{"city": "'), ("<think>Hm.</think>\n\n", '{\n  "city": ')]:
            assert json.loads(begun + reply(client, thought + begun, json_schema=CITY)["content"]) in valid
        [made] = reply(client, f"I will look. {call}", tools=TOOLS, tool_choice=TOOLS[0])["tool_calls"]
        assert json.loads(made["function"]["arguments"]) == valid[1]
    body = {"messages": [{"role": "assistant", "content": "No", "prefix": True}], "json_schema": CITY}
    status, refusal = world.clusters["split"].call(CHAT, body)
    assert (status, "continue_final_message" in refusal["error"]["message"]) == (400, True)


def test_speculative_decoding_stats_are_reported(world):
    client = world.clusters["guessing"]
    meta = client.generate(models.fresh_prompt(20), 60)["meta_info"]
    assert 0 < meta["spec_accept_token_num"] < meta["spec_draft_token_num"] <= 3 * meta["spec_verify_ct"]
    assert meta["spec_accept_rate"] == meta["spec_accept_token_num"] / meta["spec_draft_token_num"]
    assert meta["spec_accept_length"] == pytest.approx(59 / meta["spec_verify_ct"], rel=0.1)
    eventually(lambda: client.call("/server_info")[1]["internal_states"][0].get("avg_spec_accept_length", 0) > 1)
    assert "spec_verify_ct" not in world.clusters["split"].generate([1, 2, 3], 5)["meta_info"]


def test_the_table_has_every_option():
    options = {
        name
        for kind in (NativeSamplingParams, GenerateRequest, CompletionRequest, ChatRequest)
        for name in kind.__struct_fields__
    }
    used = {name for row in TABLE.values() for name in (*row.params, *row.fields)}
    assert options - used - ELSEWHERE == {"sampling_params"}
