"""Calls that published chat templates render are parsed back, and can be sent to them again as history.

`KVRELAY_TEST_TEMPLATES` names a folder of `.jinja` files. With `-s`, the test lists the templates that it misses.
"""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from kvrelay.protocol.errors import OperatorError, RequestError
from kvrelay.router.chat.capabilities import ChatCapabilities
from kvrelay.router.chat.output_events import OutputParser, ParserConfig, ToolCallStart
from kvrelay.router.chat.reasoning_parser import find_reasoning_start
from kvrelay.router.chat.request import ChatRequest
from kvrelay.router.chat.service import conversation_for_template
from kvrelay.router.chat.template import ChatPrompt
from kvrelay.router.chat.tool_arguments import signature
from kvrelay.router.tokenizer import Tokenizer
from kvrelay.settings import RouterSettings
from tests.support.chat import VARIED_CALLS, VARIED_TOOLS, calls_in
from tests.support.scripted_router import marked_tokenizer

USER = {"role": "user", "content": "Go on."}
CONTROL_TOKEN = re.compile(r"<[|\uff5c][^\s<>]+>|<[a-z_]+\|>|\[/?[A-Z_]+\]|\uff5cDSML\uff5c|</?arg_\w+>")


def rendered_reply(template, calls):
    """The prompt, and what the template itself writes after it for these calls. None if it shows none of them."""
    for encode in (lambda arguments: arguments, json.dumps):
        for ids in ("call0000{at}", "functions.{name}:{at}"):
            listed = [
                {"id": ids.format(name=name, at=at), "type": "function"}
                | {"function": {"name": name, "arguments": encode(arguments)}}
                for at, (name, arguments) in enumerate(calls)
            ]
            reply = {"role": "assistant", "content": "", "tool_calls": listed}
            prompt = template.try_render(ChatPrompt([USER], VARIED_TOOLS))
            whole = template.try_render(ChatPrompt([USER, reply], VARIED_TOOLS, add_generation_prompt=False))
            prompt, whole = (each.rpartition(USER["content"])[2] for each in (prompt, whole))
            shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071
            shared = re.sub(r"<[^<>]*\Z", "", shared)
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
    pieces = [*map(push, tokenizer.encode(reply, 9999))]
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


def first_fault(tokenizer):
    """Why the template does not work, or "" if it does. A second call is left out where the template takes one."""
    capabilities = ChatCapabilities(tokenizer, RouterSettings())
    if not capabilities.supports_auto_tool_choice:
        return "no format is detected"
    for calls in VARIED_CALLS:
        if not (rendered := rendered_reply(tokenizer.template, calls)):
            if len(calls) > 1:
                continue
            return f"it does not render {calls}"
        for step in (9999, 1):
            events = parsed(tokenizer, capabilities, *rendered, step)
            with suppress(ValueError):
                if json.dumps(calls_in(events), sort_keys=True) == json.dumps(calls, sort_keys=True):
                    continue
            return f"{rendered[1]!r} is read as {calls_in(events, str)}"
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
    faults = {}
    for path in sorted(Path(folder).glob("*.jinja")):
        if "tool_calls" not in (source := path.read_text()):
            continue
        special = sorted(set(CONTROL_TOKEN.findall(source)) - {"[TOOL_CALLS]", "<|python_tag|>"})
        marked_tokenizer(chat_model, tmp_path, special=special)
        (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<eos>", "bos_token": "<pad>"}')
        try:
            faults[path.stem] = first_fault(Tokenizer(tmp_path, str(path)))
        except OperatorError as error:
            faults[path.stem] = str(error)
    misses = {name: fault for name, fault in faults.items() if fault}
    print(
        f"{len(faults) - len(misses)} of {len(faults)}", *(f"{name}: {why}" for name, why in misses.items()), sep="\n"
    )
    assert len(misses) <= len(faults) / 10 and faults
