"""All that a request gives reaches the prompt, with small templates that have the habits of published ones."""

import json
import re

import pytest

from kvrelay.protocol.reply_formats import LLAMA, MISTRAL, QWEN
from kvrelay.router.chat.capabilities import ChatCapabilities
from kvrelay.settings import RouterSettings
from tests.support.chat import TOOLS
from tests.support.scripted_router import HELLO, ScriptedRouter, marked_tokenizer, written

LISTING = "{% if tools %}{{ tools | tojson }};{% endif %}"
TEXT = "{{ m.role }}:{{ m.content }}"
CALL = "{{ c.function.name }}({{ c.function.arguments | tojson }})"
ALTERNATES = (
    "{% set turn = namespace(users=true) %}{% for m in messages if m.role in ('user', 'assistant') and not "
    "m.tool_calls %}{{ raise_exception('take turns') if (m.role == 'user') != turn.users }}"
    "{% set turn.users = not turn.users %}{% endfor %}"
)


def template(start=LISTING, text=TEXT, call=CALL, end=""):
    calls = f"{{% for c in m.tool_calls %}}{call}{{% endfor %}}"
    return f"{start}{{% for m in messages %}}{text}{calls};{{% endfor %}}{end}"


def refusing(condition):
    return f"{{{{ raise_exception('no') if {condition} }}}}"


TEMPLATES = {
    "tools only as a key of the system message": template("", TEXT + "{{ m.tools }}", ""),
    "tools only beside a system message": template("{{ tools | tojson if messages[0].role == 'system' }}"),
    "only the tools' names": template("{% for t in tools or [] %}{{ t.function.name }}{% endfor %}"),
    "tools need every field": template(
        "{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
        "{{ t.function.parameters.properties | tojson }}{% endfor %}"
    ),
    "no calls": template(call=""),
    "only the first call": template(call=f"{{% if loop.first %}}{CALL}{{% endif %}}"),
    "no results": template(text="{{ m.content if m.role != 'tool' }}"),
    "no system role": template(text="{{ m.content if m.role != 'system' }}"),
    "only the first system message": template(text="{{ m.content if m.role != 'system' or loop.first }}"),
    "system text only before a last user": template(
        text="{{ m.content if m.role != 'system' or messages[-1].role == 'user' }}"
    ),
    "only lists of parts": template(text="{% for part in m.content %}{{ part.text }}{% endfor %}"),
    "arguments as an object": template(
        call="{{ c.function.name }}{% for k, v in c.function.arguments | items %}<{{ k }}>{{ v }}{% endfor %}"
    ),
    "arguments dropped unless an object": template(
        call="{{ c.function.name }}{{ c.function.arguments if c.function.arguments is mapping }}"
    ),
    "arguments as a string": template(call="{{ c.function.name + c.function.arguments }}"),
    "ids of nine characters": template(
        text=refusing("m.role == 'tool' and m.tool_call_id | length != 9") + TEXT,
        call=refusing("c.id | length != 9") + CALL,
    ),
    "results with a name": template(text="{{ m.name + '=' if m.role == 'tool' }}" + TEXT),
    "alternating roles": template(ALTERNATES + LISTING, refusing("not (m.content or m.tool_calls)") + TEXT),
    "alternating roles and no tools": template(ALTERNATES, refusing("m.role == 'tool'") + TEXT, ""),
    "no text beside reasoning": template(text=refusing("m.tool_calls and m.content and m.reasoning_content") + TEXT),
}


def message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(*arguments, **fields):
    calls = [{"id": f"call_{at:024}", "function": {"name": "time", "arguments": a}} for at, a in enumerate(arguments)]
    return message("assistant", None, tool_calls=calls) | fields


def result(at=0):
    return message("tool", f"RESULT{at}", tool_call_id=f"call_{at:024}")


SYSTEM, USER, AGAIN = message("system", "RULES"), message("user", "QUESTION"), message("user", "AGAIN")
ONE, TWO, CUT = '{"port": "BREST"}', '{"port": "CORK"}', '{"port": "BRE'
WITHOUT_IDS = message("assistant", "", tool_calls=[{"function": {"name": "time", "arguments": ONE}}])
HISTORIES = [
    [USER],
    [SYSTEM, USER, calling(ONE), result()],
    [SYSTEM, USER, calling(ONE), result(), AGAIN],
    [USER, calling(ONE, TWO, content="so", reasoning_content="hm"), result(), result(1)],
    [USER, calling(CUT), result(), message("assistant", "ANSWER"), message("system", "LATE"), AGAIN],
    [USER, calling(CUT), AGAIN],
    [USER, calling('["BREST"]'), result()],
    [USER, calling('{"BREST": ' + "[" * 400 + "]" * 400 + "}"), result()],
    [USER, WITHOUT_IDS, message("tool", "RESULT0")],
    [USER, message("assistant", None, reasoning_content="cut"), AGAIN],
    [USER, message("assistant", "ANSWER"), message("assistant", "LATE"), AGAIN],
]
WORDS = ["RULES", "QUESTION", "AGAIN", "ANSWER", "LATE", "RESULT0", "RESULT1", "BREST", "BRE", "CORK"]


@pytest.fixture
def actor_with(start_router, chat_model, tmp_path):
    return lambda source: start_router(ScriptedRouter(marked_tokenizer(chat_model, tmp_path, source)))


@pytest.mark.parametrize("name", TEMPLATES)
def test_tools_calls_results_and_system_text_reach_the_prompt(actor_with, name):
    actor = actor_with(TEMPLATES[name])
    for messages in HISTORIES:
        given = [word for word in WORDS if word in json.dumps(messages)]
        prompt = actor.prompt(messages, tools=TOOLS, tool_choice="required")
        assert [word for word in [*given, "weather", "Of a city", "Oslo", "time"] if word not in prompt] == [], prompt
        assert [word for word in given if word not in actor.prompt(messages)] == [], messages


@pytest.mark.parametrize(
    "name", [name for name in TEMPLATES if re.search("first|alternating|dropped|no results", name)]
)
def test_a_long_chat_is_rendered_as_if_all_of_it_had_been_probed(actor_with, name, monkeypatch):
    actor, usual = actor_with(TEMPLATES[name]), [message("assistant", "a"), USER] * 3
    for history in HISTORIES:
        body, replies = {"messages": [USER, *usual, *history[1:], *usual]}, []
        for recent in (1, 1000):
            monkeypatch.setattr("kvrelay.router.chat.template_fallback._RECENT_EXCHANGES", recent)
            replies.append(actor.call("/tokenize", body))
        assert replies[0] == replies[1], history


def test_a_long_history_is_rendered_once(actor_with, monkeypatch):
    actor, lengths = actor_with(template(end="{{ '<think>' if add_generation_prompt }}")), []
    render = actor.tokenizer.template.render
    monkeypatch.setattr(actor.tokenizer.template, "render", lambda c: lengths.append(len(c.messages)) or render(c))
    for turns in (40, 41):
        actor.prompt([USER, *[calling("{}"), message("tool", "a")] * turns], regex="a")
    assert lengths == [81, 35, 121, 83]  # the first turn is also probed in a sample, and for its length


@pytest.mark.parametrize("role", ["user", "tool"])
def test_a_template_that_keeps_only_its_last_messages_is_refused_once_it_drops_one(actor_with, role):
    is_kept = f"m.role != '{role}' or messages[loop.index0 :] | selectattr('role', 'eq', m.role) | list | length <= 20"
    actor = actor_with(template(text=f"{{{{ m.content if {is_kept} }}}}"))

    def reply_to(**counts):
        exchanges = {"user": [message("assistant", "a"), USER], "tool": [calling("{}"), result()]}
        messages = [SYSTEM, *(each for name, count in counts.items() for each in exchanges[name] * count)]
        status, reply = actor.call("/tokenize", {"messages": messages, "tools": TOOLS, "tool_choice": "required"})
        return actor.tokenizer.decode(reply["tokens"]) if status == 200 else str(reply)

    word, other = ("QUESTION", "tool") if role == "user" else ("RESULT0", "user")
    reply_to(**{other: 60})
    assert reply_to(**{role: 20}).count(word) == 20
    longer = reply_to(**{role: 21})  # results still reach the model, as text
    assert "leaves out a user message" in longer if role == "user" else longer.count(word) == 21


def test_a_chat_is_rewritten_no_more_than_its_template_needs(actor_with):
    def prompt(name, messages):
        return actor_with(TEMPLATES[name]).prompt(messages)

    assert prompt("arguments as an object", [USER, calling(ONE, CUT)]) == (
        f"user:QUESTION;assistant:time<port>BRESTtime<arguments>{CUT};"
    )
    assert prompt("alternating roles", [SYSTEM, USER, calling(ONE), result(), AGAIN]) == (
        f"system:RULES;user:QUESTION;assistant:time({ONE});tool:RESULT0;assistant: ;user:AGAIN;"
    )
    assert prompt("ids of nine characters", [USER, calling(ONE)]) == f"user:QUESTION;assistant:time({ONE});"
    assert prompt("no system role", [SYSTEM, USER]) == "RULES\n\nQUESTION;"
    assert prompt("only the first system message", [SYSTEM, USER]) == "RULES;QUESTION;"


def test_what_no_rewrite_can_show_is_refused_by_name_and_a_clients_own_fault_is_passed_on(actor_with):
    actor = actor_with("{{ messages[-1].content }}")
    assert "leaves out a user message in `messages`" in actor.refusal(messages=[USER, message("assistant", "a"), AGAIN])
    assert "take turns" in actor_with(TEMPLATES["alternating roles"]).refusal(messages=[USER, AGAIN])


JSON_CALL = '{"name": "{{ c.function.name }}", "KEY": {{ c.function.arguments | tojson }}}'
OPENED = "{{ '<' + 'tool_call>' }}" + JSON_CALL.replace("KEY", "arguments")


def test_names_that_tell_speakers_apart_reach_the_prompt(actor_with):
    ann, bob, reply = USER | {"name": "ann"}, AGAIN | {"name": "bob"}, message("assistant", "ANSWER", name="bot")
    actor = actor_with(template())
    assert actor.prompt([ann, reply, bob, reply | {"name": "other"}, USER]) == (
        "user:ann: QUESTION;assistant:ANSWER;user:bob: AGAIN;assistant:ANSWER;user:QUESTION;"
    )
    assert actor.prompt([ann, reply, ann]) == "user:QUESTION;assistant:ANSWER;user:QUESTION;"
    assert actor_with(template(text="{{ m.name }}={{ m.content }}")).prompt([ann, bob]) == "ann=QUESTION;bob=AGAIN;"


def test_text_beside_calls_reaches_the_prompt_as_the_model_writes_it(actor_with):
    history = [USER, calling(ONE, content="SO"), result(), calling(TWO), result()]
    first = written("qwen25", ("time", json.loads(ONE)))
    second = f'<tool_call>{{"name": "time", "arguments": {TWO}}}'
    actor = actor_with(template(text="{{ m.content if not m.tool_calls }}", call=OPENED))
    assert actor.prompt(history) == f"QUESTION;SO\n{first};RESULT0;{second};RESULT0;"
    assert 'SO<tool_call>{"name"' in actor_with(template(call=OPENED)).prompt(history)


@pytest.mark.parametrize(
    ("source", "form"),
    [
        (template(call=OPENED), QWEN),
        (template("{# <function= [ARGS] #}" + LISTING, call=OPENED), QWEN),
        (template(call=JSON_CALL.replace("KEY", "parameters"), end="assistant:"), LLAMA),
        (template(call=f"[TOOL_CALLS][{JSON_CALL.replace('KEY', 'arguments')}]"), MISTRAL),
        (template(call=f"<tool_call>{CALL}</tool_call>"), None),
        (template("{# <tool_call> #}" + LISTING), None),
        (template(LISTING + "Write [TOOL_CALLS] first.", call=""), MISTRAL),
        (TEMPLATES["tools only as a key of the system message"], QWEN),
    ],
    ids=range(8),
)
def test_the_call_format_is_the_one_that_the_template_renders(chat_model, tmp_path, source, form):
    capabilities = ChatCapabilities(marked_tokenizer(chat_model, tmp_path, source), RouterSettings())
    assert (capabilities.call_format if capabilities.supports_auto_tool_choice else None) == form


@pytest.mark.parametrize(
    ("source", "has_tags"),
    [
        (template(end="{# <think> #}"), False),
        (template(end="{{ '<' + 'think>' if enable_thinking }}"), True),
        (template(text="{{ m.content.split('</' + 'think>')[-1] }}"), True),
    ],
    ids=range(3),
)
def test_reasoning_is_separated_if_the_template_renders_or_removes_its_tags(actor_with, source, has_tags):
    whole, _ = actor_with(source).replies("<think>a</think>b")
    assert whole.message.content == ("b" if has_tags else "<think>a</think>b")


def test_a_variable_counts_only_if_it_changes_the_prompt(actor_with):
    actor = actor_with(template(end="{% set enable_thinking = true %}{% set reasoning_effort = 1 %}<think>"))
    for field, value in [("enable_thinking", False), ("reasoning_effort", "low"), ("documents", [{"text": "a"}])]:
        assert f"`{field}` is not supported" in actor.refusal(**{field: value})
    assert actor.prompt(enable_thinking=True) == "user:hi;<think>"
    actor = actor_with(template(end="{{ thinking }},{{ reasoning_effort }},{{ documents[0].text if documents }}"))
    assert actor.prompt(reasoning_effort="low", documents=[{"text": "a"}]) == "user:hi;True,low,a"
    assert actor.prompt(enable_thinking=False) == "user:hi;False,none,"


def test_a_grammar_is_given_the_prefilled_answer_as_the_prompt_ends_in_it(actor_with):
    actor = actor_with(template(text="{{ m.content | trim }}", call=OPENED, end="{{ '<think>' if enable_thinking }}"))

    def begun(content, **fields):
        prompt = actor.prompt([*HELLO, message("assistant", content)], continue_final_message=True, **fields)
        assert prompt.endswith(content)
        return actor.node.submits[-1].options.grammar.begun

    for content, answer in [("a ", "a "), ("<think>b</think>\n\na", "a"), ("<think>b", ""), ("a<think>", "a<think>")]:
        assert begun(content, regex="(?s).*") == answer
    for content, answer in [("So: <tool_call>\n{", "<tool_call>\n{"), ("So: <tool", "<tool"), ("So:", "")]:
        assert begun(content, tools=TOOLS, tool_choice="required") == answer
    assert actor.prompt([*HELLO, message("assistant", "a ")], continue_final_message=True) == "hi;a"
    assert "`tool_calls`" in actor.refusal(messages=[*HELLO, calling(ONE)], continue_final_message=True)


def test_a_call_that_the_client_has_begun_is_returned_whole(actor_with):
    actor, call = actor_with(template(call=OPENED)), written("qwen25", ("weather", {"city": "Oslo"}))

    def replies(begun, rest):
        messages = [*HELLO, message("assistant", begun, prefix=True)]
        return [choice.message for choice in actor.replies(rest, messages, extra_body={"tools": TOOLS})]

    for cut in (4, 20, 52):
        for reply in replies(f"So: {call[:cut]}", call[cut:]):
            assert (reply.content, reply.tool_calls[0].function.arguments) == (None, '{"city": "Oslo"}')
    assert [reply.content for reply in replies("1 <", " 2")] == [" 2"] * 2
