"""The request fields of vLLM, on real nodes and against `transformers`."""

import json
import random
import re
from types import SimpleNamespace

import pytest
import torch

from kvrelay.router.tokenizer import TextPair, TokenizeOptions
from tests.support.chat import CITY, write_framing_tokenizer
from tests.support.in_process_router import InProcessRouter
from tests.support.models import EOS, VOCAB, greedy, random_model, save

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES = [{"role": "user", "content": "a cab is red"}]
BODIES = {CHAT: {"messages": MESSAGES, "max_tokens": 5}, COMPLETIONS: {"prompt": "a cab is red", "max_tokens": 5}}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    model = random_model()
    tokenizer = write_framing_tokenizer(folder := save(model, tmp_path_factory.mktemp("vllm")))
    with InProcessRouter(folder, reasoning_parser="qwen3").running() as router:
        yield SimpleNamespace(router=router, model=model, tokenizer=tokenizer)
        router.assert_idle()


@pytest.fixture
def router(served):
    return served.router


def prompt_of(router, path, **fields):
    reply = router.post(path, BODIES[path] | {"return_token_ids": True, "max_tokens": 1} | fields)
    return (reply if path == CHAT else reply["choices"][0])["prompt_token_ids"]


def text_of(router, path, **fields):
    [choice] = router.post(path, BODIES[path] | {"max_tokens": 60} | fields)["choices"]
    assert choice["finish_reason"] == "stop"
    return choice["message"]["content"] if path == CHAT else choice["text"]


def chat_ids(tokenizer, messages=MESSAGES):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


@torch.inference_mode()
def prompt_logprobs(served, prompt, top):
    expected = [None]
    for token, row in zip(prompt[1:], served.model(torch.tensor([prompt])).logits[0].log_softmax(1), strict=False):
        entries = {
            str(each): {
                "logprob": pytest.approx(float(row[each]), abs=2e-4),
                "rank": 1 + int((row > row[each]).sum()),
                "decoded_token": served.tokenizer.decode([each]),
            }
            for each in (token, *row.topk(top).indices.tolist())
        }
        expected.append(entries)
    return expected


def test_a_chat_has_its_prompts_ids_and_logprobs_once_and_each_choices_ids(served, router):
    body = BODIES[CHAT] | {"return_token_ids": True, "prompt_logprobs": 3, "n": 2, "seed": 1, "ignore_eos": True}
    body |= {"logprobs": True, "top_logprobs": 1}
    whole, prompt = router.post(CHAT, body), chat_ids(served.tokenizer)
    first, *later = chunks = list(router.stream(CHAT, body))
    for reply in whole, first:
        assert (reply["prompt_token_ids"], reply["prompt_logprobs"]) == (prompt, prompt_logprobs(served, prompt, 3))
    assert not any(chunk.keys() & {"prompt_token_ids", "prompt_logprobs"} for chunk in later)
    for choice in whole["choices"]:
        parts = [each for chunk in chunks for each in chunk["choices"] if each["index"] == choice["index"]]
        assert [token for part in parts for token in part.get("token_ids", ())] == choice["token_ids"]
        assert served.tokenizer.decode(choice["token_ids"], skip_special_tokens=True) == choice["message"]["content"]
        assert [len(each["top_logprobs"]) for each in choice["logprobs"]["content"]] == [1] * 5


def test_each_choice_of_a_batch_of_completions_has_its_own_prompts_fields(served, router):
    prompts = [[*range(300, 345)], [7]]  # the first takes two chunks, and the second has nothing to score
    body = {"prompt": prompts, "max_tokens": 4, "temperature": 0, "n": 2, "ignore_eos": True}
    body |= {"return_token_ids": True, "prompt_logprobs": 0, "logprobs": 2}
    chunks = [chunk["choices"][0] for chunk in router.stream(COMPLETIONS, body)]
    for choice in router.post(COMPLETIONS, body)["choices"]:
        prompt = prompts[choice["index"] // 2]
        first, *later = parts = [each for each in chunks if each["index"] == choice["index"]]
        for each in choice, first:
            assert (each["prompt_token_ids"], each["prompt_logprobs"]) == (prompt, prompt_logprobs(served, prompt, 0))
        assert not any("prompt_token_ids" in each for each in later)
        streamed = [token for part in parts for token in part["token_ids"]]
        assert streamed == choice["token_ids"] == greedy(served.model, prompt, 4)


def test_each_copy_of_a_prompts_logprobs_counts_against_the_limit(router):
    body = {"prompt": [300] * 100, "max_tokens": 1, "prompt_logprobs": 128, "n": 128}
    assert "1048576" in router.refusal(COMPLETIONS, body)


def test_an_echo_goes_with_prompt_logprobs_and_gives_way_to_token_ids(served, router):
    body = {"prompt": [300, 301, 302], "max_tokens": 0, "echo": True, "logprobs": 0}
    [plain], [scored], [by_id] = (
        router.post(COMPLETIONS, body | fields)["choices"]
        for fields in ({}, {"prompt_logprobs": 4}, {"return_token_ids": True})
    )
    assert scored == plain | {"prompt_logprobs": prompt_logprobs(served, body["prompt"], 4)}
    assert (by_id["text"], by_id["token_ids"], by_id["logprobs"]["tokens"]) == ("", [], [])
    assert by_id["prompt_logprobs"] == prompt_logprobs(served, body["prompt"], 0)


@pytest.mark.parametrize("logprobs", [False, True])
def test_a_chats_echo_puts_the_assistants_last_message_before_each_choice(router, logprobs):
    body = BODIES[CHAT] | {"n": 2, "seed": 1, "logprobs": logprobs, "continue_final_message": True}
    body["messages"] = [*MESSAGES, {"role": "assistant", "content": "It is"}]
    plain, echoed = (router.post(CHAT, body | {"echo": echo}) for echo in (False, True))
    expected = ["It is" + each["message"]["content"] for each in plain["choices"]]
    assert [each["message"]["content"] for each in echoed["choices"]] == expected
    assert ("prompt_logprobs" in plain, "prompt_logprobs" in echoed) == (False, logprobs)
    streamed = ["", ""]
    for [choice] in (chunk["choices"] for chunk in router.stream(CHAT, body | {"echo": True})):
        streamed[choice["index"]] += choice["delta"].get("content", "")
    assert streamed == expected
    [after_user] = router.post(CHAT, BODIES[CHAT] | {"echo": True, "max_tokens": 0})["choices"]
    assert after_user["message"]["content"] == ""
    body["messages"][-1]["content"] = "a" * 2**18
    assert "`echo`" in router.refusal(CHAT, body | {"echo": True, "n": 128, "truncate_prompt_tokens": 9})


def test_logprobs_can_name_tokens_by_their_ids(router):
    fields = {"return_tokens_as_token_ids": True, "return_token_ids": True, "temperature": 0}
    [choice] = router.post(CHAT, BODIES[CHAT] | fields | {"logprobs": True, "top_logprobs": 1})["choices"]
    names, entries = [f"token_id:{token}" for token in choice["token_ids"]], choice["logprobs"]["content"]
    assert [each["token"] for each in entries] == [each["top_logprobs"][0]["token"] for each in entries] == names
    [choice] = router.post(COMPLETIONS, BODIES[COMPLETIONS] | fields | {"logprobs": 1})["choices"]
    names, logprobs = [f"token_id:{token}" for token in choice["token_ids"]], choice["logprobs"]
    assert logprobs["tokens"] == [name for top in logprobs["top_logprobs"] for name in top] == names


def test_vllms_detokenized_prompt_has_special_tokens_unless_they_are_skipped(router):
    for skip, text, prompt in (None, "a", "a<eos>"), (True, "a", "a"), (False, "a<eos>", "a<eos>"):
        body = {"tokens": [64, EOS], "skip_special_tokens": skip}
        assert router.post("/detokenize", body) == {"text": text, "prompt": prompt}


def test_hidden_reasoning_is_not_spelled_by_ids_or_logprobs(router):
    body = BODIES[CHAT] | {"include_reasoning": False, "return_token_ids": True, "logprobs": True}
    [choice] = router.post(CHAT, body)["choices"]
    assert (choice.get("token_ids"), choice["logprobs"]) == (None, None)
    for is_shown in True, False:
        body = {"input": "a", "max_output_tokens": 2, "seed": 1, "top_logprobs": 1, "include_reasoning": is_shown}
        [message] = router.post("/v1/responses", body)["output"]
        assert bool(message["content"][0]["logprobs"]) == is_shown


def test_special_tokens_are_added_as_asked(served, router):
    bare, bos = served.tokenizer.encode("a cab is red", add_special_tokens=False), served.tokenizer.encode("")
    assert prompt_of(router, COMPLETIONS) == prompt_of(router, COMPLETIONS, add_special_tokens=True) == bos + bare
    assert prompt_of(router, COMPLETIONS, add_special_tokens=False) == bare
    assert prompt_of(router, COMPLETIONS, prompt=bare, add_special_tokens=True) == bare
    assert prompt_of(router, CHAT) == prompt_of(router, CHAT, add_special_tokens=False) == chat_ids(served.tokenizer)
    counted = router.post("/tokenize", {"messages": MESSAGES, "add_special_tokens": True})
    assert prompt_of(router, CHAT, add_special_tokens=True) == counted["tokens"] == bos + chat_ids(served.tokenizer)


def test_truncation_is_that_of_transformers(served, router):
    draw, theirs = random.Random(0), served.tokenizer
    for _ in range(60):
        first, second = ("".join(draw.choices("ab é", k=draw.choice([1, 9, 30, 2500]))) for _ in range(2))
        keep, theirs.truncation_side, adds = draw.randint(6, 40), draw.choice(["left", "right"]), draw.random() < 0.7
        options = TokenizeOptions(add_special_tokens=adds, truncate_to=keep, side=theirs.truncation_side)
        for prompt, texts in (first, [first]), (TextPair(first, second[:99]), [first, second[:99]]):
            expected = theirs(*texts, truncation=True, max_length=keep, add_special_tokens=adds).input_ids
            assert router.tokenizer.encode_with(prompt, 2048, options) == expected


def test_a_prompt_of_any_form_and_length_can_be_truncated(served, router):
    long, bos = "a b" * 10**5 + " end", served.tokenizer.encode("")
    end = served.tokenizer.encode(long[-99:], add_special_tokens=False)
    assert prompt_of(router, COMPLETIONS, prompt=long, truncate_prompt_tokens=4) == bos + end[-3:]
    ids = [*range(500)] * 9
    assert prompt_of(router, COMPLETIONS, prompt=ids, truncate_prompt_tokens=2) == [498, 499]
    assert prompt_of(router, COMPLETIONS, prompt=ids, truncate_prompt_tokens=2, truncation_side="right") == [0, 1]
    assert prompt_of(router, COMPLETIONS, prompt=[1, 2], truncate_prompt_tokens=10**30) == [1, 2]
    stopped = {"max_tokens": 2040, "allowed_token_ids": [EOS]}
    assert prompt_of(router, COMPLETIONS, prompt=ids, truncate_prompt_tokens=-1, **stopped) == ids[-8:]
    messages = [{"role": "user", "content": long + "<eos>"}]
    kept = prompt_of(router, CHAT, messages=messages, truncate_prompt_tokens=20, regex="a")
    assert (len(kept), EOS in kept, served.tokenizer.decode(kept).endswith(" end<eos>;assistant:")) == (20, False, True)
    body = {"prompt": "xyz", "truncate_prompt_tokens": 3, "echo": True, "max_tokens": 0}
    assert router.post(COMPLETIONS, body)["choices"][0]["text"] == "yz"
    assert "too long" in router.refusal(COMPLETIONS, {"prompt": long, "truncate_prompt_tokens": 3000})


@pytest.mark.parametrize("path", BODIES)
def test_each_kind_of_structured_output_is_enforced(router, path):
    def text(seed=0, bias=None, **given):
        no_reasoning = {"chat_template_kwargs": {"enable_thinking": False}}
        return text_of(router, path, structured_outputs=given, seed=seed, logit_bias=bias, **no_reasoning)

    choices = ["yes", "yes!", 'a "b"\n', "<tool_call>"]
    assert {text(seed, choice=choices) for seed in range(3)} <= {*choices}
    assert (text(choice=["<tool_call> é"]), text(choice=["", "a"], bias={EOS: 100})) == ("<tool_call> é", "")
    assert re.fullmatch(r"\d\d-[ab]", text(regex=r"\d\d-[ab]", json=None, json_object=False))
    assert text(grammar='root ::= "a" "b"{2}', disable_any_whitespace=True) == "abb"
    [space, close] = router.tokenizer.encode(" }", 9, add_special_tokens=False)
    assert text(json_object=True, bias={close: 100}) == "{}"
    for options, separator in [
        ({}, ": "),
        ({"whitespace_pattern": r"[\n ]*"}, ": "),
        ({"whitespace_pattern": r"\n?"}, ":"),
        ({"disable_any_whitespace": True}, ":"),
    ]:
        assert text(json=json.dumps(CITY), bias={space: 100}, **options).startswith(f'{{"city"{separator}"')


def test_a_structural_tag_and_closed_objects_give_the_grammars_of_our_own_fields(router):
    def grammar(**fields):
        router.post(COMPLETIONS, BODIES[COMPLETIONS] | {"max_tokens": 1} | fields)
        return router.node.submits[-1].options.grammar.text

    tag = json.dumps({"structures": [{"begin": "<f>", "schema": CITY, "end": "</f>"}], "triggers": ["<f"]})
    assert grammar(structured_outputs={"structural_tag": tag}) == grammar(structural_tag=tag)
    schema = {"type": "object", "properties": {}}
    closed = grammar(structured_outputs={"json": schema, "disable_additional_properties": True})
    assert closed == grammar(json_schema=schema | {"additionalProperties": False}) != grammar(json_schema=schema)


def test_a_bad_word_is_banned_with_and_without_a_space(served, router):
    prompt_of(router, CHAT, bad_words=[" ab", "é", "ab"])
    spellings = [served.tokenizer.encode(each, add_special_tokens=False) for each in ("ab", " ab", "é", " é")]
    assert router.node.submits[-1].options.logits_params.bad_words == spellings
    assert text_of(router, COMPLETIONS, regex="x[yz]", bad_words=["xy"], logit_bias={88: 100}) == "xz"


@pytest.mark.parametrize("path", BODIES)
def test_bad_values_are_refused_by_name(router, path):
    for name, value in [
        *(
            ("structured_outputs", each)
            for each in ({}, {"regex": "a", "choice": ["a"]}, {"choice": []}, {"regex": "("})
        ),
        ("structured_outputs", {"json": "{"}),
        ("structured_outputs", {"json_object": True, "whitespace_pattern": "(a*)*"}),
        *(("prompt_logprobs", each) for each in (-1, 129)),
        *(("truncate_prompt_tokens", each) for each in (0, -2)),
        *(("allowed_token_ids", each) for each in ([VOCAB], [-1], [10**30])),
        *(("bad_words", each) for each in ([" "], ["a" * 257], ["a"] * 1025, ["é" * 200] * 6)),
    ]:
        status, reply = router.call(path, BODIES[path] | {name: value})
        assert (status, re.split(r"\W", str(reply["error"]["param"]))[0]) == (400, name), reply
    assert "only one of" in router.refusal(path, BODIES[path] | {"regex": "a", "structured_outputs": {"regex": "a"}})
    assert "leave no token" in router.refusal(path, BODIES[path] | {"allowed_token_ids": [64], "bad_words": ["aa"]})
