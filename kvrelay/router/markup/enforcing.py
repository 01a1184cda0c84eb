"""The grammar that makes a model keep to the tools on offer."""

from contextlib import suppress
from typing import Any

from kvrelay.protocol.extras import MAX_GRAMMAR_CHARACTERS
from kvrelay.router.grammars import lark
from kvrelay.router.markup.formats import CallFormat
from kvrelay.router.markup.tools import Function, Offer

_TEXT_THAT_IS_NO_OBJECT = r"TEXT: /\s*([^{\s](?s:.*))?/"
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_ANY_ARGUMENTS = lark.json({"type": "object"})
_OTHER_RULES_CHARACTERS = 2048  # an upper bound on the rules around the calls, those for reasoning included


def calls_grammar(offer: Offer, call_format: CallFormat, answer: str | None, markers: lark.Markers) -> str:
    """The Lark grammar that enforces `tool_choice`. `answer` constrains a reply without calls, if given.

    A required call must come first: a model that may write text before it, but may not stop, runs to its token limit.
    """
    opener, closing = (
        lark.literal(call_format.opener, markers),
        lark.literal(call_format.trail + call_format.closer, markers),
    )
    # Some of Mistral's tokenizers put a space before the bracket.
    lead = '" "? "["' if call_format.lead == "[" else lark.literal(call_format.lead, markers)
    room = MAX_GRAMMAR_CHARACTERS - _OTHER_RULES_CHARACTERS - len(answer or "")
    more = f"({lark.quoted(call_format.separator)} call)*" if call_format.separator and not offer.is_single else ""
    has_more_blocks = not (call_format.separator or offer.is_single)
    rules = [
        f"block: {lead} call {more} {closing}",
        f"blocks: {opener} block " + (rf'("\n" {opener} block)*' if has_more_blocks else ""),
        f"call: {_any_call_rule(offer, call_format, room)}",
    ]
    bare = " | block" if call_format.may_be_bare else ""
    if offer.is_required:
        return "\n".join([f"start: blocks{bare}", *rules])
    if answer:
        return "\n".join(["start: blocks | answer", *rules, lark.nested("answer", answer)])
    start = "(text block)* TEXT" if call_format.closer and not offer.is_single else f"TEXT | text block{bare}"
    text = _TEXT_THAT_IS_NO_OBJECT if call_format.may_be_bare else lark.TEXT
    return "\n".join([f"start: {start}", *rules, lark.text_until("text", call_format.opener, markers), text])


def _any_call_rule(offer: Offer, call_format: CallFormat, room: int) -> str:
    """The rule for one call. A required call follows even a non-strict tool's schema, if that fits in `room`."""
    lark.within_limit(lark.quoted([each.parameters for each in offer.functions if each.strict]))
    calls = [
        _call_rule(each, call_format, lark.json(_arguments_schema(each)) if each.strict else _ANY_ARGUMENTS)
        for each in offer.functions
    ]
    room -= len(" | ".join(calls))
    for at, function in enumerate(offer.functions):
        if offer.is_required and not function.strict:
            with suppress(ValueError, RecursionError):
                schema = lark.quoted(_arguments_schema(function))
                if len(schema) > room:
                    continue
                room -= len(schema)  # also if it fails, so that the work is bounded
                call = _call_rule(function, call_format, lark.json(schema, is_strict=False))
                if (growth := len(call) - len(calls[at]) - len(schema)) <= room:
                    calls[at], room = call, room - growth
    return " | ".join(calls)


def _call_rule(function: Function, call_format: CallFormat, arguments: str) -> str:
    head = f'{{"name": {lark.quoted(function.name)}, "{call_format.arguments_key}": '
    return f'{lark.quoted(head)} {arguments} "}}"'


def _arguments_schema(function: Function) -> dict[str, Any]:
    """The JSON schema of a function's arguments, which are always an object, even if its own would allow null."""
    schema = {key: value for key, value in (function.parameters or {}).items() if not key.endswith("nullable")}
    if function.strict and "object" not in str(schema.get("type", "object")).lower():
        raise ValueError(f"the `parameters` of {function.name!r} are not of the type object")
    is_empty = not any(value for key, value in schema.items() if key not in ("type", "title", "description"))
    return _NO_ARGUMENTS if is_empty and schema.get("additionalProperties") != {} else schema | {"type": "object"}
