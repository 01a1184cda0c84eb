"""Makes seeded requests that are nearly right, and judges the replies."""

import copy
import gzip
import json
import random
from collections import Counter
from contextlib import closing
from http.client import HTTPConnection

from kvrelay.router.http.shared_fields import UNSUPPORTED_IN_OPENAI
from tests.support import responses_api
from tests.support.anthropic_api import checked_events
from tests.support.cluster import events
from tests.support.responses_api import RESPONSES

OPTIONS = {"temperature": 0.7, "top_p": 0.9, "top_k": 5, "seed": 1, "stop": ["b", "é"], "stop_token_ids": [5]}
SCORED = {"echo": True, "logprobs": 2, "return_hidden_states": True, "best_of": 1, "suffix": ""}
READ = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2, "token_ids_logprob": [1, 2]}
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}, "required": ["a"]}
MESSAGES = [
    {"role": "system", "content": "be brief", "name": "me"},
    {"role": "assistant", "content": None, "tool_calls": []},
    {"role": "user", "content": [{"type": "text", "text": "hi"}]},
]
EDGES = [0, 1, 2, 599, 600, 2047, 2048, 2**31, 2**32, 2**63, 2**64, 10**30, 10**99, 10**400]
FLOATS = [0.0, -0.0, 1.0, 5e-324, 1e-320, 1e-46, 1e-38, 1e-5, 1 - 1e-16, 3.5e38, 1e308, -1.5]
TEXTS = ["", " ", "\0", "\ufeff", "\ud800", "\udc00a", "\ufffd", "\U0010ffff", "🙂é語", "\r\n\r\ndata: [DONE]\n\n"]
SPLICES = [b"\xef\xbb\xbf", b"\xff", b"\xed\xa0\x80", b"\xc0\x80", b"\\u", b"\\ud83d", b"1e999", b"null", b"[" * 70]


ODD_VALUES = [
    *(0, 1, 2, 3, 7, 8, 31, 32, 49, 50, 128, 400, 429, 502, 503, -1, 2**31 - 1, 2**31, 2**63, 2**64 - 1, -(2**63)),
    *(0.5, -0.0, 1e-320, 1e308, float("inf"), float("nan")),
    *(None, True, False, "", "stop", "prefill", "decode", "\x00\n%s", b"", b"\xff", [], [[]], [0] * 200, {}, {"a": 1}),
]
OPTIONS |= {"ignore_eos": True, "skip_special_tokens": False}
OPTIONS |= {"n": 2, "min_p": 0.1, "repetition_penalty": 1.1, "frequency_penalty": 0.5, "presence_penalty": -0.5}
OPTIONS |= {"logit_bias": {"7": 1.5}, "min_new_tokens": 1, "stop_regex": [r"\d+\b"], "no_stop_trim": True}
OPTIONS |= {"custom_logit_processor": "disallowed_tokens", "custom_params": {"token_ids": [3]}, "stream_interval": 2}
OPTIONS |= {"allowed_token_ids": [5, 200, 300], "bad_words": ["a b"]}
READ |= {"return_text_in_logprobs": True, "return_hidden_states": True}
TOOLS = {"tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}], "tool_choice": "required"}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}}
OPENAI = OPTIONS | {"model": "default", "priority": 1, "stream": True, "stream_options": {"include_usage": True}}
PARAMS = OPTIONS | {"max_new_tokens": 3, "sampling_seed": 2}
TEXT_BLOCK = {"type": "text", "text": "a"}
REPLY_BLOCKS = [
    {"type": "thinking", "thinking": "", "signature": "a3ZyZWxheTph"},
    TEXT_BLOCK,
    {"type": "tool_use", "id": "a", "name": "f", "input": {"a": 1}},
]
DOCUMENT = {"type": "document", "title": "a", "source": {"type": "content", "content": [TEXT_BLOCK]}}
RESULT = {
    "type": "tool_result",
    "tool_use_id": "a",
    "content": [DOCUMENT, {"type": "tool_reference", "tool_name": "f"}],
}
TURNS = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": REPLY_BLOCKS}]
TURNS += [{"role": "user", "content": [RESULT, TEXT_BLOCK]}, {"role": "system", "content": [TEXT_BLOCK]}]
ANTHROPIC = {"messages": TURNS, "system": [TEXT_BLOCK], "max_tokens": 3, "stop_sequences": ["b"], "top_k": 5}
ANTHROPIC |= {"tools": [{"name": "f", "input_schema": SCHEMA, "defer_loading": True}], "tool_choice": {"type": "any"}}
ANTHROPIC |= {"thinking": {"type": "enabled", "budget_tokens": 1024, "display": "omitted"}}
AS_JSON = {"output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}}}
ITEMS = [
    {"role": "developer", "content": "a"},
    {"type": "configuration_update", "reasoning": {"effort": "low"}},
    {"type": "agent_message", "content": [{"type": "encrypted_content", "encrypted_content": "a"}]},
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "hi"}]},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}], "encrypted_content": "kvrelay:YQ=="},
    {"role": "assistant", "phase": "commentary", "content": [{"type": "output_text", "text": "a"}]},
    {"type": "function_call", "call_id": "a", "namespace": "n", "name": "f", "arguments": "{}"},
    {"type": "custom_tool_call", "call_id": "b", "name": "c", "input": "a"},
    {"type": "tool_search_call", "call_id": "c", "execution": "client", "arguments": {"a": 1}},
    {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "a"}]},
    {"type": "tool_search_output", "call_id": "c", "tools": [{"type": "function", "name": "g"}]},
]
NAMESPACE = {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}]}
CUSTOM = {"type": "custom", "name": "c", "format": {"type": "grammar", "syntax": "regex", "definition": "a+"}}
RESPONSE = {"input": ITEMS, "instructions": "a", "max_output_tokens": 3, "reasoning": {"effort": "low"}}
CALLING = {"tools": [NAMESPACE, CUSTOM], "tool_choice": {"type": "custom", "name": "c"}, "stream": True}
AS_TEXT_FORMAT = {"text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}, "verbosity": "low"}}
VLLM = {"return_token_ids": True, "prompt_logprobs": 1, "truncate_prompt_tokens": 9, "truncation_side": "right"}
VLLM |= {"add_special_tokens": True, "structured_outputs": {"choice": ["a", "b"], "whitespace_pattern": " ?"}}
VALID = [
    ("/v1/completions", VLLM | {"prompt": ["a b", "c"], "max_tokens": 3, "echo": True, "logprobs": 2}),
    ("/v1/chat/completions", VLLM | {"messages": MESSAGES, "max_tokens": 3, "n": 2, "stream": True}),
    (RESPONSES, RESPONSE | CALLING),
    (f"{RESPONSES}/input_tokens", RESPONSE | CALLING),
    (RESPONSES, AS_TEXT_FORMAT | {"input": "a", "max_output_tokens": 3, "top_logprobs": 2, "metadata": {"a": "b"}}),
    (RESPONSES, OPTIONS | {"input": "a", "n": 1, "max_output_tokens": 3, "store": False, "stream": True}),
    (RESPONSES, {"input": [{"type": "item_reference", "id": f"msg_{'0' * 40}_0"}], "previous_response_id": ""}),
    ("/v1/messages", ANTHROPIC | {"stream": True}),
    ("/v1/messages", AS_JSON | {"messages": [TURNS[0], {"role": "assistant", "content": "{"}], "max_tokens": 3}),
    ("/v1/messages/count_tokens", ANTHROPIC),
    *(("/v1/completions", OPENAI | {"prompt": p, "max_tokens": 3}) for p in ("a b", [1, 2], ["a", "b"], [[1], [2, 3]])),
    ("/v1/chat/completions", OPENAI | {"messages": MESSAGES, "max_completion_tokens": 3}),
    ("/v1/chat/completions", {"messages": MESSAGES, "max_tokens": 3}),
    ("/generate", {"text": "a b", "sampling_params": PARAMS, "rid": "r", "priority": -1, "stream": True}),
    ("/generate", {"text": ["a", "b"], "sampling_params": PARAMS, "rid": "r"}),
    ("/generate", {"input_ids": [1, 2], "sampling_params": PARAMS}),
    ("/generate", {"input_ids": [[1], [2]], "sampling_params": [PARAMS, PARAMS], "rid": ["r", "s"], "stream": True}),
    ("/v1/completions", OPENAI | SCORED | {"prompt": ["a é", "b"], "max_tokens": 3}),
    ("/v1/completions", SCORED | {"prompt": [1, 2], "max_tokens": 0}),
    ("/v1/completions", {"prompt": "a", "regex": "[ab]+", "max_tokens": 3}),
    ("/v1/chat/completions", FORMAT | {"messages": MESSAGES, "max_tokens": 3, "logprobs": True, "top_logprobs": 2}),
    ("/v1/chat/completions", TOOLS | {"messages": MESSAGES, "max_tokens": 3, "stream": True}),
    ("/generate", READ | {"text": ["a b", "c"], "sampling_params": PARAMS, "stream": True}),
    ("/generate", {"input_embeds": [[0.5] * 64] * 2, "sampling_params": PARAMS, "return_logprob": True}),
    ("/v1/embeddings", {"input": ["a", "b"], "dimensions": 2, "encoding_format": "base64", "model": "default"}),
    ("/encode", {"input_ids": [[1], [2, 3]], "rid": ["r", "s"]}),
    ("/tokenize", {"prompt": ["a", "b"], "add_special_tokens": False}),
    ("/v1/detokenize", {"tokens": [[1], [2, 3]], "skip_special_tokens": False}),
]
NAMES = sorted({*UNSUPPORTED_IN_OPENAI, *MESSAGES[0], *PARAMS, *(name for _, body in VALID for name in body)})
NAMES += ["", "\ud800", *["prompt", "text", "input_ids", "messages", "rid", "sampling_params"] * 5]
INTEGERS = [sign * edge + off for edge in EDGES for sign in (1, -1) for off in (0, -1)]
FLOATS += [float("inf"), float("nan")]
TEXTS += ["(", "a{99999999}", "(a*)*b", r"\K", r"(?<=a\K)b", "[^"]
TEXTS += ['"\\', "{{ 1 }}", "%s{0}", "user", "assistant", "text", "a" * 257, "a" * 1025, " ab" * 3000]
VALUES = {int: INTEGERS, float: FLOATS + INTEGERS[:8], str: TEXTS, bool: [True, False]}
SPLICES += [b'"prompt":[', b'"text":null,', *(bytes([byte]) for byte in b'\0\n\x0c "\\,:[]{}-.e09')]


def any_value(draw, depth=2):
    kind = draw.choice([*VALUES, None, *[list, dict][: 2 * depth]])
    if kind is list:
        return [any_value(draw, depth - 1) for _ in range(draw.randrange(3))]
    if kind is dict:
        return {draw.choice(NAMES): any_value(draw, depth - 1) for _ in range(draw.randrange(3))}
    return kind and draw.choice(VALUES[kind])


def places(parent):
    for key in list(parent) if isinstance(parent, dict) else range(len(parent)):
        yield parent, key
        if isinstance(parent[key], dict | list):
            yield from places(parent[key])


def change_a_field(draw, body):
    parent, key = draw.choice([*places(body), (body, "extra")])
    old, action = copy.deepcopy(parent[key]) if key != "extra" else None, draw.randrange(10)
    if action < 5 and type(old) in VALUES:  # the same type gets past the schema
        parent[key] = draw.choice(VALUES[type(old)])
    elif action == 5 and key != "extra":
        del parent[key]
    elif action == 6:
        parent[key] = [old] * draw.choice([1, 2, 65] if len(str(old)) < 1000 else [1])
    else:
        parent[draw.choice(NAMES) if action == 7 and isinstance(parent, dict) else key] = any_value(draw)


def change_bytes(draw, data):
    start, other = draw.randrange(len(data) + 1), draw.randrange(len(data) + 1)
    new = draw.choice([b"", draw.randbytes(1), draw.choice(SPLICES), draw.choice(SPLICES), data[other : other + 20]])
    return data[:start] + new + data[start + draw.choice([0, 0, 1, 1, 5, len(data)]) :]


def request(seed):
    draw = random.Random(seed)
    path, body = json.loads(json.dumps(draw.choice(VALID)))
    for _ in range(draw.choice([0, 1, 1, 1, 2, 4])):
        change_a_field(draw, body)
    data = json.dumps(body, ensure_ascii=draw.random() < 0.5).encode(errors="surrogatepass")
    headers = {"Content-Encoding": "gzip"} if draw.random() < 0.1 else {}
    data = gzip.compress(data, mtime=0) if headers else data
    for _ in range(draw.choice([0, 0, 0, 0, 1, 1, 3])):
        data = change_bytes(draw, data)
    return path, data, headers


def judge(path, reply):
    if path == "/v1/messages" and reply.headers["Content-Type"] == "text/event-stream":
        checked_events(reply)
        return
    if path == RESPONSES and reply.headers["Content-Type"] == "text/event-stream":
        responses_api.checked_events(reply)
        return
    data = reply.read()
    if reply.headers["Content-Type"] == "text/event-stream":
        *earlier, last = events(data)
        assert not any("error" in event for event in earlier)
        if error := last.get("error"):  # a node has refused one prompt of a batch, after another's first token
            assert error["code"] == 400 or error["type"] == "invalid_request_error"
        return
    assert reply.status in (200, 400, 404)
    body = json.loads(data)
    if reply.status == 200:
        assert body and ("error" not in body or responses_api.checked_response(body)["error"] is None)
    elif not path.startswith("/v1/"):
        assert (body["object"], body["code"]) == ("error", reply.status)
        assert 0 < len(body["message"]) < 2000
    else:
        assert body["error"]["type"] in ("invalid_request_error", "not_found_error")
        assert 0 < len(body["error"]["message"]) < 2000


def fuzz(port, seeds):
    statuses = Counter()
    with closing(HTTPConnection("127.0.0.1", port, timeout=200)) as connection:
        for seed in seeds:
            path, data, headers = request(seed)
            try:
                connection.request("POST", path, data, headers)
                judge(path, reply := connection.getresponse())
            except Exception as error:
                raise AssertionError(f"seed {seed}: {path} {data[:1000]!r}") from error
            statuses[reply.status] += 1
    print(statuses)
    assert min(statuses[200], statuses[400]) > len(seeds) / 10


def damaged(value, rng):
    """A copy with one place changed."""
    if not isinstance(value, list | tuple | dict) or not value or rng.random() < 0.08:
        alike = [odd for odd in ODD_VALUES if type(odd) is type(value)]  # these get past the decoder more often
        return rng.choice(alike if alike and rng.random() < 0.8 else ODD_VALUES)
    copy = dict(value) if isinstance(value, dict) else list(value)
    key, chance = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy))), rng.random()
    if chance < 0.06:
        del copy[key]
    elif chance < 0.12 and isinstance(copy, list):
        copy.insert(key, copy[key])
    else:
        copy[key] = damaged(copy[key], rng)
    return copy


def scrambled(data, rng):
    start = rng.randrange(len(data))
    junk = rng.choice([rng.randbytes(rng.randint(0, 3)), b"\xdd\xff\xff\xff\xff", b"\x91" * 5000, b"[" * 5000])
    return data[:start] + junk + data[start + rng.choice([0, 1, 2, len(data)]) :]
