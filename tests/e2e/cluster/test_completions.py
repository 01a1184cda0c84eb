"""Logprobs, echo and several choices on `/v1/completions`, through the `openai` client."""

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.models import fresh_prompt, greedy

openai = pytest.importorskip("openai")

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls this route

FIELDS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


@pytest.fixture
def complete(split, colocated):
    """What generates nothing is not handed off, which the split cluster would take for a fallback."""
    with openai.OpenAI(api_key="unused", max_retries=0) as client:

        def create(prompt, **options):
            url = (colocated if options.get("max_tokens") == 0 else split).url
            options = {"temperature": 0, "extra_body": {"ignore_eos": True}} | options
            return client.copy(base_url=f"{url}/v1").completions.create(model="default", prompt=prompt, **options)

        yield create


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return AutoTokenizer.from_pretrained(tiny)


@torch.inference_mode()
def assert_scored(logprobs, reference, ids, start, top):
    """They are those of `ids[start:]`."""
    rows = reference(torch.tensor([ids])).logits[0].log_softmax(-1)
    assert [len(getattr(logprobs, name)) for name in FIELDS] == [len(ids) - start] * 4
    for at, name, own, likeliest in zip(
        range(start, len(ids)), *(getattr(logprobs, f) for f in FIELDS[:3]), strict=True
    ):
        if at == 0:
            assert own is likeliest is None
            continue
        shown = list(dict.fromkeys([*rows[at - 1].topk(top).indices.tolist(), ids[at]]))
        assert list(likeliest.values()) == pytest.approx(rows[at - 1, shown].tolist(), abs=1e-3)
        assert likeliest[name] == own


@pytest.mark.parametrize(("echo", "new_tokens", "top"), [(False, 9, 5), (True, 9, 0), (True, 0, 128), (True, 1, 1)])
def test_logprobs_are_those_of_transformers_also_for_a_cached_prompt(complete, reference, echo, new_tokens, top):
    prompts = [fresh_prompt(50), fresh_prompt(1), fresh_prompt(17)]
    for _ in range(2):
        reply = complete(prompts, echo=echo, max_tokens=new_tokens, logprobs=top)
        for prompt, choice in zip(prompts, reply.choices, strict=True):
            ids = prompt + (greedy(reference, prompt, new_tokens) if new_tokens else [])
            assert_scored(choice.logprobs, reference, ids, 0 if echo else len(prompt), top)
            assert choice.finish_reason == "length"


@pytest.mark.parametrize("options", [{"echo": True}, {"echo": True, "max_tokens": 0}, {"stop": " "}, {"n": 2}])
def test_a_streams_chunks_add_up_to_the_whole_reply(complete, options):
    options = {"max_tokens": 20, "logprobs": 2, "temperature": 1, "seed": 3} | options
    prompt = "a cab é🙂 " * 5
    chunks = [chunk.choices[0] for chunk in complete(prompt, stream=True, **options)]
    for whole in complete(prompt, **options).choices:
        own = [chunk for chunk in chunks if chunk.index == whole.index]
        assert "".join(chunk.text for chunk in own) == whole.text
        assert whole.text.startswith(prompt) == ("echo" in options)
        for name in ("tokens", "token_logprobs", "text_offset"):
            joined = [value for chunk in own for value in getattr(chunk.logprobs, name)]
            assert joined == pytest.approx(getattr(whole.logprobs, name), abs=1e-3)


def test_an_offset_is_where_the_tokens_text_stands(complete):
    [choice] = complete("a cab é🙂 ab", echo=True, logprobs=0, max_tokens=40).choices
    places = zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True)
    words = [(token, at) for token, at in places if not token.startswith("bytes:")]
    assert len(words) > 20
    assert all(choice.text[at:].lstrip("�").startswith(token) for token, at in words)
    assert "bytes:\\xf0" in choice.logprobs.tokens


def test_echo_alone_gives_the_prompt_before_its_completion(complete, reference, tokenizer):
    prompt = [*fresh_prompt(20), 300]
    for new_tokens, ids in ((0, prompt), (5, prompt + greedy(reference, prompt, 5))):
        [choice] = complete(prompt, echo=True, max_tokens=new_tokens).choices
        assert (choice.text, choice.logprobs) == (tokenizer.decode(ids), None)


def test_choices_come_by_prompt_and_usage_counts_each_prompt_once(complete, split):
    prompts, options = [fresh_prompt(33), fresh_prompt(21)], {"temperature": 1, "seed": 1, "max_tokens": 6}
    computed = split.total("prompt_tokens_computed")
    reply = complete(prompts, n=3, best_of=3, **options)
    assert split.total("prompt_tokens_computed") - computed == reply.usage.prompt_tokens == 54
    assert ([choice.index for choice in reply.choices], reply.usage.completion_tokens) == ([*range(6)], 36)
    texts = [choice.text for choice in reply.choices]
    assert len(set(texts)) == 6
    assert texts[::3] == [choice.text for choice in complete(prompts, **options).choices]


def test_the_hidden_state_is_the_one_that_gave_the_last_token(complete, reference):
    prompt, extra = fresh_prompt(20), {"return_hidden_states": True, "ignore_eos": True}
    ids = prompt + greedy(reference, prompt, 4)
    expected = reference.model(torch.tensor([ids[:-1]])).last_hidden_state[0, -1].tolist()
    *_, last = complete(prompt, max_tokens=4, extra_body=extra, stream=True)
    for reply in (last, complete(prompt, max_tokens=4, extra_body=extra)):
        assert reply.choices[0].hidden_states == pytest.approx(expected, abs=1e-3)
