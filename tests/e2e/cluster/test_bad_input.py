"""A bad request gets an error that names its cause, in its route's format, and disturbs nothing else."""

import pytest

from tests.support.cluster import cluster, events, generate_body
from tests.support.fuzz import fuzz
from tests.support.models import VOCAB, fresh_prompt, greedy, save

MALFORMED = [
    (b"", "JSON"),
    (b'{"a": ', "JSON"),
    (b"{'a': 1}", "JSON"),
    (b"[]", "object"),
    (b'{"temperature": NaN}', "JSON"),
    (b'{"text": "\\ud800"}', "JSON"),
    ('{"text": "é"}'.encode("utf-16"), "UTF-8"),
    (b'{"a":' + b"[" * 100_000, "nested"),
]
BAD_OPTIONS = [
    ({"temperature": -1}, "temperature"),
    ({"temperature": "hot"}, "temperature"),
    ({"top_p": -0.1}, "top_p"),
    ({"top_p": 1.5}, "top_p"),
    ({"top_k": -2}, "top_k"),
    ({"top_k": 1.5}, "top_k"),
    ({"stop": [1]}, "stop"),
    ({"stop": ["x" * 1025]}, "1024"),
    ({"stop": ["x"] * 65}, "64"),
    ({"stop_token_ids": [VOCAB]}, "stop_token_ids"),
    ({"ignore_eos": "yes"}, "ignore_eos"),
    ({"n": 0}, "$.n"),
    ({"n": 129}, "128"),
    ({"min_p": 1.1}, "min_p"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    ({"frequency_penalty": 2.1}, "frequency_penalty"),
    ({"presence_penalty": -2.1}, "presence_penalty"),
    ({"logit_bias": {str(VOCAB): 5}}, "logit_bias"),
    ({"logit_bias": {"one": 5}}, "logit_bias"),
    ({"logit_bias": {"1": 101}}, "logit_bias"),
    ({"min_new_tokens": 129}, "min_new_tokens"),
    ({"stop_regex": "("}, "stop_regex"),
    ({"stream_interval": 0}, "stream_interval"),
    ({"custom_logit_processor": "absent"}, "custom_logit_processor"),
    ({"custom_logit_processor": "disallowed_tokens", "custom_params": {"token_ids": [-1]}}, "token_ids"),
]
BAD_PROMPTS = [
    ([], "empty"),
    ([VOCAB], f"token id {VOCAB}"),
    ([1, -1], "token id -1"),
    ([2**70], "vocabulary"),
    ([1, "a"], "int"),
    ([1.5], "int"),
    ([True], "int"),
    ([[1], []], "empty"),
    ([[1]] * 2049, "the limit is 2048"),
    ([1] * 2048, "2048"),
]
EXTREME_OPTIONS = [
    *({"temperature": value} for value in (1e308, 1e-308, 1e-320, -0.0, 10**99)),
    *({"top_p": value} for value in (1e-308, 5e-324, 1 - 1e-16)),
    *({"repetition_penalty": value} for value in (5e-324, 2)),
    {"min_p": 1, "logit_bias": dict.fromkeys(map(str, range(VOCAB)), -100)},
    {"top_k": 10**30},
    {"sampling_seed": 2**64 - 1},
    {"stop": ["\0" * 9, "\ufeff\U0010ffff"]},
]


def short(value):
    return repr(value)[:30]


def openai_error(client, body, path="/v1/completions", status=400):
    actual, reply = client.call(path, body)
    assert (actual, reply["error"]["type"]) == (status, "invalid_request_error")
    return reply["error"]["message"]


def sglang_error(client, body):
    status, reply = client.call("/generate", body)
    assert (status, reply["object"], reply["code"]) == (400, "error", 400)
    assert reply["message"] == (reply["error"] if isinstance(reply["error"], str) else reply["error"]["message"])
    return reply["message"]


@pytest.mark.parametrize(("body", "cause"), MALFORMED, ids=short)
def test_malformed_json(split, body, cause):
    assert cause in openai_error(split, body)
    assert cause in openai_error(split, body, "/v1/chat/completions")
    assert cause in sglang_error(split, body)


@pytest.mark.parametrize(("options", "cause"), BAD_OPTIONS, ids=short)
def test_bad_options(split, options, cause):
    assert cause in openai_error(split, {"prompt": [1], "stream": True} | options)
    assert cause in sglang_error(split, {"input_ids": [1], "sampling_params": options})


@pytest.mark.parametrize(("prompt", "cause"), BAD_PROMPTS, ids=short)
def test_bad_prompts(split, prompt, cause):
    assert cause in openai_error(split, {"prompt": prompt})
    assert cause in sglang_error(split, {"input_ids": prompt, "stream": True})


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "prompt"),
        ({"prompt": "a" * 10**6}, "1000000 characters"),
        ({"prompt": "a", "max_tokens": -1}, "max_tokens"),
        ({"prompt": "a", "max_tokens": 10**30}, "2048"),
        ({"prompt": "a", "logprobs": -1}, "logprobs"),
        ({"prompt": "a", "echo": "yes"}, "echo"),
    ],
    ids=short,
)
def test_bad_completions(split, body, cause):
    assert cause in openai_error(split, body)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"messages": []}, "messages"),
        ({"messages": "hi"}, "messages"),
        ({"messages": [{"role": "king", "content": "hi"}]}, "role"),
        ({"messages": [{"role": "user"}]}, "content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [{"role": "user", "content": "hi"}], "tools": [{}]}, "tools"),
        ({"messages": [{"role": "user", "content": "hi"}]}, "no chat template"),
    ],
    ids=short,
)
def test_bad_chats(split, body, cause):
    assert cause in openai_error(split, body, "/v1/chat/completions")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "exactly one of `text`"),
        ({"text": "a", "input_ids": [1]}, "exactly one of `text`"),
        ({"input_ids": ["a"]}, "input_ids"),
        ({"text": "a", "sampling_params": {"max_tokens": 5}}, "max_tokens"),
        ({"text": ["a", "b"], "sampling_params": [{}]}, "1 entries for 2 prompts"),
        ({"text": "a", "return_logprob": True, "logprob_start_len": 2}, "logprob_start_len"),
    ],
    ids=short,
)
def test_bad_generates(split, body, cause):
    assert cause in sglang_error(split, body)


def test_another_model_and_a_huge_body_have_their_own_statuses(split):
    assert "'gpt-4'" in openai_error(split, {"prompt": "a", "model": "gpt-4"}, status=404)
    assert "POST /v1/chat/completions" in openai_error(split, {}, "/chat/completions", status=404)
    assert "16 MiB" in openai_error(split, {"prompt": "a" * 2**24}, status=413)


def test_extreme_but_valid_options_disturb_nothing(split, reference):
    prompt = fresh_prompt(30)
    with split.open("/generate", generate_body(prompt, 300) | {"stream": True}) as bystander:
        for options in EXTREME_OPTIONS:
            reply = split.generate("\ufeff\0\U0010ffff", 3, **{"temperature": 1, "sampling_seed": -(10**30)} | options)
            assert reply["meta_info"]["completion_tokens"] == 3
        assert events(bystander.read())[-1]["output_ids"] == greedy(reference, prompt, 300)


@pytest.mark.long
def test_no_fuzzed_request_disturbs_a_real_node(reference, tmp_path):
    (save(reference, tmp_path) / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    with cluster(tmp_path, max_model_len=96) as client:
        fuzz(client.port, range(4000))
        client.assert_clean()
        assert client.total("fallbacks") == client.call("/cluster")[1]["retries"] == 0
        assert "Traceback" not in client.up.output()
