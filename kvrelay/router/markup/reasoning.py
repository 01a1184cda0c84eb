"""The reasoning parser: separates a model's reasoning (`<think>...</think>`) from its answer."""

from typing import Literal

from kvrelay.router.grammars import lark
from kvrelay.router.markup.tape import Tape, Trimmer, Waits
from kvrelay.router.text.chat import CLOSER, OPENER, Chat

# Where a reply starts, relative to the reasoning. From "before", the model may skip its reasoning.
Start = Literal["inside", "before", "after"]

STARTS: dict[str, Start] = {"qwen3": "before", "qwen3-thinking": "inside", "deepseek-r1": "inside"}


def start_of(chat: Chat, prompt_end: str, default: Start) -> Start:
    """Where this reply starts. The template, or a continued message, may have opened or closed the reasoning."""
    if chat.continues and (prefix := chat.messages[-1]["content"]).strip():
        return "inside" if prefix.lstrip().startswith(OPENER) and CLOSER not in prefix else "after"
    end = prompt_end.rstrip()
    return "inside" if end.endswith(OPENER) else "after" if end.endswith(CLOSER) else default


def after_reasoning(grammar: str, start: Start, markers: lark.Markers) -> str:
    """Extends a grammar so that unconstrained reasoning may come before the answer."""
    if start == "after":
        return grammar
    thought = "thought" if start == "inside" else f"({lark.literal(OPENER, markers)} thought)?"
    if start == "inside" and OPENER in markers:  # free text excludes marker tokens, but the model may write this one
        thought = f"{lark.literal(OPENER, markers)}? thought"
    rules = [r"thought: text /\n\n?/?", lark.text_until("text", CLOSER, markers), lark.TEXT]
    return "\n".join([f"start: {thought} answer", *rules, lark.nested("answer", grammar)])


class ReasoningParser:
    """Streaming reasoning parser. Drops whitespace around the reasoning, and at the start of the answer after it."""

    def __init__(self, start: Start, streams: bool = True) -> None:
        """With `streams` False, the reasoning is returned in one piece, once it has ended."""
        self._cursor, self._trimmer, self._streams, self._is_done = Tape(), Trimmer(), streams, False
        self._reasoning: list[str] = []
        self._answer = ""
        self._parser = self._parse_reply(start)

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
        """Adds text. Returns the reasoning and the answer that are now certain."""
        self._cursor.play(self._parser, text, is_last)
        reasoning, answer, self._answer = "", self._answer, ""
        if self._streams or self._is_done:
            reasoning, self._reasoning = "".join(self._reasoning), []
        return reasoning, answer

    def _parse_reply(self, start: Start) -> Waits[None]:
        cursor = self._cursor
        yield from cursor.blanks()
        if (yield from cursor.accept(OPENER)) or start == "inside":
            yield from cursor.blanks()
            cursor.take()
            yield from cursor.into(self._emit_reasoning, cursor.until(CLOSER))
            self._is_done = True
            yield from cursor.accept(CLOSER)
            yield from cursor.blanks()
            cursor.take()
        yield from cursor.into(self._emit_answer, cursor.rest())

    def _emit_reasoning(self, text: str) -> None:
        self._reasoning.append(self._trimmer.push(text))

    def _emit_answer(self, text: str) -> None:
        self._answer += text
