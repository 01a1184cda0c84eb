import gc
import gzip
import json
import random
import tracemalloc
import zlib

import pytest
from msgspec.structs import replace

from kvrelay.checkpoint.files import find_model
from kvrelay.protocol.errors import RequestError
from kvrelay.router.chat.template import ChatPrompt
from kvrelay.router.http.bodies import (
    MAX_BODY_BYTES,
    MAX_DEPTH,
    MAX_DIGITS,
    MAX_STRUCTURES,
    MAX_VALUES,
    JsonLimitScanner,
)
from kvrelay.router.tokenizer import Tokenizer
from tests.support.cluster import eventually
from tests.support.models import SMOLLM
from tests.support.router_harness import BODIES, reply_on, request_head

BODY = b'{"text": "a"}'


def refusal(router, body, path="/generate", status=400):
    actual, reply = router.call(path, body)
    assert actual == status
    return reply.get("message") or reply["error"]["message"]


def with_extra(value):
    return b'{"text": "a", "extra": %b}' % value


@pytest.fixture
def tokenized(chat_tokenizer, monkeypatch):
    """The length of each text that is tokenized."""
    lengths, tokens = [], chat_tokenizer._encode_bare
    monkeypatch.setattr(
        chat_tokenizer, "_encode_bare", lambda text, salt: lengths.append(len(text)) or tokens(text, salt)
    )
    return lengths


@pytest.mark.parametrize(
    ("build", "most", "status", "cause"),
    [
        (lambda n: BODY.ljust(n), MAX_BODY_BYTES, 413, "16 MiB"),
        (lambda n: with_extra(b"[" * (n - 1) + b"]" * (n - 1)), MAX_DEPTH, 400, "64 deep"),
        (lambda n: with_extra(b"[%b1]" % (b"1," * (n - 2))), MAX_VALUES, 413, "2097152 values"),
        (lambda n: with_extra(b"[%b1]" % (b"{}," * (n - 5))), MAX_STRUCTURES, 413, "131072 strings"),
        (lambda n: with_extra(b"[%b1]" % (b'"",' * (n - 5))), MAX_STRUCTURES, 413, "131072 strings"),
        (lambda n: with_extra(b"9" * n), MAX_DIGITS, 400, "100 digits"),
        (lambda n: {"text": "a", "rid": "r" * n}, 256, 400, "rid"),
        (lambda n: {"text": ["a"], "rid": ["r" * n]}, 256, 400, "rid"),
        (lambda n: {"text": ["a"] * n}, 2048, 400, "the limit is 2048"),
        (lambda n: {"text": ["a"] * n, "top_logprobs_num": [0.0] * min(n, 2048)}, 2048, 400, "the limit is 2048"),
        (lambda n: {"text": "a", "sampling_params": {"stop": [""] * n}}, 64, 400, "64"),
        (lambda n: {"input_ids": [1] * n, "sampling_params": {"max_new_tokens": 0}}, 2048, 400, "2048"),
    ],
)
def test_a_limit_is_exact(router, build, most, status, cause):
    router.post("/generate", build(most))
    assert cause in refusal(router, build(most + 1), status=status)


def test_a_chat_has_a_limit_on_messages(router):
    assert "4096" in refusal(router, {"messages": [{"role": "user", "content": ""}] * 4097}, "/v1/chat/completions")


def test_an_announced_length_is_refused_at_once(router):
    with router.raw(request_head("/generate", MAX_BODY_BYTES + 1)) as line:
        assert reply_on(line).status == 413


@pytest.mark.parametrize("seed", range(20))
def test_an_outline_skips_strings_wherever_the_pieces_end(seed):
    draw = random.Random(seed)

    def measure(depth, number):
        value = number
        for _ in range(depth):
            text = "".join(draw.choices(['"', "\\", "[", "}", "\n", "é", "9" * 101], k=draw.randrange(6)))
            value = draw.choice([[text, value], {text: value}])
        data, outline = json.dumps(value).encode(), JsonLimitScanner()
        while data:
            outline.add(data[: (cut := draw.randint(1, 9))])
            data = data[cut:]

    measure(MAX_DEPTH, 10**MAX_DIGITS - 1)
    with pytest.raises(RequestError, match="nested"):
        measure(MAX_DEPTH + 1, 1)
    with pytest.raises(RequestError, match="digits"):
        measure(1, 10**MAX_DIGITS)


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("Deflate", zlib.compress)])
def test_a_compressed_body_is_limited_once_inflated(router, encoding, compress):
    router.headers = {"Content-Encoding": encoding}
    for size in (0, 2**16, 2**16 + 1, 2**17 + 100, MAX_BODY_BYTES):
        router.post("/generate", compress(BODY.rjust(size)))
    assert "16 MiB" in refusal(router, compress(BODY.rjust(MAX_BODY_BYTES + 1)), status=413)
    for broken in (BODY, b"", compress(BODY)[:-1], compress(BODY.rjust(2**18)) + b"more"):
        assert "compressed" in refusal(router, broken)


def test_another_encoding_gets_415(router):
    router.headers = {"Content-Encoding": "br"}
    assert "'br'" in refusal(router, BODY, status=415)


def test_an_error_quotes_little(router):
    message = refusal(router, {"messages": [{"role": "k" * 10**6}]}, "/v1/chat/completions")
    assert len(message) < 500
    assert "$.messages[0].role" in message


def test_options_and_nodes_are_checked_before_anything_is_tokenized(router, tokenized):
    assert "top_p" in refusal(router, {"text": ["a", "b"], "sampling_params": [{}, {"top_p": 2}]})
    assert "top_p" in refusal(router, BODIES["/v1/chat/completions"] | {"top_p": 2}, "/v1/chat/completions")
    router.node.tell(replace(router.dispatcher.registry.nodes["d"].report, draining=True))
    for path, body in BODIES.items():
        assert "no decode node" in refusal(router, body, path, 503)
    assert tokenized == []


def test_a_batch_ends_at_its_first_bad_prompt_and_starts_nothing(router, tokenized):
    assert "2048" in refusal(router, {"text": ["a", "b" * 3000, "cc"]})
    assert (tokenized, router.node.submits) == ([1, 3000], [])


def test_a_client_that_leaves_while_its_batch_is_sent_leaves_nothing_behind(router, monkeypatch):
    monkeypatch.setattr("kvrelay.router.generation.output_processor._TOKENS_BETWEEN_PAUSES", 0)
    router.node.mode, send = "hold", router.node.send
    with router.sent("/generate", {"input_ids": [[1]] * 1000}) as connection:
        monkeypatch.setattr(router.node, "send", lambda *message: (connection.close(), send(*message)))
        eventually(lambda: router.node.submits and not router.admission.requests)
    assert len(router.node.aborted) == len(router.node.submits)


@pytest.mark.parametrize("chat", [False, True])
def test_only_the_start_of_a_text_far_too_long_is_tokenized(chat_tokenizer, tokenized, monkeypatch, chat):
    monkeypatch.setattr(chat_tokenizer, "_longest_token", 500)
    monkeypatch.setattr(chat_tokenizer.template, "_apply", None)
    text = "some words " * 90_000
    with pytest.raises(RequestError, match="maximum context length is 2048 tokens"):
        chat_tokenizer.encode(ChatPrompt([{"role": "user", "content": text}]) if chat else text, 2048)
    assert 0 < sum(tokenized) < 15_000


def test_a_text_that_just_fits_is_not_refused_however_long_its_tokens():
    smollm, draw = Tokenizer(find_model(SMOLLM, weights=False)), random.Random(0)
    words = sorted((smollm.decode([token]) for token in smollm.known_ids), key=len)
    for longest in (1, 10, 100, 1000, 10_000):
        text = "".join(draw.choices(words[-longest:], k=2000))
        for prompt in (text, ChatPrompt([{"role": "user", "content": text}])):
            ids = smollm.encode(prompt, 10**6)
            assert smollm.encode(prompt, len(ids)) == ids


@pytest.mark.parametrize("prompt", [[1], [1] * 3000, [-1], "a" * 2**22], ids=["running", "long", "bad", "text"])
def test_a_body_is_freed_once_its_request_runs_or_is_refused(router, prompt):
    """Without the cycle collector, which may not come for a long time."""
    router.node.mode = "hold"
    body = json.dumps({"prompt": prompt, "padding": "a" * 2**22}).encode()
    data = request_head("/v1/completions", len(body)) + body
    gc.disable()
    tracemalloc.start()
    try:
        with router.raw(data) as line:
            assert router.node.rooms(1) if prompt == [1] else reply_on(line).status == 400
            eventually(lambda: tracemalloc.get_traced_memory()[0] < 2**21, seconds=10)
    finally:
        tracemalloc.stop()
        gc.enable()
