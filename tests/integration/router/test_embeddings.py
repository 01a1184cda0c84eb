"""Large batches of embeddings, and other servers' fields."""

import base64
import json
import tracemalloc

import msgspec
import numpy as np
import pytest

from kvrelay.protocol.messages import SequenceUpdate, SequenceUpdates
from kvrelay.protocol.sampling_params import AuxOutputs
from tests.support.router_harness import reply_on, request_head

INPUTS = {"/v1/embeddings": "input", "/encode": "input_ids", "/classify": "input_ids"}


@pytest.fixture
def open_model(start_router, chat_tokenizer, monkeypatch):
    """Starts a router whose model has these fields in its config. The test gives the vectors."""

    def start(**fields):
        monkeypatch.setattr(chat_tokenizer, "config", msgspec.structs.replace(chat_tokenizer.config, **fields))
        router = start_router()
        router.node.mode = "hold"
        return router

    return start


def answer(router, count, width):
    """Prompt `n` gets the vector (n, 1, 1, ...), the last prompt first."""
    for index, room in reversed([*enumerate(router.node.rooms(count))]):
        states = np.float32(index).tobytes() + np.ones(width - 1, np.float32).tobytes()
        router.node.tell(SequenceUpdates([SequenceUpdate(room, [], 0, "length", None, AuxOutputs(states=states))]))


@pytest.mark.parametrize(
    ("path", "width", "options"),
    [
        ("/v1/embeddings", 4096, {"dimensions": 64}),
        ("/v1/embeddings", 8192, {"encoding_format": "base64"}),
        ("/encode", 8192, {"dimensions": 64}),
        pytest.param("/v1/embeddings", 4096, {}, marks=pytest.mark.long),
        pytest.param("/encode", 8192, {}, marks=pytest.mark.long),
    ],
)
def test_the_largest_batch_is_served_at_any_width(open_model, path, width, options):
    router = open_model(hidden_size=width)
    with router.sent(path, {INPUTS[path]: [[1, 2]] * 2048} | options) as connection:
        answer(router, 2048, width)
        results = msgspec.json.decode(connection.getresponse().read())
    if path == "/v1/embeddings":
        assert (results["object"], results["model"], results["usage"]["total_tokens"]) == ("list", "tiny", 4096)
        results = results["data"]
        assert [each["index"] for each in results] == [*range(2048)]
    vectors = [each["embedding"] for each in results]
    vectors = np.array([np.frombuffer(base64.b64decode(v), "<f4") if isinstance(v, str) else v for v in vectors])
    assert vectors.shape == (2048, options.get("dimensions", width))
    np.testing.assert_allclose(vectors[:, 0] / vectors[:, -1], np.arange(2048), rtol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, rtol=1e-4)


def test_a_large_reply_is_encoded_only_as_it_is_read(open_model):
    router = open_model(hidden_size=8192)
    with router.sent("/v1/embeddings", {"input": [[1]] * 512}) as connection:  # 16 MiB of vectors, 90 MB of JSON
        router.node.rooms(512)
        tracemalloc.start()
        try:
            answer(router, 512, 8192)
            reply = connection.getresponse()
            assert (reply.status, router.status("/health"), router.admission.requests) == (200, 200, 1)
            assert tracemalloc.get_traced_memory()[1] < 48 * 2**20
        finally:
            tracemalloc.stop()
        reply.close()


def test_a_large_reply_without_chunks_ends_with_its_connection(open_model):
    router, body = open_model(hidden_size=8192), json.dumps({"input": [[1]] * 9}).encode()
    with router.raw(
        request_head("/v1/embeddings", len(body)).replace(b"1.1", b"1.0\r\nConnection: keep-alive") + body
    ) as line:
        answer(router, 9, 8192)
        assert len(json.load(reply_on(line))["data"]) == 9


def test_hidden_states_keep_their_limit(open_model):
    body = {"input_ids": [[1]] * 2048, "return_hidden_states": "last", "sampling_params": {"max_new_tokens": 0}}
    status, reply = open_model(hidden_size=4096).call("/generate", body)
    assert (status, "return_hidden_states" in reply["message"]) == (400, True)


@pytest.mark.parametrize("path", INPUTS)
def test_a_field_that_changes_the_answer_elsewhere_is_refused_by_name_unless_it_is_neutral(open_model, path):
    is_logits = path == "/classify"
    router, body = open_model(labels=("no", "yes") if is_logits else ()), {INPUTS[path]: [1]}
    fields = {  # a value that would change the answer, and one that does not
        "use_activation": (is_logits, not is_logits),
        "normalize": (False, True),
        "embed_dtype": ("float16", "float32"),
        "endianness": ("big", "little"),
        "encoding_format": ("bytes", "float"),
        "truncate": (True, False),
        "truncate_prompt_tokens": (0 if path == "/v1/embeddings" else 1, None),
        "truncation_direction": ("Left", "Right"),
        "prompt_name": ("query", None),
        "input_type": ("query", None),
        "mm_processor_kwargs": ({"max_pixels": 1}, {}),
        "embed_overrides": ([[[0.5]]], None),
        "return_pooled_hidden_states": (True, False),
    }
    for name, (value, _) in fields.items():
        status, reply = router.call(path, body | {name: value})
        assert (status, name in str(reply["error"])) == (400, True), name
    with router.sent(
        path, body | {name: neutral for name, (_, neutral) in fields.items()} | {"user": "a"}
    ) as connection:
        answer(router, 1, 2 if is_logits else router.processor.tokenizer.config.hidden_size)
        assert connection.getresponse().status == 200
