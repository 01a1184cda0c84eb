"""The default model, with its real weights, through the `openai` client."""

import json
import re
import shlex

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.cluster import cluster, eventually
from tests.support.models import SMOLLM, greedy

openai = pytest.importorskip("openai")

QUESTIONS = [
    "What is the capital of France?",
    "Count from 1 to 20.",
    "Say “thank you” in 日本語 🙂",
    "Name a fruit. " * 30,
]


@pytest.fixture(scope="module")
def smollm():
    with cluster(SMOLLM, step_tokens=100) as client:
        yield client
        client.assert_clean()
        client.assert_no_fallback()


@pytest.fixture(scope="module")
def client(smollm):
    with openai.OpenAI(base_url=f"{smollm.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture(scope="module")
def answers(tokenizer):
    """The prompt's and the answer's tokens, by question."""
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    chats = [tokenizer.apply_chat_template(chat(q), add_generation_prompt=True)["input_ids"] for q in QUESTIONS]
    return {q: (ids, greedy(model, ids, 24, tokenizer.eos_token_id)) for q, ids in zip(QUESTIONS, chats, strict=True)}


def chat(question):
    return [{"role": "user", "content": question}]


def test_concurrent_answers_equal_transformers_cold_and_warm(smollm, answers):
    prompts, expected = zip(*answers.values(), strict=True)
    for _ in range(2):
        assert smollm.generate_at_once(prompts, 24, ignore_eos=False) == list(expected)
    assert smollm.total("kv_bytes_received") == smollm.total("kv_bytes_sent") > 0


@pytest.mark.parametrize("question", QUESTIONS[:3])
def test_a_chat_streamed_or_not_equals_transformers(client, tokenizer, answers, question):
    prompt, answer = answers[question]
    text = tokenizer.decode(answer, skip_special_tokens=True)
    finish = "stop" if answer[-1] == tokenizer.eos_token_id else "length"

    reply = client.chat.completions.create(model=SMOLLM, messages=chat(question), temperature=0, max_tokens=24)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (text, finish)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), len(answer))

    options = {"temperature": 0, "max_completion_tokens": 24, "stream_options": {"include_usage": True}}
    parts = chat([{"type": "text", "text": question}])
    *chunks, last = client.chat.completions.create(model=SMOLLM, messages=parts, stream=True, **options)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    assert (chunks[-1].choices[0].finish_reason, last.choices) == (finish, [])
    assert last.usage.prompt_tokens_details.cached_tokens == (len(prompt) - 1) // 16 * 16


def test_the_client_lists_the_model_completes_and_sees_errors(client):
    assert [model.id for model in client.models.list()] == [SMOLLM]
    reply = client.completions.create(model=SMOLLM, prompt="1, 2, 3, 4,", temperature=0, stop=" 7")
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" 5, 6,", "stop")
    with pytest.raises(openai.BadRequestError, match="9031 tokens > 4096 maximum"):  # the KV pool is the limit
        client.chat.completions.create(model=SMOLLM, messages=chat("hi"), max_tokens=9000)


def test_the_printed_example_is_answered(smollm):
    _, url, *_, body = shlex.split(eventually(lambda: re.search("^curl .*", smollm.up.output(), re.MULTILINE))[0])
    reply = smollm.post(url.removeprefix(smollm.url), json.loads(body) | {"max_tokens": 1})
    assert reply["usage"]["completion_tokens"] == 1


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_it_drafts_for_its_larger_sibling(tokenizer):
    larger = SMOLLM.replace("135M", "360M")
    model = AutoModelForCausalLM.from_pretrained(larger, dtype=torch.float32)
    with cluster(larger, draft_model=SMOLLM, draft_fixed=True, kv_checksum=True) as client:
        for question in [*QUESTIONS, "Write a Python function that reverses a string."]:
            prompt = tokenizer.apply_chat_template(chat(question), add_generation_prompt=True)["input_ids"]
            reply = client.generate(prompt, 48, ignore_eos=False)
            assert reply["output_ids"] == greedy(model, prompt, 48, tokenizer.eos_token_id)
        client.assert_no_fallback()
        stats = eventually(lambda: (node := client.nodes()["decode-0"])["sequences"] == 0 and node["guesses"])
    steps, made, accepted = stats["steps"], stats["made"], stats["accepted"]
    print(f"{accepted} of {made} draft tokens were accepted, in {steps} steps")
    assert accepted > made / 3
