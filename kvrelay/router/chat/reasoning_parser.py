"""The reasoning parser: separates a model's reasoning (`<think>...</think>`) from its answer."""

from typing import Literal

from kvrelay.router.chat.stream_cursor import Parsing, StreamCursor, WhitespaceTrimmer
from kvrelay.router.chat.template import THINK_END, THINK_START, ChatPrompt
from kvrelay.router.grammar import lark

# Where a reply starts, relative to the reasoning. From "before", the model may skip its reasoning.
ReasoningStart = Literal["inside", "before", "after"]

REASONING_STARTS: dict[str, ReasoningStart] = {"qwen3": "before", "qwen3-thinking": "inside", "deepseek-r1": "inside"}


def find_reasoning_start(chat: ChatPrompt, prompt_end: str, default: ReasoningStart) -> ReasoningStart:
    """Where this reply starts. The template, or a continued message, may have opened or closed the reasoning."""
    if chat.continue_final_message and (prefix := chat.messages[-1]["content"]).strip():
        return "inside" if prefix.lstrip().startswith(THINK_START) and THINK_END not in prefix else "after"
    end = prompt_end.rstrip()
    return "inside" if end.endswith(THINK_START) else "after" if end.endswith(THINK_END) else default


def grammar_after_reasoning(grammar: str, start: ReasoningStart, markers: lark.Markers) -> str:
    """Extends a grammar so that unconstrained reasoning may come before the answer."""
    if start == "after":
        return grammar
    thought = "thought" if start == "inside" else f"({lark.literal(THINK_START, markers)} thought)?"
    # Free text excludes marker tokens, but the model may write the opening one itself.
    if start == "inside" and THINK_START in markers:
        thought = f"{lark.literal(THINK_START, markers)}? thought"
    rules = [r"thought: text /\n\n?/?", lark.text_until("text", THINK_END, markers), lark.TEXT]
    return "\n".join([f"start: {thought} answer", *rules, lark.nested("answer", grammar)])


class ReasoningParser:
    """Streaming reasoning parser. Drops whitespace around the reasoning, and at the start of the answer after it."""

    def __init__(self, start: ReasoningStart, streams: bool = True) -> None:
        """With `streams` False, the reasoning is returned in one piece, once it has ended."""
        self._cursor, self._trimmer, self._streams, self._is_done = StreamCursor(), WhitespaceTrimmer(), streams, False
        self._reasoning: list[str] = []
        self._answer = ""
        self._parser = self._parse_reply(start)

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
        """Adds text. Returns the reasoning and the answer that are now certain."""
        self._cursor.feed(self._parser, text, is_last)
        reasoning, answer, self._answer = "", self._answer, ""
        if self._streams or self._is_done:
            reasoning, self._reasoning = "".join(self._reasoning), []
        return reasoning, answer

    def _parse_reply(self, start: ReasoningStart) -> Parsing[None]:
        cursor = self._cursor
        yield from cursor.whitespace()
        if (yield from cursor.accept(THINK_START)) or start == "inside":
            yield from cursor.whitespace()
            cursor.take()
            yield from cursor.stream_to(self._emit_reasoning, cursor.until(THINK_END))
            self._is_done = True
            yield from cursor.accept(THINK_END)
            yield from cursor.whitespace()
            cursor.take()
        yield from cursor.stream_to(self._emit_answer, cursor.rest())

    def _emit_reasoning(self, text: str) -> None:
        self._reasoning.append(self._trimmer.push(text))

    def _emit_answer(self, text: str) -> None:
        self._answer += text
