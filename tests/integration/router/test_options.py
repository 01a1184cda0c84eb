"""What the router makes of each option. What nodes make of it is tested on real clusters."""

import json
import shutil

import numpy as np
import pytest

from kvrelay.protocol.errors import OperatorError
from kvrelay.protocol.messages import SequenceUpdate, SequenceUpdates
from kvrelay.protocol.sampling_params import LogitsProcessorParams
from kvrelay.router.generation.options import read_sampling_defaults
from kvrelay.router.tokenizer import Tokenizer
from tests.support.cluster import events
from tests.support.models import EOS, VOCAB
from tests.support.router_harness import WORD, RouterHarness

PATH = "/v1/completions"
FIM = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]


def submitted(router, body, path=PATH):
    """The message that the request becomes."""
    router.node.mode, before = "hold", len(router.node.submits)
    with router.sent(path, {"prompt": "a"} | body):
        router.node.rooms(before + 1)
    return router.node.submits[before]


def refusal(router, body, path=PATH):
    status, reply = router.call(path, {"prompt": "a"} | body)
    assert status == 400, reply
    return reply.get("message") or reply["error"]["message"]


def streamed(router, body, groups):
    """The choices of the chunks, if the node sends these groups of tokens."""
    router.node.mode, before = "hold", len(router.node.submits)
    with router.sent(PATH, {"prompt": "a", "stream": True, "max_tokens": 99} | body) as connection:
        room = router.node.rooms(before + 1)[-1]
        router.node.tell(*(SequenceUpdates([SequenceUpdate(room, each, 0, None)]) for each in groups[:-1]))
        router.node.tell(
            SequenceUpdates([SequenceUpdate(room, groups[-1], 0, "stop" if EOS in groups[-1] else "length")])
        )
        return [chunk["choices"][0] for chunk in events(connection.getresponse().read())]


@pytest.fixture
def folder(chat_model, tmp_path):
    return shutil.copytree(chat_model, tmp_path / "model")


def test_a_request_that_changes_nothing_has_no_sequence_options(router):
    neutral = {"n": 1, "frequency_penalty": 0, "repetition_penalty": 1, "logit_bias": {}, "custom_params": {}}
    neutral |= {"logprobs": None, "suffix": "", "best_of": 1, "min_tokens": 0, "stop_regex": "", "min_p": 0.1}
    assert submitted(router, neutral).options is None


def test_a_choices_last_chunk_names_what_stopped_it(router, chat_tokenizer):
    word = chat_tokenizer.token_text(WORD)
    for body, tokens, matched, reason in [
        ({}, [WORD, EOS], EOS, None),
        ({"stop_token_ids": [WORD]}, [WORD], WORD, WORD),
        ({"stop": word}, [WORD], word, word),
        ({}, [WORD], None, None),
    ]:
        last = streamed(router, body, [tokens])[-1]
        assert (last["matched_stop"], last["stop_reason"]) == (matched, reason)


def test_the_last_hidden_state_can_be_asked_for_by_name(router):
    assert submitted(router, {"return_hidden_states": "last"}).options.outputs.states_from == 0


def test_logits_processor_params_reach_the_node(router):
    body = {"logit_bias": {"7": -100}, "repetition_penalty": 1.5, "frequency_penalty": -2, "presence_penalty": 0.5}
    body |= {"min_tokens": 3, "custom_logit_processor": "mine", "custom_params": {"x": 2.0}, "top_k": 2.0}
    assert submitted(router, body).options.logits_params == LogitsProcessorParams(
        {7: -100}, 1.5, -2, 0.5, "mine", b'{"x":2.0}', 3
    )


def test_whole_numbers_may_have_a_point(router):
    body = {"prompt": [1, 2], "max_tokens": 5, "top_k": 3, "seed": 7, "stop_token_ids": [9], "logprobs": 2, "n": 2}
    one, other = submitted(router, body), submitted(router, json.loads(json.dumps(body), parse_int=float))
    assert (one.prompt, one.sampling, one.options) == (other.prompt, other.sampling, other.options)
    for name, value in (("max_tokens", 2.5), ("max_tokens", "2"), ("temperature", "nan"), ("prompt", [1, "2"])):
        assert name in refusal(router, {name: value})


def test_choices_share_one_message_and_differ_in_their_seeds(router):
    submit = submitted(router, {"n": 128, "seed": 5})
    assert len({submit.sampling.seed, *(sibling.seed for sibling in submit.siblings)}) == 128
    assert (submit.sampling.seed, len(router.node.submits)) == (5, 1)


@pytest.mark.parametrize(
    ("saved", "flags", "body", "expected"),
    [
        ({}, {}, {}, (0.6, 0.9, 20, 0.05, 1.1)),
        ({}, {}, {"temperature": 0, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}, (0, 1, 0, 0, None)),
        ({}, {}, {"top_p": 0}, (0, 1, 20, 0.05, 1.1)),
        ({}, {"sampling_defaults": "openai"}, {}, (1, 1, 0, 0, None)),
        ({"do_sample": False, "top_k": None}, {}, {}, (0, 0.9, 0, 0.05, 1.1)),
        ({"do_sample": False}, {}, {"temperature": 2}, (2, 0.9, 20, 0.05, 1.1)),
    ],
)
def test_the_models_defaults_fill_in_what_a_request_leaves_out(start_router, folder, saved, flags, body, expected):
    config = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": 0.05, "repetition_penalty": 1.1}
    (folder / "generation_config.json").write_text(json.dumps(config | saved))
    submit = submitted(start_router(RouterHarness(Tokenizer(folder), **flags)), body)
    sampling, penalty = submit.sampling, submit.options and submit.options.logits_params.repetition_penalty
    assert (sampling.temperature, sampling.top_p, sampling.top_k, sampling.min_p, penalty) == expected


def test_the_models_minimum_stops_and_banned_tokens_are_defaults_but_its_limits_are_not(start_router, folder):
    saved = {"max_new_tokens": 30, "min_new_tokens": 20, "stop_strings": [" as"], "max_length": 20, "num_beams": 1}
    saved |= {"suppress_tokens": [5], "bad_words_ids": [[6], [EOS]], "sequence_bias": [[[7], 2.5]], "eos_token_id": EOS}
    (folder / "generation_config.json").write_text(json.dumps(saved))
    router, chat = start_router(RouterHarness(Tokenizer(folder))), {"messages": [{"role": "user", "content": "a"}]}
    stopped = [router.post(PATH, {"prompt": "a"} | own)["choices"][0]["matched_stop"] for own in ({}, {"stop": []})]
    assert stopped == [" as", None]
    submit = submitted(router, chat, "/v1/chat/completions")
    room = submitted(start_router(), chat, "/v1/chat/completions").sampling.max_new_tokens
    assert submit.sampling.max_new_tokens == room > 50
    assert submit.options.logits_params == LogitsProcessorParams({5: -100, 6: -100, 7: 2.5}, min_new_tokens=20)
    submit = submitted(
        router, chat | {"max_tokens": 99, "min_tokens": 0, "logit_bias": {"5": 0}}, "/v1/chat/completions"
    )
    assert (submit.sampling.max_new_tokens, submit.options.logits_params) == (
        99,
        LogitsProcessorParams({5: 0, 6: -100, 7: 2.5}),
    )
    assert [submitted(router, own).options.logits_params.min_new_tokens for own in ({}, {"regex": "a"})] == [16, 0]
    (folder / "generation_config.json").write_text(json.dumps({"max_length": 50, "min_length": 25}))
    submit = submitted(start_router(RouterHarness(Tokenizer(folder))), chat, "/v1/chat/completions")
    assert (submit.sampling.max_new_tokens, submit.options.logits_params.min_new_tokens) == (
        room,
        25 - len(submit.prompt),
    )


def test_defaults_that_cannot_be_followed_are_refused_at_the_start(start_router, folder):
    for name, value in [("num_beams", 4), ("top_p", 2), ("no_repeat_ngram_size", 3), ("bad_words_ids", [[1, 2]])]:
        (folder / "generation_config.json").write_text(json.dumps({name: value, "typical_p": 1.0}))
        with pytest.raises(OperatorError, match=rf"{name}.*--sampling-defaults"):
            read_sampling_defaults(Tokenizer(folder))
    assert submitted(start_router(RouterHarness(Tokenizer(folder), sampling_defaults="openai")), {}).options is None


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ({"stop_regex": r"\d+\."}, "go 1 on "),
        ({"stop_regex": [r"\d+\."], "no_stop_trim": True}, "go 1 on 23."),
        ({"stop_regex": r"\d\d", "stop": "n 2"}, "go 1 o"),
        ({"stop": "1 o", "include_stop_str_in_output": True}, "go 1 o"),
        ({"stop_regex": r"end.*!"}, "go 1 on 23. end"),
    ],
)
def test_a_stop_does_not_depend_on_how_tokens_are_grouped(router, chat_tokenizer, body, text):
    tokens = [*chat_tokenizer.encode("go 1 on 23. end", 99), EOS]
    for size in (1, 3, 99):
        chunks = streamed(router, body, [tokens[at : at + size] for at in range(0, len(tokens), size)])
        assert ("".join(chunk["text"] for chunk in chunks), chunks[-1]["finish_reason"]) == (text, "stop")


def test_a_stop_token_is_kept_with_no_stop_trim(router, chat_tokenizer):
    assert streamed(router, {"no_stop_trim": True}, [[300, EOS]])[0]["text"] == chat_tokenizer.decode([300, EOS])


def test_a_pattern_that_takes_too_long_fails_its_request_alone(router, chat_tokenizer):
    router.node.mode = "hold"
    with router.sent(PATH, {"prompt": "a", "max_tokens": 99, "stop_regex": r"(a|aa)+\1b\d"}) as connection:
        [room] = router.node.rooms(1)
        router.node.tell(SequenceUpdates([SequenceUpdate(room, chat_tokenizer.encode("a" * 60 + "b!", 99), 0, None)]))
        reply = connection.getresponse()
        assert (reply.status, b"`stop_regex`" in reply.read()) == (400, True)
    assert router.node.aborted == [room]


def test_a_stream_interval_merges_all_but_the_first_token(router, chat_tokenizer):
    chunks = streamed(router, {"stream_interval": 3}, [[300]] * 9)
    assert [chunk["text"] for chunk in chunks] == [chat_tokenizer.decode([300] * count) for count in (1, 3, 3, 2)]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"prompt": ["a"] * 33, "n": 128}, "4096"),
        ({"prompt": ["a"] * 19, "n": 128}, "2432 choices"),
        ({"best_of": 3, "n": 2}, "best_of"),
        ({"logprobs": 129}, "logprobs"),
        ({"logprobs": 128, "n": 5, "max_tokens": 2000}, "1048576 logprobs"),
        ({"logprobs": 128, "echo": True, "prompt": [[1] * 2000] * 5}, "1048576 logprobs"),
        ({"return_hidden_states": True, "n": 40, "max_tokens": 2000}, "return_hidden_states"),
        ({"min_tokens": 17}, "min_tokens"),
        ({"min_tokens": 1, "min_new_tokens": 2}, "differ"),
        ({"regex": "a", "ignore_eos": True}, "`ignore_eos` cannot go with `regex`"),
        ({"regex": "a", "min_tokens": 2}, "`min_tokens` cannot go with `regex`"),
        ({"custom_logit_processor": '{"callable": "80049500"}'}, "code is never run"),
        ({"custom_params": {"a": 1}}, "custom_logit_processor"),
        ({"custom_logit_processor": "a", "custom_params": {"a": "a" * 2**14}}, "custom_params"),
        ({"suffix": "b"}, "--completion-template"),
        ({"suffix": "b", "echo": True}, "echo"),
        ({"suffix": "b", "truncate_prompt_tokens": 9}, "`truncate_prompt_tokens`"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_what_cannot_be_done_is_refused_by_name(router, body, cause):
    assert cause in refusal(router, body)
    assert not router.node.submits


def test_an_answer_without_a_limit_ends_where_its_logprobs_would_pass_theirs(router):
    body = {"text": "a", "sampling_params": {"max_new_tokens": None, "n": 8}, "return_logprob": True}
    assert submitted(router, body | {"top_logprobs_num": 127}, "/generate").sampling.max_new_tokens == 1024


def test_a_suffix_goes_between_the_models_markers(start_router, folder):
    saved = json.loads((folder / "tokenizer.json").read_text())
    saved["model"] |= {"vocab": dict(list(saved["model"]["vocab"].items())[:256]), "merges": []}
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", "additional_special_tokens": FIM})
    )
    tokenizer = Tokenizer(folder)
    router, expected = start_router(RouterHarness(tokenizer)), (FIM[0], "a", FIM[1], "b", FIM[2])
    assert submitted(router, {"suffix": "b"}).prompt == [tokenizer.vocabulary[token] for token in expected]
    assert FIM[2] in refusal(router, {"suffix": f"b{FIM[2]}"})
    assert "not of ids" in refusal(router, {"prompt": [1], "suffix": "b"})
    assert "qwen_coder" in refusal(
        start_router(RouterHarness(tokenizer, completion_template="qwen_coder")), {"suffix": "b"}
    )


def test_the_ids_of_embeddings_are_equal_as_far_as_the_rows_are(router):
    rows = np.random.default_rng(0).normal(size=(5, 64)).astype("<f4")
    changed = rows.copy()
    changed[2, 63] += 1e-6
    one, other = (submitted(router, {"input_embeds": each.tolist()}, "/generate") for each in (rows, changed))
    assert [a == b for a, b in zip(one.prompt, other.prompt, strict=True)] == [True, True, False, False, False]
    assert (one.options.embeds, min(one.prompt) >= VOCAB) == (rows.tobytes(), True)
    for bad in ([[0] * 63], [[1e39] * 64], [[None] * 64], [0] * 64, [[0] * 64] * 2049, "a"):
        assert "input_embeds" in refusal(router, {"input_embeds": bad}, "/generate")


@pytest.mark.parametrize("root", ["", "/v1"])
def test_text_goes_to_tokens_and_back(router, chat_tokenizer, root):
    texts = ["a cab é🙂", "", "b" * 3000]
    ids = [chat_tokenizer.encode(text, 9999) for text in texts]
    for prompt, tokens, count in ((texts, ids, [*map(len, ids)]), (texts[0], ids[0], len(ids[0])), ("", [], 0)):
        reply = router.post(f"{root}/tokenize", {"prompt": prompt, "model": None})
        assert reply == {"tokens": tokens, "count": count, "max_model_len": 2048}
        assert router.post(f"{root}/detokenize", {"tokens": tokens}) == {"text": prompt, "prompt": prompt}
    assert "2097152" in refusal(router, {"prompt": ["a" * 2**20] * 3}, f"{root}/tokenize")
    assert "`prompt` is a text" in refusal(router, {"prompt": [1]}, f"{root}/tokenize")
    for bad in ([VOCAB], [-1], ["a"], "a", [[1], 2]):
        assert "`tokens`" in refusal(router, {"tokens": bad}, f"{root}/detokenize")


def test_a_chat_is_tokenized_as_it_would_be_sent(router):
    body = {"prompt": None, "messages": [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]}
    assert router.post("/tokenize", body)["tokens"] == submitted(router, body, "/v1/chat/completions").prompt


def test_without_a_tokenizer_all_that_needs_text_is_refused(start_router, folder):
    for path in folder.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(OperatorError, match="--skip-tokenizer-init"):
        Tokenizer(folder)
    router = start_router(RouterHarness(Tokenizer(folder, has_text=False)))
    needs = [{"stop": "a"}, {"stop_regex": "a"}, {"regex": "a"}]
    for path, body in [
        *(("/generate", {"input_ids": [1], "sampling_params": each}) for each in needs),
        ("/generate", {"text": "a"}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}),
        ("/v1/embeddings", {"input": "a"}),
        *((path, {"prompt": [1]}) for path in (PATH, "/tokenize", "/detokenize")),
    ]:
        assert "--skip-tokenizer-init" in refusal(router, body, path)
