"""Generating, embedding and scoring, against `transformers`."""

import asyncio
import io
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from kvrelay import Engine, RequestError
from kvrelay.client.inference import ENCODE_FIELDS, GENERATE_FIELDS
from kvrelay.router.native.encode import EncodeRequest
from kvrelay.router.native.generate import GenerateRequest
from tests.e2e.client.helpers import SMALL, await_idle, interrupted_once, next_logprobs, params, total
from tests.support.answers import assert_same
from tests.support.cluster import Client, eventually
from tests.support.models import fresh_prompt, greedy, random_model, save

ENDLESS = params(2000)


def over_http(engine):
    return Client(int(engine.url.rpartition(":")[2]), admin_key="client")


def counted(engine, series):
    with over_http(engine).open("/metrics") as reply:
        return sum(map(float, re.findall(rf"^\S*{series}\S* (\S+)$", reply.read().decode(), re.MULTILINE)))


def test_answers_are_handed_off_and_equal_transformers(engine, reference):
    prompts, before = [fresh_prompt(40), fresh_prompt(40)], total(engine, "kv_bytes_received")
    expected = [greedy(reference, prompt, 6) for prompt in prompts]
    assert engine.generate(input_ids=prompts[0], sampling_params=params(6))["output_ids"] == expected[0]
    for batch in (torch.tensor(prompts), [*map(np.array, prompts)], tuple(prompts)):
        assert [each["output_ids"] for each in engine.generate(None, params(6), batch)] == expected
    assert engine.generate([], params(6)) == []
    assert total(engine, "kv_bytes_received") > before


def test_a_batch_gets_what_the_router_gives_for_it_whole(engine):
    texts = ["one", "two words", "and then three"]
    each = {"return_logprob": [True, False, True], "top_logprobs_num": [2, 0, 1], "token_ids_logprob": [5, 6, 7]}
    for sampling in (params(4, n=2, temperature=1, sampling_seed=3), [params(2), params(3), params(4)]):
        whole = over_http(engine).post("/generate", {"text": texts, "sampling_params": sampling, **each})
        assert_same(engine.generate(texts, sampling, **each), whole)
    assert [result["meta_info"]["id"] for result in engine.generate(texts, params(1), rid="r")] == ["r_0", "r_1", "r_2"]


def test_every_field_of_the_routes_is_a_keyword():
    assert set(GenerateRequest.__struct_fields__) - GENERATE_FIELDS == {"text", "sampling_params", "stream"}
    assert set(EncodeRequest.__struct_fields__) - ENCODE_FIELDS == {"text", "encoding_format"}  # only "float"


def test_a_batch_beyond_the_routers_and_the_nodes_limits_comes_back_in_order(engine, reference):
    prompts, refused = [fresh_prompt(3) for _ in range(1100)], counted(engine, 'status="429"')
    results = engine.generate(input_ids=prompts, sampling_params=params(1))
    with torch.inference_mode():
        expected = reference(torch.tensor(prompts)).logits[:, -1].argmax(-1, keepdim=True).tolist()
    assert [each["output_ids"] for each in results] == expected
    assert counted(engine, 'status="429"') > refused


def test_a_batch_may_be_larger_than_a_body(engine):
    padding = "x" * 2**20  # the router reads this field, and then ignores it
    assert len(engine.generate(["a"] * 17, params(1), bootstrap_host=[padding] * 17)) == 17


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "exactly one of `prompt`"),
        ({"prompt": "a", "return_logprobs": True}, "`generate` does not support `return_logprobs`"),
        ({"prompt": "a", "sampling_params": {"temprature": 1}}, "^`sampling_params` has no field 'temprature'"),
        ({"prompt": "a", "sampling_params": {"stop": object()}}, "object cannot be sent as JSON"),
        ({"prompt": "a", "sampling_params": {"temperature": float("nan")}}, "Out of range float"),
        ({"prompt": "a", "sampling_params": {"logit_bias": {(1, 2): 1}}}, "cannot be sent as JSON"),
        ({"prompt": ["a", "b"], "return_logprob": [True]}, "`return_logprob` has 1 entries for 2 prompts"),
        ({"prompt": ["a", "b"], "sampling_params": [{"n": 2}, {}]}, "the same `n`"),
        ({"prompt": [["a", "b"]]}, "not of lists of them"),
        ({"input_ids": [[1], [2], [10**6]], "sampling_params": ENDLESS}, "^prompt 2: "),
    ],
)
def test_bad_input_is_refused_by_name(engine, arguments, cause):
    for stream in (False, True):
        with pytest.raises(RequestError, match=cause) as caught:
            list(engine.generate(**arguments, stream=stream))
        assert caught.value.status == 400


def test_a_streams_events_grow_and_are_numbered_through_the_batch(engine, reference):
    prompts = [fresh_prompt(20), fresh_prompt(9)]
    events = list(engine.generate(input_ids=prompts, sampling_params=params(30, n=2), stream=True))
    last = {event["index"]: event["output_ids"] for event in events}
    assert last == {index: greedy(reference, prompts[index // 2], 30) for index in range(4)}
    assert len(events) > 4
    assert all(event["output_ids"] == last[event["index"]][: len(event["output_ids"])] for event in events)


def drop_a_stream(engine):
    for _ in engine.generate("a", ENDLESS, stream=True):
        break


def drop_an_async_stream(engine):
    async def main():
        async for _ in await engine.async_generate("a", ENDLESS, stream=True):
            break

    asyncio.run(main())


def cancel_a_task(engine):
    async def main():
        task = asyncio.create_task(engine.async_generate("a", ENDLESS))
        await asyncio.to_thread(eventually, lambda: total(engine, "sequences"))
        task.cancel()

    asyncio.run(main())


def press_ctrl_c(engine):
    with interrupted_once(lambda: total(engine, "sequences")):
        engine.generate("a", ENDLESS)


def shut_down(engine):
    with ThreadPoolExecutor(1) as thread:
        with Engine(url=engine.url, api_key="client") as other:
            answer = thread.submit(other.generate, "a", ENDLESS)
            eventually(lambda: total(engine, "sequences"))
        with pytest.raises(RequestError, match="shut down"):
            answer.result()


@pytest.mark.parametrize("leave", [drop_a_stream, drop_an_async_stream, cancel_a_task, press_ctrl_c, shut_down])
def test_a_caller_that_leaves_aborts_its_request(engine, leave):
    before = counted(engine, 'status="499"')
    leave(engine)
    eventually(lambda: counted(engine, 'status="499"') == before + 1)
    await_idle(engine)


def test_a_request_is_aborted_by_its_name(engine):
    stream = engine.generate("a", ENDLESS, rid="mine", stream=True)
    next(stream)
    engine.abort_request("mine")
    assert list(stream)[-1]["meta_info"]["finish_reason"]["type"] == "abort"


def test_threads_and_event_loops_share_an_engine(engine, reference):
    async def as_in_a_notebook(prompt):
        arguments = {"input_ids": prompt, "sampling_params": params(5)}
        events = [event async for event in await engine.async_generate(**arguments, stream=True)]
        results = engine.generate(**arguments), await engine.async_generate(**arguments), events[-1]
        return [result["output_ids"] for result in results]

    prompts = [fresh_prompt(10) for _ in range(6)]
    with ThreadPoolExecutor(6) as threads:
        answers = list(threads.map(lambda prompt: asyncio.run(as_in_a_notebook(prompt)), prompts))
    assert answers == [[greedy(reference, prompt, 5)] * 3 for prompt in prompts]


@pytest.mark.parametrize(
    ("prompts", "is_terminal", "is_shown"), [(32, True, True), (31, True, False), (32, False, False)]
)
def test_a_large_batch_shows_its_progress_on_a_terminal(engine, monkeypatch, prompts, is_terminal, is_shown):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    engine.generate(["a"] * prompts, params(1))
    assert "32/32" in screen.getvalue() if is_shown else not screen.getvalue()


def test_a_session_keeps_its_turns(engine, reference):
    session, first, second = engine.open_session(1000), fresh_prompt(8), fresh_prompt(4)
    said = engine.generate(None, params(3), first, rid="a", session_params={"id": session})["output_ids"]
    turn = {"input_ids": [second], "sampling_params": params(3), "session_params": {"id": session, "rid": "a"}}
    assert engine.generate(**turn)[0]["output_ids"] == greedy(reference, first + said + second, 3)
    engine.close_session(session)
    with pytest.raises(RequestError, match="session"):
        engine.generate(**turn)


def test_embeddings_equal_transformers(engine, reference, tiny):
    texts, tokenizer = ["a cat", "two dogs"], AutoTokenizer.from_pretrained(tiny)
    states = [reference.model(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0, -1] for text in texts]
    expected = [pytest.approx((state / state.norm()).tolist(), abs=1e-4) for state in states]
    assert [each["embedding"] for each in engine.encode(texts)] == expected
    assert asyncio.run(engine.async_encode(input_ids=tokenizer.encode(texts[0])))["embedding"] == expected[0]


def test_scores_are_the_labels_probabilities(engine, reference, tiny):
    query, items, labels = fresh_prompt(9), [fresh_prompt(3), fresh_prompt(5)], [7, 3, 500]
    after = torch.stack([next_logprobs(reference, query + item)[labels] for item in items])
    result = engine.score(query, items, labels, return_token_logprobs=True)
    torch.testing.assert_close(torch.tensor(result.scores), after.exp(), rtol=1e-3, atol=0)
    torch.testing.assert_close(torch.tensor(result.token_logprobs), after, rtol=0, atol=1e-3)
    assert result.prompt_tokens == 26

    tokenizer, own = AutoTokenizer.from_pretrained(tiny), [[1, 2], [3, 4, 5]]
    result = asyncio.run(engine.async_score("?", ["a", "b"], own, apply_softmax=True, item_first=True, temperature=2))
    for text, labels, scores in zip(["a?", "b?"], own, result.scores, strict=True):
        expected = (next_logprobs(reference, tokenizer.encode(text))[labels] / 2).softmax(-1)
        assert scores == pytest.approx(expected.tolist(), abs=1e-3)


def test_what_the_model_cannot_do_is_refused_by_name(engine):
    with pytest.raises(RequestError, match="needs `label_token_ids`"):
        engine.score("a", ["b"])
    with pytest.raises(RequestError, match="all be texts"):
        engine.score("a", [[1]], [1])
    with pytest.raises(RequestError, match="`rerank` needs a classification head"):
        engine.rerank([["a", "b"]])
    with pytest.raises(RequestError, match="no experts"):
        engine.start_expert_distribution_record()


@pytest.mark.long
def test_a_classifier_scores_and_reranks(tmp_path):
    body = random_model(num_labels=2).model
    model = AutoModelForSequenceClassification.from_config(body.config, dtype=torch.float32).eval()
    tokenizer, documents = AutoTokenizer.from_pretrained(save(model, tmp_path)), [" a cat", " two dogs"]
    logits = [model(torch.tensor([tokenizer("pets", each).input_ids])).logits[0] for each in documents]
    with Engine(model=tmp_path, prefill=0, **SMALL) as engine:
        expected = [pytest.approx(each.tolist(), abs=1e-3) for each in logits]
        assert [each["embedding"] for each in engine.rerank([("pets", each) for each in documents])] == expected
        assert engine.score("pets", documents).scores == expected
        shares = [pytest.approx(each.softmax(-1).tolist(), abs=1e-3) for each in logits]
        assert engine.score("pets", documents, apply_softmax=True).scores == shares
        with pytest.raises(RequestError, match="cannot generate"):
            engine.generate("a")


@pytest.mark.long
def test_experts_are_counted_and_updated_by_their_names_in_memory(tmp_path):
    with Engine(model=save(random_model("mixtral"), tmp_path), prefill=0, **SMALL) as engine:
        engine.start_expert_distribution_record()
        engine.generate(None, params(1), fresh_prompt(10))
        engine.stop_expert_distribution_record()
        assert sum(engine.dump_expert_distribution_record()["nodes"][0]["layers"][0]["tokens"]) == 2 * 10
        trained, prompt = random_model("mixtral", seed=1), fresh_prompt(10)
        engine.update_weights_from_tensor(trained.named_parameters())
        assert engine.generate(None, params(8), prompt)["output_ids"] == greedy(trained, prompt, 8)
