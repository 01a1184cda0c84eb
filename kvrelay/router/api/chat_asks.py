"""Turns a chat request into a conversation for the template, and a grammar for the reply."""

from dataclasses import replace

import msgspec

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.extras import Grammar
from kvrelay.router.api.bodies import Json
from kvrelay.router.api.chat_requests import ChatRequest
from kvrelay.router.grammars import lark
from kvrelay.router.markup import reasoning, telling
from kvrelay.router.markup.enforcing import calls_grammar
from kvrelay.router.markup.habits import Habits
from kvrelay.router.markup.tools import Offer
from kvrelay.router.text.chat import Chat, Template


def chat_of(body: ChatRequest, offer: Offer | None, template: Template, habits: Habits) -> Chat:
    continues, form = body.continue_final_message, habits.call_format
    if continues and (body.add_generation_prompt or body.messages[-1].role != "assistant"):
        raise RequestError(
            "`continue_final_message` needs the assistant's message last, and no `add_generation_prompt`"
        )
    if offer and not (offer.is_required or habits.calls_freely):
        raise RequestError(
            "`tool_choice` auto needs to know how this model writes calls: start with --tool-call-parser, "
            "or ask for `required` or a named function"
        )
    messages, tools = body.conversation(form), None
    if any(each.tool_calls or each.role == "tool" for each in body.messages):
        if not (template.knows("tools") and template.knows("tool_calls")):
            with lark.blaming("messages"):
                messages = telling.with_calls_told(messages, form)
        elif not habits.takes_several_calls:
            messages = telling.with_calls_apart(messages)
    if offer:
        tools = [{"type": "function", "function": msgspec.to_builtins(tool.function)} for tool in body.tools]
        if not template.knows("tools"):
            messages, tools = telling.with_tools_told(messages, tools, form, habits.takes_system), None
    variables = _effort(body.reasoning_effort, template, habits) | body.chat_template_kwargs
    return Chat(messages, tools, variables, not continues and body.add_generation_prompt is not False, continues)


def _effort(effort: str | None, template: Template, habits: Habits) -> Json:
    if effort is None:
        return {}
    variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    known = {name: value for name, value in variables.items() if template.knows(name)}
    if not known and (effort != "none" or habits.reasoning):
        raise RequestError("`reasoning_effort` is not supported by this model's chat template")
    return known


def grammar_of(
    body: ChatRequest, offer: Offer | None, chat: Chat, template: Template, habits: Habits
) -> Grammar | None:
    grammar, markers = body.grammar(template.markers), template.markers
    is_format = body.response_format is not None and body.response_format.type.startswith("json")
    if offer and (offer.needs_grammar or is_format):
        if grammar and not is_format:
            raise RequestError(f"`{grammar.field}` cannot go with `tools` that are required, strict or not parallel")
        if offer.is_required and not template.knows("tools"):  # such a model does not know when to stop calling
            offer = replace(offer, is_single=True)
        with lark.blaming("tools"):
            text = calls_grammar(offer, habits.call_format, grammar.text if grammar else None, markers)
        grammar = Grammar(text, "tools` or `response_format" if grammar else "tools")
    if grammar is None:
        return None
    start = reasoning.start_of(chat, template.render(chat), habits.reasoning) if habits.reasoning else "after"
    with lark.blaming(grammar.field):
        return Grammar(lark.within_limit(reasoning.after_reasoning(grammar.text, start, markers)), grammar.field)
