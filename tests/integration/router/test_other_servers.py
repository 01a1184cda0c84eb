"""A field that changes the answer in another server is applied or refused by name. Others are harmless."""

from unittest.mock import patch

import pytest

from kvrelay.router.generation import options
from tests.support.chat import TOOLS
from tests.support.router_harness import BODIES
from tests.support.scripted_router import HELLO, PATH, ScriptedRouter, marked_tokenizer

COMPLETIONS = "/v1/completions"


@pytest.fixture
def actor(start_router, chat_model, tmp_path):
    return start_router(ScriptedRouter(marked_tokenizer(chat_model, tmp_path)))


def with_options(path, options):
    return BODIES[path] | ({"sampling_params": options} if path == "/generate" else options)


def test_reasoning_is_switched_in_every_servers_words(actor):
    for field, off, on in [
        ("enable_thinking", False, True),
        ("think", False, "high"),
        ("thinking", {"type": "disabled"}, {"type": "enabled"}),
        ("thinking", False, {"type": "adaptive"}),
        ("reasoning", {"enabled": False, "effort": "low"}, {"effort": "low"}),
        ("reasoning", {"effort": "none"}, {"enabled": True}),
        ("thinking_token_budget", 0, -1),
        ("thinking_budget", 0, 50),
    ]:
        assert actor.prompt(**{field: off}).endswith("assistant:<think></think>"), field
        assert actor.prompt(max_tokens=50, **{field: on}).endswith("assistant:"), field
    assert "contradict" in actor.refusal(enable_thinking=True, reasoning_effort="none")
    for field, value in [
        ("thinking_token_budget", 9),
        ("thinking_budget", 9),
        ("reasoning_budget_tokens", 9),
        ("thinking", {"type": "enabled", "budget_tokens": 9}),
        ("reasoning", {"max_tokens": 9}),
    ]:
        lines = ["<think>" + "a~" * count + "</think>b" for count in (9, 10)]
        assert actor.allowed(lines, **{field: value}) == lines[:1], field
    assert "`thinking.budget_tokens`" in actor.refusal(thinking={"budget_tokens": -2})


def test_a_model_that_does_not_reason_takes_only_what_changes_nothing(start_router, chat_tokenizer):
    actor = start_router(ScriptedRouter(chat_tokenizer))
    assert actor.prompt(enable_thinking=False, include_reasoning=False, thinking={"type": "disabled"}) == "user: hi\n"
    assert "`enable_thinking`" in actor.refusal(enable_thinking=True)


def test_reasoning_is_returned_under_both_of_its_names(actor):
    for choice in actor.replies("<think>a b</think>c"):
        assert (choice.message.reasoning, choice.message.reasoning_content) == ("a b", "a b")


def test_reasoning_can_be_left_out_of_the_reply(actor):
    for fields in ({"include_reasoning": False, "separate_reasoning": False}, {"reasoning": {"exclude": True}}):
        for choice in actor.replies("<think>a</think>b", extra_body=fields):
            assert (choice.message.model_extra, choice.message.content) == ({}, "b")


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning"])
def test_a_messages_reasoning_reaches_the_template_under_the_name_that_it_reads(
    start_router, chat_model, tmp_path, key
):
    source = f"{{% for m in messages %}}{{{{ m.{key} }}}}{{{{ m.name }}}}:{{{{ m.content }}}};{{% endfor %}}"
    actor = start_router(ScriptedRouter(marked_tokenizer(chat_model, tmp_path, source)))
    for fields in ({"reasoning": "a"}, {"thinking": "a"}, {"reasoning_details": [{"text": "a"}]}, {"tool_name": "a"}):
        assert actor.prompt([*HELLO, {"role": "assistant", "content": "b", **fields}]) == ":hi;a:b;"
    for name in ("prefix", "partial"):
        assert actor.prompt([*HELLO, {"role": "assistant", "content": "b", name: True}]) == ":hi;:b"


@pytest.mark.parametrize("path", BODIES)
def test_sampling_fields_are_applied_or_refused_unless_they_change_nothing(actor, path):
    options = {"repeat_penalty": 1.5, "random_seed": 7, "max_new_tokens": 5, "do_sample": False, "stop_sequences": "b"}
    actor.line = "abc"
    reply = actor.post(path, with_options(path, options))
    submit = actor.node.submits[-1]
    assert (submit.sampling.seed, submit.sampling.max_new_tokens, submit.sampling.temperature) == (7, 5, 0)
    assert (submit.options.logits_params.repetition_penalty, "'a'" in str(reply)) == (1.5, True)
    actor.post(path, with_options(path, {"grammar": 'root ::= "abc"'}))
    assert "abc" in actor.node.submits[-1].options.grammar.text

    fields = [("typical_p", 1.0, 0.5), ("mirostat", 0, 2), ("top_a", 0, 0.1), ("beam_width", None, 2)]
    fields += [("dry_multiplier", 0.0, 1), ("watermark", False, True), ("banned_strings", [], ["a"])]
    fields += [("repeat_penalty", 1, 9)]
    actor.post(path, with_options(path, {name: neutral for name, neutral, _ in fields}) | {"unheard_of": 1})
    assert actor.node.submits[-1].options is None
    for name, _, value in fields:
        assert f"`{name}`" in actor.refusal(path, **with_options(path, {name: value}))
    assert "differ" in actor.refusal(path, **with_options(path, {"seed": 1, "random_seed": 2}))


def test_fields_are_found_at_every_level_of_every_body(actor):
    def user(**fields):
        return {"messages": [*HELLO, HELLO[0] | fields]}

    function = {"name": "f", "arguments": {"type": "object"}}
    for path, name, fields in [
        (PATH, "system", {"system": "Be brief"}),
        (PATH, "enable_search", {"enable_search": True}),
        (PATH, "options", {"options": {"temperature": 0}}),
        (PATH, "repeat_last_n", {"repeat_last_n": 64, "repeat_penalty": 1.1}),
        (PATH, "messages[1].tools", user(tools=TOOLS)),
        (PATH, "messages[1].content[0].max_pixels", user(content=[{"type": "text", "text": "a", "max_pixels": 9}])),
        (PATH, "tools[0].defer_loading", {"tools": [TOOLS[0] | {"defer_loading": True}]}),
        (PATH, "tools[0].function.arguments", {"tools": [{"function": function}]}),
        (PATH, "response_format.value", {"response_format": {"type": "json_object", "value": {"type": "string"}}}),
        (PATH, "stream_options.include_internal_content", {"stream_options": {"include_internal_content": True}}),
        ("/generate", "return_token_ids", {"return_token_ids": True}),
        (COMPLETIONS, "thinking_token_budget", {"thinking_token_budget": 9}),
        ("/generate", "typical_p", {"typical_p": 0.5}),
        ("/generate", "parameters", {"parameters": {"top_k": 1}}),
        ("/generate", "return_routed_experts", {"return_routed_experts": True}),
        ("/tokenize", "with_pieces", {"prompt": "a", "with_pieces": True}),
        ("/tokenize", "return_token_strs", {"messages": HELLO, "return_token_strs": True}),
    ]:
        assert f"`{name}`" in actor.refusal(path, **BODIES.get(path, {}) | fields)
    harmless = {"cache_control": {"type": "ephemeral"}, "annotations": [], "tools": None}
    neutral = {"repeat_last_n": 64, "add_special_tokens": False, "n_predict": -1, "store": True, "user": "me"}
    messages = [{"role": "user", "content": [{"type": "text", "text": "hi", **harmless}], **harmless}]
    assert actor.prompt(messages, **neutral) == actor.prompt()


def test_generate_takes_options_at_the_top_level_unless_sampling_params_has_them(actor):
    actor.post("/generate", {"text": ["a", "b"], "max_tokens": 7, "seed": 1, "sampling_params": [{}, {"seed": 2}]})
    assert [(each.sampling.max_new_tokens, each.sampling.seed) for each in actor.node.submits] == [(7, 1), (7, 2)]


def test_a_batch_shares_the_work_on_its_bans_and_cannot_multiply_a_large_option(router):
    body = {"text": ["a"] * 3, "bad_words": ["ab"], "sampling_params": [{"seed": 1}, {}, {"bad_words": ["c"]}]}
    with patch.object(options, "_bad_word_ids", wraps=options._bad_word_ids) as tokenize:
        router.post("/generate", body)
    first, second, third = (each.options.logits_params.bad_words for each in router.node.submits)
    assert (first == second != third, tokenize.call_count) == (True, 2)
    body = {"text": ["a"] * 200, "allowed_token_ids": [1] * 50_000, "sampling_params": [{}] * 200}
    status, reply = router.call("/generate", body)
    assert status == 400 and "top level are too large" in reply["message"]
