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
_OTHER_RULES_CHARACTERS = 2048  # more than the rules around the calls take, with those for reasoning


def calls_grammar(offer: Offer, form: CallFormat, answer: str | None, markers: lark.Markers) -> str:
    """`answer` is the grammar of a reply without calls, if that is not free.

    A required call comes at once: a model that may talk first, but may not end, talks until its tokens run out.
    """
    opener, closing = lark.literal(form.opener, markers), lark.literal(form.trail + form.closer, markers)
    lead = '" "? "["' if form.lead == "[" else lark.literal(form.lead, markers)  # Mistral's tokenizers differ in this
    more = f"({lark.quoted(form.separator)} call)*" if form.separator and not offer.is_single else ""
    has_more_blocks = not (form.separator or offer.is_single)
    rules = [
        f"block: {lead} call {more} {closing}",
        f"blocks: {opener} block " + (rf'("\n" {opener} block)*' if has_more_blocks else ""),
        f"call: {_calls(offer, form, MAX_GRAMMAR_CHARACTERS - _OTHER_RULES_CHARACTERS - len(answer or ''))}",
    ]
    bare = " | block" if form.may_be_bare else ""
    if offer.is_required:
        return "\n".join([f"start: blocks{bare}", *rules])
    if answer:
        return "\n".join(["start: blocks | answer", *rules, lark.nested("answer", answer)])
    start = "(text block)* TEXT" if form.closer and not offer.is_single else f"TEXT | text block{bare}"
    text = _TEXT_THAT_IS_NO_OBJECT if form.may_be_bare else lark.TEXT
    return "\n".join([f"start: {start}", *rules, lark.text_until("text", form.opener, markers), text])


def _calls(offer: Offer, form: CallFormat, room: int) -> str:
    """A required call also keeps to the schema of a tool that is not strict, if that fits into `room` characters."""
    lark.within_limit(lark.quoted([each.parameters for each in offer.functions if each.strict]))
    calls = [
        _call(each, form, lark.json(_arguments(each)) if each.strict else _ANY_ARGUMENTS) for each in offer.functions
    ]
    room -= len(" | ".join(calls))
    for at, function in enumerate(offer.functions):
        if offer.is_required and not function.strict:
            with suppress(ValueError, RecursionError):
                schema = lark.quoted(_arguments(function))
                if len(schema) > room:
                    continue
                room -= len(schema)  # also if it fails, so that the work is bounded
                call = _call(function, form, lark.json(schema, is_strict=False))
                if (growth := len(call) - len(calls[at]) - len(schema)) <= room:
                    calls[at], room = call, room - growth
    return " | ".join(calls)


def _call(function: Function, form: CallFormat, arguments: str) -> str:
    head = f'{{"name": {lark.quoted(function.name)}, "{form.arguments_key}": '
    return f'{lark.quoted(head)} {arguments} "}}"'


def _arguments(function: Function) -> dict[str, Any]:
    """Arguments are always an object, even if the schema would also allow null."""
    schema = {key: value for key, value in (function.parameters or {}).items() if not key.endswith("nullable")}
    if function.strict and "object" not in str(schema.get("type", "object")).lower():
        raise ValueError(f"the `parameters` of {function.name!r} are not of the type object")
    is_empty = not any(value for key, value in schema.items() if key not in ("type", "title", "description"))
    return _NO_ARGUMENTS if is_empty and schema.get("additionalProperties") != {} else schema | {"type": "object"}
