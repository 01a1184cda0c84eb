"""The routes' shapes and options, on a split cluster."""

import json

import pytest
from tokenizers import Tokenizer

from tests.support.cluster import eventually, generate_body
from tests.support.models import EOS, fresh_prompt, greedy


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer.from_file(str(tiny / "tokenizer.json"))


def complete(client, stream, **body):
    """The pieces of text, the finish reason and the usage."""
    body = {"temperature": 0, "ignore_eos": True, "stream_options": {"include_usage": True}} | body
    events = client.stream("/v1/completions", body) if stream else [client.post("/v1/completions", body)]
    choices = [choice for event in events for choice in event["choices"]]
    assert [choice["finish_reason"] for choice in choices[:-1]] == [None] * (len(choices) - 1)
    return [choice["text"] for choice in choices], choices[-1]["finish_reason"], events[-1]["usage"]


def words_follow(reference, count):
    """A prompt whose answer starts with distinct whole words, not bytes."""
    while True:
        answer = greedy(reference, prompt := fresh_prompt(9), count)
        if len(set(answer)) == count and all(282 <= token < EOS for token in answer):
            return prompt, answer


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 1, 60])
def test_a_completion_has_the_references_text(split, reference, tokenizer, stream, max_tokens):
    prompt = fresh_prompt(20)
    pieces, finish, usage = complete(split, stream, prompt=prompt, max_tokens=max_tokens)
    assert ("".join(pieces), finish) == (tokenizer.decode(greedy(reference, prompt, 60)[:max_tokens]), "length")
    assert [usage[f"{kind}_tokens"] for kind in ("prompt", "completion", "total")] == [20, max_tokens, 20 + max_tokens]


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_cuts_at_the_first_token_or_across_the_first_two(split, reference, tokenizer, stream):
    prompt, answer = words_follow(reference, 2)
    first, second = (tokenizer.decode([token]) for token in answer)
    for stop, text, tokens in [(first, "", 1), (first[-1] + second, first[:-1], 2)]:
        pieces, finish, usage = complete(split, stream, prompt=prompt, max_tokens=2000, stop=["never", stop])
        assert ("".join(pieces), finish, usage["completion_tokens"]) == (text, "stop", tokens)

    pieces, finish, _ = complete(split, stream, prompt=prompt, max_tokens=2, stop=second + "!")
    assert ("".join(pieces), finish) == (first + second, "length")  # what was held back comes at the end


@pytest.mark.parametrize("position", [0, 2])
def test_a_stop_token_is_counted_but_not_shown(split, reference, tokenizer, position):
    prompt, answer = words_follow(reference, 3)
    reply = split.generate(prompt, 50, stop_token_ids=[answer[position]])
    assert (reply["output_ids"], reply["text"]) == (answer[: position + 1], tokenizer.decode(answer[:position]))
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": answer[position]}


def test_eos_ends_a_sequence_unless_it_is_ignored(split, reference):
    while EOS not in (answer := greedy(reference, prompt := fresh_prompt(5), 100))[:-1]:
        pass
    assert split.generate(prompt, 100)["output_ids"] == answer
    assert split.generate(prompt, 100, ignore_eos=False)["output_ids"] == answer[: answer.index(EOS) + 1]


def test_a_prompt_is_a_text_or_ids_or_a_list_of_either(split, reference, tokenizer):
    texts = [" ab cd é", " the end"]
    ids = [tokenizer.encode(text).ids for text in texts]
    expected = [tokenizer.decode(greedy(reference, prompt, 8)) for prompt in ids]
    for prompt, count in [(texts[0], 1), (ids[0], 1), (texts, 2), (ids, 2)]:
        reply = split.post("/v1/completions", {"prompt": prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": True})
        assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == list(enumerate(expected[:count]))


def test_generate_streams_cumulative_events_that_end_as_the_whole_reply(split, reference, tokenizer):
    body = generate_body(prompt := fresh_prompt(5), 12) | {"rid": "mine"}
    events, (status, whole) = split.stream("/generate", body), split.call("/generate", body, method="PUT")
    answer = greedy(reference, prompt, 12)

    assert [event["output_ids"] for event in events] == [answer[: n + 1] for n in range(12)]
    assert all(whole["text"].startswith(event["text"]) for event in events)
    assert events[0]["meta_info"]["finish_reason"] is None
    assert min(reply["meta_info"].pop("e2e_latency") for reply in (whole, events[-1])) > 0
    assert all(reply["meta_info"].pop("timings") for reply in (whole, events[-1]))
    counts = {"prompt_tokens": 5, "completion_tokens": 12, "cached_tokens": 0}
    meta = {"id": "mine", "finish_reason": {"type": "length", "length": 12}, "weight_version": "default", **counts}
    assert (status, whole) == (200, events[-1])
    assert whole == {"text": tokenizer.decode(answer), "output_ids": answer, "meta_info": meta}


def test_generate_takes_a_batch_with_options_for_each_prompt(split, reference):
    prompts = [fresh_prompt(4), fresh_prompt(30)]
    params = [generate_body([0], new_tokens)["sampling_params"] for new_tokens in (9, 2)]
    body = {"input_ids": prompts, "sampling_params": params, "rid": "r"}
    expected = [greedy(reference, prompts[0], 9), greedy(reference, prompts[1], 2)]

    replies = split.post("/generate", body)
    assert [(r["meta_info"]["id"], r["output_ids"]) for r in replies] == [("r_0", expected[0]), ("r_1", expected[1])]
    assert {event["index"]: event["output_ids"] for event in split.stream("/generate", body)} == dict(
        enumerate(expected)
    )


def test_no_limit_on_new_tokens_means_up_to_the_context_length(split):
    assert split.generate(fresh_prompt(2040), None)["meta_info"]["finish_reason"] == {"type": "length", "length": 8}


def test_a_body_as_people_send_it_reads_like_a_clean_one(split):
    clean = {"prompt": " ab é", "max_tokens": 5, "temperature": 0}
    nulls = dict.fromkeys(["model", "stop", "seed", "top_p", "logprobs", "stream", "stream_options", "n"])
    padded = (
        clean | nulls | {"user": "me", "frequency_penalty": 0.0, "logprobs": False, "stop": "", "bootstrap_room": 5}
    )
    saved = b"\xef\xbb\xbf" + json.dumps(padded, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode() + b"\r\n"
    assert split.post("/v1/completions", saved)["choices"] == split.post("/v1/completions", clean)["choices"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_work(split, stream):
    retractions = split.total("retractions")
    with split.abandon("/generate", generate_body([fresh_prompt(1) for _ in range(3)], 2000) | {"stream": stream}):
        eventually(lambda: split.nodes()["decode-0"]["sequences"] == 3)
    split.assert_clean()
    assert split.total("retractions") == retractions  # had they run on, they would have outgrown the pool


def test_clients_that_leave_at_any_moment_leave_nothing_behind(split, reference):
    for n in range(200):
        with split.abandon("/generate", generate_body(fresh_prompt(1 + 3 * n), 1000) | {"stream": True}):
            for _ in range(n % 5):
                split.nodes()
    split.assert_clean()
    prompts = [fresh_prompt(2040), fresh_prompt(2040)]  # together, the whole pool
    assert split.generate_at_once(prompts, 8) == [greedy(reference, prompt, 8) for prompt in prompts]
