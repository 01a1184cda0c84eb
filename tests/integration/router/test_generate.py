"""The shapes of SGLang's `/generate`."""

import json
import logging

import pytest

from chaos.live.models import TINY
from kvrelay.protocol.sampling_params import OutputOptions
from kvrelay.router.tokenizer import Tokenizer
from tests.support.cluster import events
from tests.support.router_harness import WORD, RouterHarness, send_token

WIDTH = TINY["hidden_size"]
SCORED = {"return_logprob": True, "logprob_start_len": 1, "top_logprobs_num": 2, "token_ids_logprob": [7]}
LISTS = [f"{side}_{name}_logprobs" for side in ("input", "output") for name in ("token", "top", "token_ids")]
ROWS = [[0.5] * WIDTH, [1] * WIDTH]


def answer(router, body, steps=3):
    """A stream is read event by event, so that none are merged."""
    router.node.mode, before = "hold", len(router.node.submits)
    with router.sent("/generate", {"input_ids": [1, 2, 3, 4]} | body) as connection:
        router.node.rooms(before + 1)
        reply, data = None, b""
        for index in range(steps):
            send_token(router, index, WIDTH, finish="length" if index == steps - 1 else None)
            if body.get("stream"):
                reply = reply or connection.getresponse()
                data += reply.readline() + reply.readline()
        return events(data + reply.read()) if reply else json.load(connection.getresponse())


def form(content, name="file"):
    return f'--b\r\nContent-Disposition: form-data; name="{name}"; filename="e"\r\n\r\n{content}\r\n--b--\r\n'.encode()


def test_logprobs_are_triples_and_the_first_of_the_prompt_has_none(router):
    meta = answer(router, SCORED, steps=2)["meta_info"]
    assert router.node.submits[0].options.outputs == OutputOptions(True, 2, 2, [7])
    assert meta["input_token_logprobs"] == [[None, 2, None], [-2, 3, None], [-3, 4, None]]
    assert meta["output_token_logprobs"] == [[-4, WORD, None], [-5, WORD + 1, None]]
    top = [[[-at, 10, None], [-at - 0.25, 11, None]] for at in range(6)]
    assert (meta["input_top_logprobs"], meta["output_top_logprobs"]) == ([None, *top[2:4]], top[4:])
    chosen = [[[-at - 0.5, 7, None]] for at in range(6)]
    assert (meta["input_token_ids_logprobs"], meta["output_token_ids_logprobs"]) == ([None, *chosen[2:4]], chosen[4:])


@pytest.mark.parametrize(("start", "listed"), [(None, []), (-1, []), (0, [1, 2, 3, 4]), (3.0, [4])])
def test_the_prompt_is_listed_from_its_start_position(router, chat_tokenizer, start, listed):
    meta = answer(router, {"return_logprob": True, "logprob_start_len": start, "return_text_in_logprobs": True})
    texts = [[token, chat_tokenizer.token_text(token)] for token in listed]
    assert [triple[1:] for triple in meta["meta_info"]["input_token_logprobs"]] == texts
    assert "output_top_logprobs" not in meta["meta_info"]


def test_hidden_states_are_the_prompts_rows_and_then_one_for_each_step(router):
    prompt, *steps = answer(router, {"return_hidden_states": True})["meta_info"]["hidden_states"]
    assert (prompt, steps) == ([[at] * WIDTH for at in range(4)], [[4] * WIDTH, [5] * WIDTH])
    assert answer(router, {"return_hidden_states": "last"})["meta_info"]["hidden_states"] == [5] * WIDTH


def test_a_stream_holds_all_so_far(router):
    body = SCORED | {"return_prompt_token_ids": True, "return_hidden_states": True}
    whole, stream = answer(router, body, 20), answer(router, body | {"stream": True}, 20)
    assert stream[-1]["meta_info"]["hidden_states"] == whole["meta_info"]["hidden_states"]
    assert len(stream) == 20
    for count, event in enumerate(stream, 1):
        assert event["prompt_token_ids"] == [1, 2, 3, 4]
        for name in LISTS:
            assert event["meta_info"][name] == whole["meta_info"][name][: count if "output" in name else None]


def test_deltas_add_up_to_the_whole(start_router):
    router = start_router(incremental_streaming_output=True)
    whole, stream = answer(router, SCORED), answer(router, SCORED | {"stream": True})
    assert "".join(event["text"] for event in stream) == whole["text"] != ""
    assert [event["output_ids"] for event in stream] == [[token] for token in whole["output_ids"]]
    assert [event["meta_info"]["completion_tokens"] for event in stream] == [1, 2, 3]
    for name in LISTS:
        assert [entry for event in stream for entry in event["meta_info"][name]] == whole["meta_info"][name]


def test_a_batch_may_have_options_for_each_prompt(router):
    body = {"text": ["a", "b"], "return_logprob": [False, True], "top_logprobs_num": [0, 3], "rid": ["x", "y"]}
    body |= {"token_ids_logprob": [None, [5]], "custom_logit_processor": ["plug", None]}
    first, second = (result["meta_info"] for result in router.post("/generate", body))
    assert (first["id"], second["id"]) == ("x", "y")
    assert "output_top_logprobs" in second.keys() - first.keys()
    first, second = (submit.options for submit in router.node.submits)
    assert (first.logits_params.processor, first.outputs) == ("plug", None)
    assert (second.logits_params, second.outputs) == (None, OutputOptions(True, None, 3, [5]))


@pytest.mark.parametrize(
    ("rid", "ids"), [("r", ["r_0", "r_1", "r_2", "r_3"]), (["a", "b"], ["a_0", "a_1", "b_0", "b_1"])]
)
def test_results_come_by_prompt_and_then_by_sample(router, rid, ids):
    body = {"input_ids": [[1], [2, 3]], "rid": rid, "sampling_params": {"n": 2, "max_new_tokens": 0}}
    results = router.post("/generate", body | {"return_prompt_token_ids": True})
    assert [result["meta_info"]["id"] for result in results] == ids
    assert [result["prompt_token_ids"] for result in results] == [[1], [1], [2, 3], [2, 3]]
    assert [event["index"] for event in router.stream("/generate", body | {"input_ids": [1], "rid": None})] == [0, 1]


def test_without_a_tokenizer_there_is_no_text(start_router, chat_model, caplog):
    caplog.set_level(logging.INFO)
    router = start_router(RouterHarness(Tokenizer(chat_model, has_text=False), log_requests=True, log_requests_level=3))
    assert router.post("/generate", {"input_ids": [1]}).keys() == {"output_ids", "meta_info"}
    router.settle()
    assert caplog.records[-1].fields["sequences"][0]["output_ids"] == [WORD, 200]


def test_a_file_of_embeddings_is_a_greedy_request(start_router, caplog):
    caplog.set_level(logging.INFO)
    router = start_router(log_requests=True, log_requests_level=3)
    router.post("/generate", {"input_embeds": ROWS})
    router.headers["Content-Type"] = "multipart/form-data; boundary=b"
    assert router.post("/generate_from_file", form(json.dumps(ROWS)))["meta_info"]["prompt_tokens"] == 2
    router.post("/generate_from_file", form(f"\N{BYTE ORDER MARK}{ROWS}\r\n"))
    inline, uploaded, from_windows = router.node.submits
    assert (inline.prompt, inline.options) == (uploaded.prompt, uploaded.options)
    assert from_windows.prompt == uploaded.prompt
    assert (uploaded.sampling.temperature, uploaded.sampling.max_new_tokens) == (0, 512)
    router.settle()
    logged = caplog.records[-1].fields["sequences"][0]
    assert (logged["prompt"], logged["input_ids"], logged["sampling"]["input_embeds"]) == ("", [], True)


@pytest.mark.parametrize("kind", ["multipart/form-data; boundary=b", "multipart/form-data", "application/json"])
def test_a_bad_form_is_refused(router, kind):
    router.headers["Content-Type"] = kind
    files = ["", "[[1]]", "null", '"a"', "[" * 99, f'{ROWS}, "stream": true']
    salted = form(ROWS).removesuffix(b"--b--\r\n") + form("ours", "cache_salt")
    assert router.call("/generate_from_file?lora_path=sql", form(ROWS))[0] == 400
    adapted = form(ROWS).removesuffix(b"--b--\r\n") + form("sql", "lora_path")
    for body in [
        salted,
        adapted,
        b"",
        b"[]",
        b"--b\r\n\xff\r\n",
        form(ROWS, "other"),
        form(ROWS)[:-12],
        *map(form, files),
    ]:
        assert router.call("/generate_from_file", body)[0] == 400, body


@pytest.mark.parametrize(
    ("named", "body"),
    [
        ("logprob_start_len", {"return_logprob": True, "logprob_start_len": 3}),
        ("logprob_start_len", {"logprob_start_len": -2}),
        ("top_logprobs_num", {"return_logprob": True, "top_logprobs_num": 129}),
        ("token_ids_logprob", {"return_logprob": True, "token_ids_logprob": [10**6]}),
        ("token_ids_logprob", {"return_logprob": True, "token_ids_logprob": [1, [2]]}),
        ("token_ids_logprob", {"return_logprob": True, "token_ids_logprob": [1] * 129}),
        ("return_logprob", {"return_logprob": [True, True]}),
        ("return_hidden_states", {"return_hidden_states": "first"}),
        ("custom_logit_processor", {"custom_logit_processor": '{"callable": "80"}'}),
        ("`n`", {"input_ids": [[1], [2]], "sampling_params": [{"n": 1}, {"n": 2}]}),
        ("input_embeds", {"input_embeds": ROWS}),
        ("return_prompt_token_ids", {"input_ids": None, "input_embeds": ROWS, "return_prompt_token_ids": True}),
        ("stream", SCORED | {"input_ids": [1] * 1500, "top_logprobs_num": 128, "stream": True}),
    ],
)
def test_a_bad_option_is_named(router, named, body):
    status, reply = router.call("/generate", {"input_ids": [1, 2]} | body)
    assert (status, reply["object"]) == (400, "error")
    assert named in reply["message"]


def test_logs_show_the_options_but_not_a_clients_text(start_router, caplog):
    caplog.set_level(logging.INFO)
    router = start_router(log_requests=True, log_requests_level=1)
    params = {"logit_bias": {"5": 2}, "min_p": 0.5, "presence_penalty": 1, "custom_params": {"private": 1}}
    router.post("/generate", {"text": "a b c", "sampling_params": params, "custom_logit_processor": "p"} | SCORED)
    router.settle()
    shown = caplog.records[-1].fields["sequences"][0]["sampling"]
    assert shown.items() >= {"bias": {"5": 2}, "min_p": 0.5, "presence_penalty": 1, "processor": "p", "n": 1}.items()
    assert (shown["wanted"]["top"], "processor_params" in shown) == (2, False)
