"""Turns a chat request into a conversation for the template, and a grammar for the reply."""

from dataclasses import replace

import msgspec

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.extras import MAX_GRAMMAR_CHARACTERS, Grammar
from kvrelay.router.api.chat_requests import ChatRequest
from kvrelay.router.grammars import lark
from kvrelay.router.markup import reasoning
from kvrelay.router.markup.enforcing import calls_grammar
from kvrelay.router.markup.formats import CallFormat
from kvrelay.router.markup.habits import Habits
from kvrelay.router.markup.tools import Offer
from kvrelay.router.text.chat import CLOSER, Chat
from kvrelay.router.text.control_tokens import unescaped
from kvrelay.router.text.tokenizer import Tokenizer


def chat_of(body: ChatRequest, offer: Offer | None, habits: Habits) -> Chat:
    continues, last = body.continues, body.messages[-1]
    if continues and (body.add_generation_prompt or last.role != "assistant" or last.tool_calls):
        raise RequestError(
            "`continue_final_message`, `prefix` and `partial` need the assistant's message last, "
            "without `tool_calls`, and no `add_generation_prompt`"
        )
    if offer and not (offer.is_required or habits.calls_freely):
        raise RequestError(
            "`tool_choice` auto needs to know how this model writes calls: start with --tool-call-parser, "
            "or ask for `required` or a named function"
        )
    if body.documents and not habits.shows_documents:
        raise RequestError("`documents` is not supported by this model's chat template")
    variables = body.thinking_variables(habits) | ({"documents": body.documents} if body.documents else {})
    tools = [{"type": "function", "function": msgspec.to_builtins(tool.function)} for tool in body.tools]
    return Chat(
        messages=body.conversation(habits.call_format),
        tools=tools if offer else None,
        variables=variables | body.chat_template_kwargs,
        opens_reply=not continues and body.add_generation_prompt is not False,
        continues=continues,
        keeps_spaces=bool(body.constraint() or (offer and offer.needs_grammar)),  # the grammar continues from them
        renderer=habits.fitter.render,
    )


def begun_answer(chat: Chat, habits: Habits) -> str:
    """Returns the text of the assistant message that is being continued, without its reasoning."""
    prefix: str = chat.messages[-1]["content"] if chat.continues else ""
    if not (habits.reasoning and prefix):
        return prefix
    if CLOSER in prefix:
        return prefix.partition(CLOSER)[2].lstrip()
    return prefix if reasoning.start_of(chat, "", "before") == "after" else ""


def begun_calls(prefix: str, call_format: CallFormat) -> str:
    """Returns the end of an assistant prefix, from where its first tool call may start."""
    if call_format.may_be_bare and prefix.lstrip().startswith("{"):
        return prefix.lstrip()
    _, opener, rest = prefix.partition(call_format.opener)
    starts = (call_format.opener[:length] for length in range(len(call_format.opener), 0, -1))
    return opener + rest or next(filter(prefix.endswith, starts), "")


def grammar_of(
    body: ChatRequest, offer: Offer | None, chat: Chat, tokenizer: Tokenizer, habits: Habits
) -> Grammar | None:
    """Returns the grammar that `response_format`, the structured-output fields and the tools put on the response."""
    markers = tokenizer.template.markers
    grammar, prefix = body.grammar(markers), begun_answer(chat, habits)
    is_format = body.response_format is not None and body.response_format.type.startswith("json")
    if is_format or body.json_schema is not None:  # JSON may start with whitespace, but its grammar does not
        prefix = prefix.lstrip()
    if offer and (offer.needs_grammar or is_format):
        if grammar and not is_format:
            raise RequestError(f"`{grammar.field}` cannot go with `tools` that are required, strict or not parallel")
        if offer.is_required and not habits.shows_tools:  # such a model does not know when to stop calling
            offer = replace(offer, is_single=True)
        if offer.is_required:  # the client may have put words before the call
            prefix = begun_calls(prefix, habits.call_format)
        with lark.blaming("tools"):
            text = calls_grammar(offer, habits.call_format, grammar.text if grammar else None, markers)
        grammar = Grammar(text, "tools` or `response_format" if grammar else "tools")
    if grammar is None:
        return None
    if len(prefix) > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(
            f"with `{grammar.field}`, `continue_final_message` takes at most {MAX_GRAMMAR_CHARACTERS} characters"
        )
    start: reasoning.Start = "after"
    if habits.reasoning:
        start = reasoning.start_of(chat, unescaped(tokenizer.render(chat, tokenizer.context_length)), habits.reasoning)
    with lark.blaming(grammar.field):
        text = lark.within_limit(reasoning.after_reasoning(grammar.text, start, markers))
    return Grammar(text, grammar.field, prefix)
