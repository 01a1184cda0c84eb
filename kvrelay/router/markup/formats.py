"""How each family of models writes a tool call."""

import hashlib
import re
import secrets
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class CallFormat:
    """How a family of models writes tool calls.

    A block of calls is `opener`, `lead`, JSON objects with a name and arguments, `trail` and `closer`.
    """

    opener: str
    lead: str = ""
    separator: str = ""  # between calls; without one, each call has a block of its own
    trail: str = ""
    closer: str = ""
    arguments_key: str = "arguments"
    may_be_bare: bool = False  # at the start of a reply, the opener may be missing
    has_short_ids: bool = False  # the template refuses any id but nine letters and digits

    def written(self, calls: list[str]) -> str:
        """The text that a model writes for these calls, each given as JSON."""
        blocks = [self.separator.join(calls)] if self.separator else calls
        return "\n".join(f"{self.opener}{self.lead}{block}{self.trail}{self.closer}" for block in blocks)

    def new_id(self) -> str:
        return self.accepted_id(f"call_{secrets.token_hex(12)}")

    def accepted_id(self, call_id: str) -> str:
        """The id in a form that the template accepts: a conversation may have begun with another model."""
        return short_id(call_id) if self.has_short_ids else call_id


def short_id(call_id: str) -> str:
    """An id of nine letters and digits, as Mistral's templates demand."""
    return call_id if re.fullmatch("[a-zA-Z0-9]{9}", call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]


QWEN = CallFormat("<tool_call>", lead="\n", trail="\n", closer="</tool_call>")
LLAMA = CallFormat("<|python_tag|>", separator="; ", arguments_key="parameters", may_be_bare=True)
MISTRAL = CallFormat("[TOOL_CALLS]", lead="[", separator=", ", closer="]", has_short_ids=True)

FORMATS = {"qwen25": QWEN, "qwen": QWEN, "llama3": LLAMA, "mistral": MISTRAL}


def format_of(text: str) -> CallFormat | None:
    """The format that a text, such as a template's instructions for tool calls, describes. None if it is unknown."""
    if any(mark in text for mark in ("<function=", "<arg_key>", "[ARGS]")):  # known openers, but no JSON object
        return None
    if "<|start_header_id|>" in text and "ipython" in text:
        return LLAMA
    return next((each for each in FORMATS.values() if each.opener in text), None)
