"""Output events: a reply's text, reasoning and tool calls, in order and independent of the API dialect."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from os.path import commonprefix

from msgspec import Struct

from kvrelay.protocol.reply_formats import ReasoningFormat, ReasoningStart, ToolCallFormat
from kvrelay.router.chat.reasoning_parser import ReasoningParser, count_reasoning_tokens
from kvrelay.router.chat.tool_arguments import Signature
from kvrelay.router.chat.tool_call_parser import ToolCallDelta, ToolCallParser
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


class ParserConfig(Struct, frozen=True):
    """What the reasoning and tool-call parsers look for in one request's output."""

    call_format: ToolCallFormat
    functions: Mapping[str, Signature]  # those that may be called, by name
    reasoning_format: ReasoningFormat | None  # None if the reply has no such markup to parse
    reasoning_start: ReasoningStart
    token_bytes: Callable[[int], bytes]
    streams_reasoning: bool = True
    shows_reasoning: bool = True
    separates_reasoning: bool = True
    has_grammar: bool = False  # which does not hold within the reasoning
    calls_come_first: bool = False  # the reply is either calls or an answer, so markup within the answer is text
    call_prefix: str = ""  # the end of a continued message, from where a tool call may start

    @property
    def is_plain(self) -> bool:
        """Whether all of the output is text, so that nothing has to be parsed."""
        return not self.functions and not self.reasoning_format


class OutputParser:
    """Turns one choice's text into output events, incrementally.

    Stop strings apply only to the content. So for a choice that has any, this parser replaces the `StopMatcher` and
    sees the text token by token. Other text is parsed only when it is read.
    """

    def __init__(self, config: ParserConfig, choice: Choice) -> None:
        self._config, self._tokens, self._reasoning = config, choice.tokens, None
        if tags := config.reasoning_format:
            calls = config.call_format if config.functions and not config.has_grammar else None
            is_verbatim = not (config.separates_reasoning or tags.header)
            streams = config.streams_reasoning or is_verbatim
            self._reasoning = ReasoningParser(tags, config.reasoning_start, streams, calls, is_verbatim)
        self._calls = None
        if config.functions:
            self._calls = ToolCallParser(config.call_format, config.functions, calls_come_first=config.calls_come_first)
        self._events: list[OutputEvent] = []
        self._pieces: list[str] = []  # of the last event's text, if it has several
        self._stops: StopMatcher | None = None
        if choice.has_stops and not config.is_plain:
            self._stops, choice.stop_matcher = choice.stop_matcher, self
        self._held_prefix = ""  # text that the client already has, in case it turns out not to be a tool call
        if self._calls and config.call_prefix:
            parts = self._calls.feed(config.call_prefix, is_last=False)
            for delta in (part for part in parts if isinstance(part, ToolCallDelta)):
                self._add_call(delta)
            content = "".join(part for part in parts if isinstance(part, str))
            self._held_prefix = "" if self.has_calls else config.call_prefix.removeprefix(content)

    @property
    def reasoning_tokens(self) -> int:
        """The tokens of the reasoning that has been read, shown or not, without its tags. It scans the whole output."""
        if not (self._reasoning and self._reasoning.has_reasoning and (tags := self._config.reasoning_format)):
            return 0
        return count_reasoning_tokens(self._tokens, tags, self._config.token_bytes)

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
        if self._pieces:
            self._join_pieces()
        events, self._events = self._events, []
        return events

    def _parse(self, text: str, is_last: bool) -> None:
        if not self._reasoning:
            self._parse_answer(text, is_last)
            return
        for is_reasoning, piece in self._reasoning.feed(text, is_last):
            if not is_reasoning:
                self._parse_answer(piece, is_last=False)
            elif not self._config.separates_reasoning:
                self._add_text(piece)
            elif self._config.shows_reasoning and not self.matched:
                self._add(ReasoningDelta(piece))
        if is_last:
            self._parse_answer("", is_last=True)

    def _parse_answer(self, text: str, is_last: bool) -> None:
        for part in self._calls.feed(text, is_last) if self._calls else (text,):
            if isinstance(part, str):
                self._add_text(part)
            elif not self.matched:
                self._add_call(part)
        if is_last:
            self._release_held_text()

    def _add_text(self, text: str) -> None:
        if self._held_prefix:
            known = len(commonprefix([text, self._held_prefix]))  # noqa: RUF071
            text, self._held_prefix = text[known:], self._held_prefix[known:]
        if self._stops:
            text = "" if self._stops.matched else self._stops.push(text)
        if text:
            self._add(TextDelta(text))

    def _release_held_text(self) -> None:
        """Adds the text that might have started a stop string. None goes on across a tool call."""
        if self._stops and (text := self._stops.end("")):
            self._add(TextDelta(text))

    def _add_call(self, delta: ToolCallDelta) -> None:
        if delta.name is not None:
            self._held_prefix = ""
            self._release_held_text()
            self._join_pieces()
            self._events.append(ToolCallStart(delta.index, self._config.call_format.new_id(), delta.name))
        if delta.arguments:
            self._add(ArgumentsDelta(delta.index, delta.arguments))

    def _add(self, delta: TextDelta | ReasoningDelta | ArgumentsDelta) -> None:
        if self._events and type(self._events[-1]) is type(delta):
            self._pieces.append(delta.text)
            return
        if self._pieces:
            self._join_pieces()
        self._events.append(delta)

    def _join_pieces(self) -> None:
        if self._pieces and not isinstance(last := self._events[-1], ToolCallStart):
            last.text += "".join(self._pieces)
            self._pieces.clear()
