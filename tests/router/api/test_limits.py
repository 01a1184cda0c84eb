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
from kvrelay.router.api.outline import MAX_DEPTH, MAX_DIGITS, MAX_STRUCTURES, MAX_VALUES, Outline
from kvrelay.router.api.uploads import MAX_BODY_BYTES
from kvrelay.router.text.chat import Chat
from kvrelay.router.text.tokenizer import Tokenizer
from tests.router.api.door import BODIES, head, reply_on
from tests.support.cluster import eventually
from tests.support.models import SMOLLM

BODY = b'{"text": "a"}'


def refusal(door, body, path="/generate", status=400):
    actual, reply = door.call(path, body)
    assert actual == status
    return reply.get("message") or reply["error"]["message"]


def with_extra(value):
    return b'{"text": "a", "extra": %b}' % value


@pytest.fixture
def tokenized(chat_tokenizer, monkeypatch):
    """The length of each text that is tokenized."""
    lengths, tokens = [], chat_tokenizer._tokenize
    monkeypatch.setattr(
        chat_tokenizer, "_tokenize", lambda text, **how: lengths.append(len(text)) or tokens(text, **how)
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
def test_a_limit_is_exact(door, build, most, status, cause):
    door.post("/generate", build(most))
    assert cause in refusal(door, build(most + 1), status=status)


def test_a_chat_has_a_limit_on_messages(door):
    assert "4096" in refusal(door, {"messages": [{"role": "user", "content": ""}] * 4097}, "/v1/chat/completions")


def test_an_announced_length_is_refused_at_once(door):
    with door.raw(head("/generate", MAX_BODY_BYTES + 1)) as line:
        assert reply_on(line).status == 413


@pytest.mark.parametrize("seed", range(20))
def test_an_outline_skips_strings_wherever_the_pieces_end(seed):
    draw = random.Random(seed)

    def measure(depth, number):
        value = number
        for _ in range(depth):
            text = "".join(draw.choices(['"', "\\", "[", "}", "\n", "é", "9" * 101], k=draw.randrange(6)))
            value = draw.choice([[text, value], {text: value}])
        data, outline = json.dumps(value).encode(), Outline()
        while data:
            outline.add(data[: (cut := draw.randint(1, 9))])
            data = data[cut:]

    measure(MAX_DEPTH, 10**MAX_DIGITS - 1)
    with pytest.raises(RequestError, match="nested"):
        measure(MAX_DEPTH + 1, 1)
    with pytest.raises(RequestError, match="digits"):
        measure(1, 10**MAX_DIGITS)


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("Deflate", zlib.compress)])
def test_a_compressed_body_is_limited_once_inflated(door, encoding, compress):
    door.headers = {"Content-Encoding": encoding}
    for size in (0, 2**16, 2**16 + 1, 2**17 + 100, MAX_BODY_BYTES):
        door.post("/generate", compress(BODY.rjust(size)))
    assert "16 MiB" in refusal(door, compress(BODY.rjust(MAX_BODY_BYTES + 1)), status=413)
    for broken in (BODY, b"", compress(BODY)[:-1], compress(BODY.rjust(2**18)) + b"more"):
        assert "compressed" in refusal(door, broken)


def test_another_encoding_gets_415(door):
    door.headers = {"Content-Encoding": "br"}
    assert "'br'" in refusal(door, BODY, status=415)


def test_an_error_quotes_little(door):
    message = refusal(door, {"messages": [{"role": "k" * 10**6}]}, "/v1/chat/completions")
    assert len(message) < 500
    assert "$.messages[0].role" in message


def test_options_and_nodes_are_checked_before_anything_is_tokenized(door, tokenized):
    assert "top_p" in refusal(door, {"text": ["a", "b"], "sampling_params": [{}, {"top_p": 2}]})
    assert "top_p" in refusal(door, BODIES["/v1/chat/completions"] | {"top_p": 2}, "/v1/chat/completions")
    door.node.tell(replace(door.dispatcher.roster.nodes["d"].report, draining=True))
    for path, body in BODIES.items():
        assert "no decode node" in refusal(door, body, path, 503)
    assert tokenized == []


def test_a_batch_ends_at_its_first_bad_prompt_and_starts_nothing(door, tokenized):
    assert "2048" in refusal(door, {"text": ["a", "b" * 3000, "cc"]})
    assert (tokenized, door.node.submits) == ([1, 3000], [])


def test_a_client_that_leaves_while_its_batch_is_sent_leaves_nothing_behind(door, monkeypatch):
    monkeypatch.setattr("kvrelay.router.requests.generation._TOKENS_BETWEEN_PAUSES", 0)
    door.node.mode, send = "hold", door.node.send
    with door.sent("/generate", {"input_ids": [[1]] * 1000}) as connection:
        monkeypatch.setattr(door.node, "send", lambda *message: (connection.close(), send(*message)))
        eventually(lambda: door.node.submits and not door.intake.requests)
    assert len(door.node.aborted) == len(door.node.submits)


@pytest.mark.parametrize("chat", [False, True])
def test_only_the_start_of_a_text_far_too_long_is_tokenized(chat_tokenizer, tokenized, monkeypatch, chat):
    monkeypatch.setattr(chat_tokenizer, "_longest_token", 500)
    monkeypatch.setattr(chat_tokenizer._pretrained, "apply_chat_template", None)
    text = "some words " * 90_000
    with pytest.raises(RequestError, match="limit of 2048 tokens"):
        chat_tokenizer.encode(Chat([{"role": "user", "content": text}]) if chat else text, 2048)
    assert 0 < sum(tokenized) < 15_000


def test_a_text_that_just_fits_is_not_refused_however_long_its_tokens():
    smollm, draw = Tokenizer(find_model(SMOLLM, weights=False)), random.Random(0)
    words = sorted((smollm.decode([token]) for token in smollm.known_ids), key=len)
    for longest in (1, 10, 100, 1000, 10_000):
        text = "".join(draw.choices(words[-longest:], k=2000))
        for prompt in (text, Chat([{"role": "user", "content": text}])):
            ids = smollm.encode(prompt, 10**6)
            assert smollm.encode(prompt, len(ids)) == ids


@pytest.mark.parametrize("prompt", [[1], [1] * 3000, [-1], "a" * 2**22], ids=["running", "long", "bad", "text"])
def test_a_body_is_freed_once_its_request_runs_or_is_refused(door, prompt):
    """Without the cycle collector, which may not come for a long time."""
    door.node.mode = "hold"
    body = json.dumps({"prompt": prompt, "padding": "a" * 2**22}).encode()
    data = head("/v1/completions", len(body)) + body
    gc.disable()
    tracemalloc.start()
    try:
        with door.raw(data) as line:
            assert door.node.rooms(1) if prompt == [1] else reply_on(line).status == 400
            eventually(lambda: tracemalloc.get_traced_memory()[0] < 2**21, seconds=10)
    finally:
        tracemalloc.stop()
        gc.enable()
