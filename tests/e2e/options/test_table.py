"""Every option, in float32, gives the answer of `transformers`, and the same answer in every kind of deployment.

Starting a node costs more than many requests, so the default run has two clusters. Every option runs on the one that
uses the most code, and those that keep state also on the one that moves sequences. `long` runs the full matrix.
"""

import json
import os
import random
import re
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from kvrelay.router.chat.request import ChatRequest
from kvrelay.router.native.generate import GenerateRequest, NativeSamplingParams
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
DEPLOYMENTS = {
    "colocated": {"prefill": 0},
    "split": {"kv_checksum": True},
    "moved": {"decode": 2, "faults": "move_after=3"},  # to the other decode node, in mid-stream
    "speculative": {"kv_checksum": True, "draft_tokens": 3, "draft_fixed": True},  # split, and with a draft model
}
# Rows with state that the next node must rebuild after a move.
STATEFUL = {"all at once", "min_new_tokens", "installed processor", "input_embeds", "stop", "echo", "tool_choice"}
STATEFUL |= {"bad_words"}
NAMES = "token_logprobs", "top_logprobs", "token_ids_logprobs"
FILL_TOKENS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]


@pytest.fixture(scope="module")
def testbed(tmp_path_factory):
    model, folder = models.random_model(), tmp_path_factory.mktemp("options")
    tokenizer = write_marked_tokenizer(models.save(model, folder))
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
        draft = models.save(models.blurred(model), tmp_path_factory.mktemp("draft"))
        (draft / "tokenizer.json").write_text(saved)
        started = {}

        def client(deployment):
            """Starts the cluster on its first use."""
            if deployment not in started:
                flags = {"step_tokens": 40, "reasoning_parser": "qwen3"} | DEPLOYMENTS[deployment]
                flags |= {"draft_model": draft} if "draft_tokens" in flags else {}
                started[deployment] = stack.enter_context(cluster(folder, **flags))
            return started[deployment]

        yield SimpleNamespace(model=model, tokenizer=tokenizer.from_str(saved), client=client)
        for deployment, each in started.items():
            each.assert_clean()
            if deployment == "split":
                each.assert_no_fallback()
            elif deployment == "moved":
                assert {node["fallbacks"] for node in each.nodes().values()} == {0}


def request(testbed, name):
    prompt = random.Random(name).choices(range(256, 590), k=PROMPT_TOKENS)
    embeds = testbed.model.get_input_embeddings().weight[prompt].tolist()
    plain = SimpleNamespace(
        ids=models.greedy(testbed.model, prompt, NEW_TOKENS), decode=testbed.tokenizer.decode, embeds=embeds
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


def expected_answer(testbed, prompt, body, choice):
    params = body["sampling_params"]
    ids = reference.generate(testbed.model, testbed.tokenizer, prompt, params, body, choice)
    stop = params.get("stop_regex") or re.escape(params.get("stop", "no such text"))
    for count in range(1, len(ids) + 1):
        shown = [token for token in ids[:count] if token not in params.get("stop_token_ids", ())]
        text = testbed.tokenizer.decode(shown, skip_special_tokens=params.get("skip_special_tokens", True))
        if match := re.search(stop, text):
            keeps = params.get("no_stop_trim") or params.get("include_stop_str_in_output")
            return ids[:count], text[: match.end() if keeps else match.start()]
    return ids, text


@torch.inference_mode()
def assert_aux_outputs(testbed, prompt, body, result):
    tokens, meta = prompt + result["output_ids"], result["meta_info"]
    computed = testbed.model(torch.tensor([tokens[:-1]]), output_hidden_states=True)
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
def test_an_option_gives_the_answer_of_transformers(testbed, name):
    route, (body, prompt, plain) = TABLE[name].route, request(testbed, name)
    answer = testbed.client("speculative").post(route, body)
    assert_same(testbed.client("speculative").post(route, body), answer)  # this one finds its prompt in the caches
    if route != "/generate":
        return

    results = answer if isinstance(answer, list) else [answer]
    for choice, result in enumerate(results):
        assert (result["output_ids"], result["text"]) == expected_answer(testbed, prompt, body, choice)
        assert_aux_outputs(testbed, prompt, body, result)
    assert len({tuple(result["output_ids"]) for result in results}) == body["sampling_params"].get("n", 1)
    assert not TABLE[name].params or results[0]["output_ids"] != plain  # or the row would prove nothing


@pytest.mark.parametrize(
    "name", [name if name in STATEFUL else pytest.param(name, marks=pytest.mark.long) for name in TABLE]
)
def test_moving_a_sequence_changes_no_answer(testbed, name):
    route, (body, _, _), moved = TABLE[name].route, request(testbed, name), testbed.client("moved")
    expected, moves = testbed.client("speculative").post(route, body), moved.call("/cluster")[1]["moves"]
    assert_same(moved.post(route, body), expected)
    assert moved.call("/cluster")[1]["moves"] > moves
    if route == "/generate":
        last_events = {event.get("index", 0): event for event in moved.stream(route, body)}
        for choice, result in enumerate(expected if isinstance(expected, list) else [expected]):
            assert_same(last_events[choice] | {"index": choice}, result | {"index": choice})


@pytest.mark.long
@pytest.mark.parametrize("deployment", ["colocated", "split"])
@pytest.mark.parametrize("name", TABLE)
def test_the_deployment_changes_no_answer(testbed, name, deployment):
    route, (body, _, _) = TABLE[name].route, request(testbed, name)
    expected = testbed.client("speculative").post(route, body)
    for _ in range(2):  # the second finds its prompt in the caches
        assert_same(testbed.client(deployment).post(route, body), expected)


def test_the_choices_of_a_prompt_cost_one_prefill_and_one_transfer(testbed):
    split, costs = testbed.client("speculative"), []
    for n in (1, 16):
        before = split.total("prompt_tokens_computed"), split.total("kv_bytes_received")
        split.generate(models.fresh_prompt(PROMPT_TOKENS), 5, temperature=1.0, n=n)
        costs.append((split.total("prompt_tokens_computed") - before[0], split.total("kv_bytes_received") - before[1]))
    assert costs[0] == costs[1] > (PROMPT_TOKENS - 1, 0)


@pytest.mark.parametrize(
    "deployment",
    ["moved", "speculative", *(pytest.param(each, marks=pytest.mark.long) for each in ("colocated", "split"))],
)
def test_a_continued_message_and_its_reply_fit_the_grammar_together(testbed, deployment):
    client = testbed.client(deployment)

    def reply(prefix, **fields):
        messages = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": prefix}]
        body = {"messages": messages, "continue_final_message": True, "max_tokens": 60, "seed": 1} | fields
        return client.post(CHAT, body)["choices"][0]["message"]

    valid, call = [{"city": "Oslo"}, {"city": "Zürich"}], '<tool_call>\n{"name": "weather", "arguments": {"city": "Z'
    for reasoning, prefix in [("", '{"city": "'), ("<think>Hm.</think>\n\n", '{\n  "city": ')]:
        assert json.loads(prefix + reply(reasoning + prefix, json_schema=CITY)["content"]) in valid
    [made] = reply(f"I will look. {call}", tools=TOOLS, tool_choice=TOOLS[0])["tool_calls"]
    assert json.loads(made["function"]["arguments"]) == valid[1]
    body = {"messages": [{"role": "assistant", "content": "No", "prefix": True}], "json_schema": CITY}
    status, refusal = client.call(CHAT, body)
    assert (status, "continue_final_message" in refusal["error"]["message"]) == (400, True)


def test_speculative_decoding_stats_are_reported(testbed):
    client = testbed.client("speculative")
    meta = client.generate(models.fresh_prompt(20), 60)["meta_info"]
    assert 0 < meta["spec_accept_token_num"] < meta["spec_draft_token_num"] <= 3 * meta["spec_verify_ct"]
    assert meta["spec_accept_rate"] == meta["spec_accept_token_num"] / meta["spec_draft_token_num"]
    assert meta["spec_accept_length"] == pytest.approx(59 / meta["spec_verify_ct"], rel=0.1)
    eventually(lambda: client.call("/server_info")[1]["internal_states"][0].get("avg_spec_accept_length", 0) > 1)
    assert "spec_verify_ct" not in testbed.client("moved").generate([1, 2, 3], 5)["meta_info"]


def test_the_table_has_every_option():
    options = {
        name
        for kind in (NativeSamplingParams, GenerateRequest, CompletionRequest, ChatRequest)
        for name in kind.__struct_fields__
    }
    used = {name for row in TABLE.values() for name in (*row.params, *row.fields)}
    assert options - used - ELSEWHERE == {"sampling_params"}
    assert TABLE.keys() >= STATEFUL
