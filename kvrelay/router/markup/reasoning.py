"""Tells a model's reasoning from its answer."""

from typing import Literal

from kvrelay.router.grammars import lark
from kvrelay.router.markup.tape import Tape, Trimmer, Waits
from kvrelay.router.text.chat import CLOSER, OPENER, Chat

# Where a reply starts, in relation to the reasoning. From "before", the model may skip its reasoning.
Start = Literal["inside", "before", "after"]

STARTS: dict[str, Start] = {"qwen3": "before", "qwen3-thinking": "inside", "deepseek-r1": "inside"}


def start_of(chat: Chat, prompt_end: str, usual: Start) -> Start:
    """A template, or a message that is continued, may have opened or closed the reasoning."""
    if chat.continues and (begun := chat.messages[-1]["content"]).strip():
        return "inside" if begun.lstrip().startswith(OPENER) and CLOSER not in begun else "after"
    end = prompt_end.rstrip()
    return "inside" if end.endswith(OPENER) else "after" if end.endswith(CLOSER) else usual


def after_reasoning(grammar: str, start: Start, markers: lark.Markers) -> str:
    """The same grammar, but with the reasoning before it left free."""
    if start == "after":
        return grammar
    thought = "thought" if start == "inside" else f"({lark.literal(OPENER, markers)} thought)?"
    if start == "inside" and OPENER in markers:  # free text has no markers, and the model may write this one itself
        thought = f"{lark.literal(OPENER, markers)}? thought"
    rules = [r"thought: text /\n\n?/?", lark.text_until("text", CLOSER, markers), lark.TEXT]
    return "\n".join([f"start: {thought} answer", *rules, lark.nested("answer", grammar)])


class ReasoningParser:
    """Whitespace is dropped around the reasoning, and at the start of the answer that follows it."""

    def __init__(self, start: Start, streams: bool = True) -> None:
        """Unless it `streams`, the reasoning is given in one piece."""
        self._tape, self._trimmer, self._streams, self._is_done = Tape(), Trimmer(), streams, False
        self._thoughts: list[str] = []
        self._answer = ""
        self._parser = self._reply(start)

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
        """The reasoning and the answer that are now certain."""
        self._tape.play(self._parser, text, is_last)
        thought, answer, self._answer = "", self._answer, ""
        if self._streams or self._is_done:
            thought, self._thoughts = "".join(self._thoughts), []
        return thought, answer

    def _reply(self, start: Start) -> Waits[None]:
        tape = self._tape
        yield from tape.blanks()
        if (yield from tape.accept(OPENER)) or start == "inside":
            yield from tape.blanks()
            tape.take()
            yield from tape.into(self._think, tape.until(CLOSER))
            self._is_done = True
            yield from tape.accept(CLOSER)
            yield from tape.blanks()
            tape.take()
        yield from tape.into(self._say, tape.rest())

    def _think(self, text: str) -> None:
        self._thoughts.append(self._trimmer.push(text))

    def _say(self, text: str) -> None:
        self._answer += text
