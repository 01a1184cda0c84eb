"""Calls that published chat templates render are parsed back, and can be sent to them again as history.

`KVRELAY_TEST_TEMPLATES` names a folder of `.jinja` files. With `-s`, the test lists the templates that it misses.
"""

import json
import os
import re
from contextlib import suppress
from functools import cache, partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import jinja2
import msgspec
import pytest
from jinja2.sandbox import SandboxedEnvironment

from kvrelay.protocol.errors import OperatorError, RequestError
from kvrelay.router.chat.capabilities import ChatCapabilities
from kvrelay.router.chat.output_events import OutputParser, ParserConfig, ToolCallStart
from kvrelay.router.chat.reasoning_parser import find_reasoning_start
from kvrelay.router.chat.request import ChatRequest
from kvrelay.router.chat.service import conversation_for_template
from kvrelay.router.chat.template import ChatPrompt
from kvrelay.router.chat.template_fallback import REASONING_KEYS, as_json_text
from kvrelay.router.chat.tool_arguments import signature
from kvrelay.router.tokenizer import Tokenizer
from kvrelay.settings import RouterSettings
from tests.support.chat import CONTROL_TOKEN, VARIED_CALLS, VARIED_TOOLS, as_generated, calls_in
from tests.support.scripted_router import marked_tokenizer

USER = {"role": "user", "content": "Go on."}
THOUGHT = "Let me see."


def rendered(template, chat, is_lenient):
    """What follows the user's message. Templates for llama.cpp may change lists, which `transformers` forbids."""
    if not (text := template.try_render(chat)) and is_lenient:
        variables = {"add_generation_prompt": chat.add_generation_prompt, "bos_token": "", "eos_token": "<eos>"}
        with suppress(jinja2.TemplateError, TypeError, RecursionError):
            text = leniently_compiled(template.source).render(messages=chat.messages, tools=chat.tools, **variables)
    return text.rpartition(USER["content"])[2]


@cache
def leniently_compiled(source):
    environment = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False, default=list)
    return environment.from_string(source)


def rendered_reply(template, calls, is_lenient):
    """The prompt, and what the template itself writes after it for these calls. None if it shows none of them.

    Templates differ in the form that they take a message in, and in the types that they can show in a tool.
    """
    forms = (
        (VARIED_TOOLS, VARIED_TOOLS[:1]),
        ("", None),
        (dict, as_json_text),
        ("call0000{at}", "functions.{name}:{at}"),
    )
    for tools, content, encode, ids in product(*forms):
        listed = [
            {"id": ids.format(name=name, at=at), "type": "function"}
            | {"function": {"name": name, "arguments": encode(arguments)}}
            for at, (name, arguments) in enumerate(calls)
        ]
        reply = {"role": "assistant", "content": content, "tool_calls": listed} | dict.fromkeys(REASONING_KEYS, THOUGHT)
        prompt = rendered(template, ChatPrompt([USER], tools), is_lenient)
        whole = rendered(template, ChatPrompt([USER, reply], tools, add_generation_prompt=False), is_lenient)
        shared = re.sub(r"<[^<>]*\Z", "", os.path.commonprefix([prompt, whole]))  # noqa: RUF071
        if all(re.search(rf"\b{name}\b", whole[len(shared) :]) for name, _ in calls):
            return shared, whole[len(shared) :]
    return None


def parsed(tokenizer, capabilities, prompt, reply, step):
    tags, call_format = capabilities.reasoning_format, capabilities.call_format
    start = find_reasoning_start(ChatPrompt([USER]), prompt, tags) if tags else "after"
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in VARIED_TOOLS}
    functions = {name: signature(schema, False, call_format.parameters) for name, schema in schemas.items()}
    config = ParserConfig(call_format, functions, tags, start, tokenizer.token_bytes)
    parser = OutputParser(config, SimpleNamespace(tokens=[], has_stops=False))
    push = tokenizer.detokenizer([], True, capabilities.visible_ids_with_tools).push
    pieces = [*map(push, as_generated(tokenizer, reply))]
    chunks = ["".join(pieces[at : at + step]) for at in range(0, len(pieces), step)]
    return [event for chunk in chunks for event in parser.read(chunk, False)] + parser.read("", True)


def history_prompt(tokenizer, capabilities, events):
    ids = [event.id for event in events if isinstance(event, ToolCallStart)]
    calls = [
        {"id": each, "function": {"name": name, "arguments": arguments}}
        for each, (name, arguments) in zip(ids, calls_in(events, str), strict=True)
    ]
    results = [{"role": "tool", "tool_call_id": each, "content": f"RESULT{at}"} for at, each in enumerate(ids)]
    fields = {"messages": [USER, {"role": "assistant", "tool_calls": calls}, *results], "tools": VARIED_TOOLS}
    body = msgspec.convert(fields, ChatRequest)
    return tokenizer.render(conversation_for_template(body, body.tool_selection(), capabilities), 99999)


def first_fault(tokenizer, is_lenient):
    """Why the template does not work, or "" if it does. A second call is left out where the template takes one."""
    capabilities = ChatCapabilities(tokenizer, RouterSettings())
    if not capabilities.supports_auto_tool_choice:
        return "no format is detected"
    for calls in VARIED_CALLS:
        if not (written := rendered_reply(tokenizer.template, calls, is_lenient)):
            if len(calls) > 1:
                continue
            return f"it does not render a call of {calls[0][0]}"
        for step in (9999, 1):
            events = parsed(tokenizer, capabilities, *written, step)
            with suppress(ValueError):
                if json.dumps(calls_in(events), sort_keys=True) == json.dumps(calls, sort_keys=True):
                    continue
            return f"{written[1]!r} is read as {calls_in(events, str)}"
        try:
            prompt = history_prompt(tokenizer, capabilities, events).rpartition(USER["content"])[2]
        except RequestError as error:
            return str(error)
        if not all(name in prompt and f"RESULT{at}" in prompt for at, (name, _) in enumerate(calls)):
            return f"the history is {prompt!r}"
    return ""


@pytest.mark.long
def test_nine_in_ten_templates_that_render_calls_have_them_parsed_back(chat_model, tmp_path):
    if not (folder := os.environ.get("KVRELAY_TEST_TEMPLATES")):
        pytest.skip("KVRELAY_TEST_TEMPLATES does not name a folder of chat templates")
    faults, need_plain_jinja = {}, []
    for path in sorted(Path(folder).glob("*.jinja")):
        if "tool_calls" not in (source := path.read_text()):
            continue
        special = sorted(set(CONTROL_TOKEN.findall(source)) - {"[TOOL_CALLS]", "<|python_tag|>"})
        marked_tokenizer(chat_model, tmp_path, special=special)
        (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<eos>", "bos_token": "<pad>"}')
        try:
            tokenizer = Tokenizer(tmp_path, str(path))
            faults[path.stem] = first_fault(tokenizer, is_lenient=True)
            if not faults[path.stem] and first_fault(tokenizer, is_lenient=False):
                need_plain_jinja.append(path.stem)
        except OperatorError as error:
            faults[path.stem] = str(error)
    misses = {name: fault for name, fault in faults.items() if fault}
    print(f"{len(faults) - len(misses)} of {len(faults)}, of which plain Jinja renders the calls of {need_plain_jinja}")
    print(*(f"{name}: {why}" for name, why in misses.items()), sep="\n")
    assert len(misses) <= len(faults) / 10 and faults
