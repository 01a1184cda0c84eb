"""In a chat, stop strings and patterns apply to the content, and not to reasoning or calls."""

import pytest

from tests.support.chat import TOOLS
from tests.support.scripted_router import HELLO, PATH, ScriptedRouter, marked_tokenizer, written

CALL = written("qwen25", ("weather", {"city": "France"}))


@pytest.fixture
def actor(start_router, chat_model, tmp_path):
    return start_router(ScriptedRouter(marked_tokenizer(chat_model, tmp_path)))


def test_only_the_content_is_cut(actor):
    france, opened = "<think>France?</think>\n\nIn France.", {"chat_template_kwargs": {"cue": "<think>"}}
    for line, fields, expected in [
        (france, {"stop": "France"}, ("France?", "In ", "France")),
        (france, {"stop_regex": r"F\w+e"}, ("France?", "In ", r"F\w+e")),
        (france, {"stop": "France", "include_stop_str_in_output": True}, ("France?", "In France", "France")),
        (france, {"stop": "France", "stream_reasoning": False, "stream_interval": 5}, ("France?", "In ", "France")),
        (france, {"stop": "France", "include_reasoning": False}, (None, "In ", "France")),
        (france, {"stop": "France", "separate_reasoning": False}, (None, "<think>", "France")),
        (france, {"stop": ["\n", ">\n\nIn", ".!"]}, ("France?", "In France.", 599)),
        ("France?</think>a\nb", {"stop": ["France", "\n"], **opened}, ("France?", "a", "\n")),
        ("<b", {"stop": "<"}, (None, "", "<")),
        ("<think>France", {"stop": "France"}, ("France", "", 599)),
    ]:
        whole, streamed = actor.replies(line, extra_body=fields)
        for message in (whole.message, streamed.message):
            assert (getattr(message, "reasoning_content", None), message.content, whole.matched_stop) == expected


def test_a_call_is_not_cut_and_the_text_around_it_is(actor):
    for line, content, calls in [(f"So {CALL} in France. {CALL}", "So  in ", 1), (f"To France {CALL}", "To ", 0)]:
        for choice in actor.replies(line, extra_body={"tools": TOOLS, "stop": ["France", "}", "\n"]}):
            arguments = [call.function.arguments for call in choice.message.tool_calls or ()]
            assert (choice.message.content, arguments) == (content, ['{"city": "France"}'] * calls)
            assert choice.finish_reason == ("tool_calls" if calls else "stop")


def test_each_choice_ends_with_the_token_that_completes_its_stop(actor):
    actor.line = "<think>France</think>In France and more"
    reply = actor.post(PATH, {"messages": HELLO, "n": 3, "stop": "France"})
    assert [choice["message"]["content"] for choice in reply["choices"]] == ["In "] * 3
    assert reply["usage"]["completion_tokens"] == 3 * len(actor.tokenizer.encode(actor.line.split(" and")[0], 99))
