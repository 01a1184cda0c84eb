"""Output events: a reply's text, reasoning and tool calls, in order and independent of the API dialect."""

from dataclasses import dataclass
from os.path import commonprefix

from kvrelay.router.chat.reasoning_parser import (
    ReasoningParser,
    ReasoningStart,
)
from kvrelay.router.chat.tool_call_parser import ToolCallDelta, ToolCallFormat, ToolCallParser
from kvrelay.router.generation.output_processor import Choice
from kvrelay.router.generation.stop_strings import StopMatcher


@dataclass(slots=True)
class TextDelta:
    text: str


@dataclass(slots=True)
class ReasoningDelta:
    text: str


@dataclass(slots=True)
class ToolCallStart:
    """The start of a tool call. Every `ArgumentsDelta` up to the next start belongs to it."""

    index: int  # among the reply's calls
    id: str
    name: str


@dataclass(slots=True)
class ArgumentsDelta:
    """The next piece of a tool call's arguments, which together are a JSON object unless the reply was cut short."""

    index: int
    text: str


# A delta's text is never empty. Of one `OutputParser.read`, no two neighbouring deltas are of the same class.
OutputEvent = TextDelta | ReasoningDelta | ToolCallStart | ArgumentsDelta


@dataclass(frozen=True, slots=True)
class ParserConfig:
    """What the reasoning and tool-call parsers look for in one request's output."""

    call_format: ToolCallFormat
    functions: frozenset[str]
    reasoning: ReasoningStart
    streams_reasoning: bool
    shows_reasoning: bool = True
    call_prefix: str = ""  # the end of a continued message, from where a tool call may start

    @property
    def is_plain(self) -> bool:
        """Whether all of the output is text, so that nothing has to be parsed."""
        return not self.functions and self.reasoning == "after"


class OutputParser:
    """Turns one choice's text into output events, incrementally.

    Stop strings apply only to the content. So for a choice that has any, this parser replaces the `StopMatcher` and
    sees the text token by token. Other text is parsed only when it is read.
    """

    def __init__(self, config: ParserConfig, choice: Choice) -> None:
        self._format, self._shows_reasoning, start = config.call_format, config.shows_reasoning, config.reasoning
        self._reasoning = ReasoningParser(start, config.streams_reasoning) if start != "after" else None
        self._calls = ToolCallParser(config.call_format, config.functions) if config.functions else None
        self._events: list[OutputEvent] = []
        self._stops: StopMatcher | None = None
        if choice.has_stops and not config.is_plain:
            self._stops, choice.stop_matcher = choice.stop_matcher, self
        self._held_prefix = ""  # text that the client already has, in case it turns out not to be a tool call
        if self._calls and config.call_prefix:
            content, deltas = self._calls.feed(config.call_prefix, is_last=False)
            self._add_calls(deltas)
            self._held_prefix = "" if deltas else config.call_prefix.removeprefix(content)

    @property
    def has_calls(self) -> bool:
        return bool(self._calls and self._calls.count)

    @property
    def matched(self) -> str | None:
        return self._stops.matched if self._stops else None

    def push(self, text: str) -> str:
        self._parse(text, is_last=False)
        return text

    def end(self, text: str) -> str:
        self._parse(text, is_last=True)
        return text

    def read(self, text: str, is_last: bool) -> list[OutputEvent]:
        """Takes the text that the choice has gained since the last read. Returns the events that are now certain."""
        if not self._stops:
            self._parse(text, is_last)
        events, self._events = self._events, []
        return events

    def _parse(self, text: str, is_last: bool) -> None:
        deltas: list[ToolCallDelta] = []
        if self._reasoning:
            reasoning, text = self._reasoning.feed(text, is_last)
            if reasoning and self._shows_reasoning:
                self._add(ReasoningDelta(reasoning))
        if self._calls:
            text, deltas = self._calls.feed(text, is_last)
            if self._held_prefix and not self.has_calls:
                known = len(commonprefix([text, self._held_prefix]))  # noqa: RUF071
                text, self._held_prefix = text[known:], self._held_prefix[known:]
        if self._stops:
            text = self._stops.end(text) if is_last else self._stops.push(text)
        if text:
            self._add(TextDelta(text))
        if deltas:
            self._add_calls(deltas)

    def _add_calls(self, deltas: list[ToolCallDelta]) -> None:
        for delta in deltas:
            if delta.name is not None:
                self._events.append(ToolCallStart(delta.index, self._format.new_id(), delta.name))
            if delta.arguments:
                self._add(ArgumentsDelta(delta.index, delta.arguments))

    def _add(self, delta: TextDelta | ReasoningDelta | ArgumentsDelta) -> None:
        if self._events and isinstance(last := self._events[-1], type(delta)):
            last.text += delta.text
        else:
            self._events.append(delta)
