"""Which markup the served model writes, by the flags or else by its chat template."""

from kvrelay.router.markup import reasoning
from kvrelay.router.markup.formats import FORMATS, QWEN, format_of
from kvrelay.router.text.tokenizer import Tokenizer
from kvrelay.settings import RouterSettings

_REASONING = (reasoning.OPENER, reasoning.CLOSER)


class Habits:
    def __init__(self, tokenizer: Tokenizer, settings: RouterSettings) -> None:
        template = tokenizer.template
        own = FORMATS.get(settings.tool_call_parser)
        if settings.tool_call_parser == "auto":  # a model whose template knows no tools is told the commonest format
            own = format_of(template.source) or (None if template.knows("tools") else QWEN)
        self.calls_freely = own is not None  # if not, only a grammar can make it write calls that are understood
        self.call_format = own or QWEN

        self.reasoning = reasoning.STARTS.get(settings.reasoning_parser)
        if settings.reasoning_parser == "auto" and any(tag in template.source for tag in _REASONING):
            self.reasoning = "before"

        marks = (self.call_format.opener, self.call_format.closer, *(_REASONING if self.reasoning else ()))
        hidden = {template.markers[mark] for mark in marks if mark in template.markers} - tokenizer.ordinary_ids
        self.shown_ids = tokenizer.ordinary_ids | hidden if hidden else None  # a parser must see its special tokens
