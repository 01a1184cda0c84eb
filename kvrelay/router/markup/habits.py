"""Which markup the served model writes, by the flags or else by its chat template."""

from kvrelay.router.markup import reasoning
from kvrelay.router.markup.formats import FORMATS, QWEN, format_of
from kvrelay.router.markup.telling import Json
from kvrelay.router.text.chat import CLOSER, OPENER
from kvrelay.router.text.tokenizer import Tokenizer
from kvrelay.settings import RouterSettings

_REASONING = (OPENER, CLOSER)
_USER: Json = {"role": "user", "content": "a"}
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "a", "arguments": {}}}


class Habits:
    def __init__(self, tokenizer: Tokenizer, settings: RouterSettings) -> None:
        template = tokenizer.template
        own = FORMATS.get(settings.tool_call_parser)
        if settings.tool_call_parser == "auto":  # a model whose template knows no tools is told the commonest format
            own = format_of(template.source) or (None if template.knows("tools") else QWEN)
        self.calls_freely = own is not None  # if not, only a grammar can make it write calls that are understood
        self.call_format = own or QWEN

        one, two = ([_USER, {"role": "assistant", "content": "", "tool_calls": [_CALL] * count}] for count in (1, 2))
        # A template that refuses even the plain case tells us nothing, and is given the benefit of the doubt.
        self.takes_several_calls = template.refuses(one) or not template.refuses(two)  # in one message
        self.takes_system = template.refuses([_USER]) or not template.refuses([_USER | {"role": "system"}, _USER])

        self.reasoning = reasoning.STARTS.get(settings.reasoning_parser)
        if settings.reasoning_parser == "auto" and any(tag in template.source for tag in _REASONING):
            self.reasoning = "before"

        marks = (self.call_format.opener, self.call_format.closer, *(_REASONING if self.reasoning else ()))
        hidden = {template.markers[mark] for mark in marks if mark in template.markers} - tokenizer.ordinary_ids
        self.shown_ids = tokenizer.ordinary_ids | hidden if hidden else None  # a parser must see its special tokens
