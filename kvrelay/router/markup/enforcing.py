"""The grammar that makes a model keep to the tools on offer."""

from typing import Any

from kvrelay.router.grammars import lark
from kvrelay.router.markup.formats import CallFormat
from kvrelay.router.markup.tools import Function, Offer

_TEXT_THAT_IS_NO_OBJECT = r"TEXT: /\s*([^{\s](?s:.*))?/"
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


def calls_grammar(offer: Offer, form: CallFormat, answer: str | None, markers: lark.Markers) -> str:
    """`answer` is the grammar of a reply without calls, if that is not free.

    A required call comes at once: a model that may talk first, but may not end, talks until its tokens run out.
    """
    lark.within_limit(lark.quoted([each.parameters for each in offer.functions if each.strict or offer.is_required]))
    opener, closing = lark.literal(form.opener, markers), lark.literal(form.trail + form.closer, markers)
    lead = '" "? "["' if form.lead == "[" else lark.literal(form.lead, markers)  # Mistral's tokenizers differ in this
    more = f"({lark.quoted(form.separator)} call)*" if form.separator and not offer.is_single else ""
    has_more_blocks = not (form.separator or offer.is_single)
    rules = [
        f"block: {lead} call {more} {closing}",
        f"blocks: {opener} block " + (rf'("\n" {opener} block)*' if has_more_blocks else ""),
        f"call: {' | '.join(_call(function, offer, form) for function in offer.functions)}",
    ]
    bare = " | block" if form.may_be_bare else ""
    if offer.is_required:
        return "\n".join([f"start: blocks{bare}", *rules])
    if answer:
        return "\n".join(["start: blocks | answer", *rules, lark.nested("answer", answer)])
    start = "(text block)* TEXT" if form.closer and not offer.is_single else f"TEXT | text block{bare}"
    text = _TEXT_THAT_IS_NO_OBJECT if form.may_be_bare else lark.TEXT
    return "\n".join([f"start: {start}", *rules, lark.text_until("text", form.opener, markers), text])


def _call(function: Function, offer: Offer, form: CallFormat) -> str:
    head = f'{{"name": {lark.quoted(function.name)}, "{form.arguments_key}": '
    schema = _arguments(function) if function.strict or offer.is_required else {"type": "object"}
    return f'{lark.quoted(head)} {lark.json(schema, bool(function.strict))} "}}"'


def _arguments(function: Function) -> dict[str, Any]:
    schema = {"type": "object"} | (function.parameters or {})
    if schema["type"] != "object":
        raise ValueError(f"the `parameters` of {function.name!r} are not of the type object")
    is_empty = not any(value for key, value in schema.items() if key not in ("type", "title", "description"))
    return _NO_ARGUMENTS if is_empty and schema.get("additionalProperties") != {} else schema
