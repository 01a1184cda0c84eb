"""Shows a choice as the assistant's message, whole or in deltas."""

from collections import defaultdict
from dataclasses import dataclass
from os.path import commonprefix

from msgspec import Raw

from kvrelay.router.api.bodies import Json
from kvrelay.router.api.openai import Form
from kvrelay.router.api.openai_logprobs import chat_logprobs
from kvrelay.router.api.replies import encode
from kvrelay.router.markup.calls import CallParser, CallPart
from kvrelay.router.markup.formats import CallFormat
from kvrelay.router.markup.reasoning import ReasoningParser, Start
from kvrelay.router.requests.choice import Choice
from kvrelay.router.text.stops import Stops
from kvrelay.router.text.tokenizer import Tokenizer


class PlainMessage(Form):
    """Formats a single choice that has only text: the fast path."""

    def whole(self, choice: Choice) -> Json:
        return {"message": {"role": "assistant", "content": choice.text}}

    def step(self, choice: Choice, text: str) -> Json:
        is_first = len(text) == choice.characters
        return {"delta": {"role": "assistant", "content": text} if is_first else {"content": text}}


@dataclass(frozen=True, slots=True)
class Markup:
    """What the reasoning and tool-call parsers look for in one request's output."""

    call_format: CallFormat
    functions: frozenset[str]
    reasoning: Start
    streams_reasoning: bool
    shows_reasoning: bool = True
    begun_calls: str = ""  # the end of a continued message, from where a tool call may start


class _MessageParser:
    """Splits one choice's text into reasoning, content and tool calls, incrementally.

    Stop strings apply only to the content. So for a choice that has any, this parser replaces the `StopMatcher` and
    sees the text token by token. Other text is parsed only when it is read.
    """

    def __init__(self, config: Markup) -> None:
        self.has_begun, self.unread, self.tokens_sent = False, "", 0
        self._format, self._shows_reasoning, start = config.call_format, config.shows_reasoning, config.reasoning
        self._reasoning = ReasoningParser(start, config.streams_reasoning) if start != "after" else None
        self._calls = CallParser(config.call_format, config.functions) if config.functions else None
        self._stops: Stops | None = None
        self._reasoning_texts, self._texts, self._parts = list[str](), list[str](), list[CallPart]()
        self._held_prefix = ""  # text that the client already has, in case it turns out not to be a tool call
        if self._calls and config.begun_calls:
            said, self._parts = self._calls.feed(config.begun_calls, is_last=False)
            self._held_prefix = "" if self._parts else config.begun_calls.removeprefix(said)

    @property
    def has_calls(self) -> bool:
        return bool(self._calls and self._calls.count)

    @property
    def matched(self) -> str | None:
        return self._stops.matched if self._stops else None

    def take_over(self, stops: Stops) -> Stops:
        self._stops = stops
        return self

    def push(self, text: str) -> str:
        self._parse(text, is_last=False)
        return text

    def end(self, text: str) -> str:
        self._parse(text, is_last=True)
        return text

    def read(self, text: str, is_last: bool) -> Json:
        """Returns the message fields that have new content."""
        text, self.unread = self.unread + text, ""
        if not self._stops:
            self._parse(text, is_last)
        reasoning_text = "".join(self._reasoning_texts) if self._shows_reasoning else ""
        calls = [self._format_call(part) for part in self._parts]
        fields = {"reasoning_content": reasoning_text, "content": "".join(self._texts), "tool_calls": calls}
        self._reasoning_texts, self._texts, self._parts = [], [], []
        return {name: value for name, value in fields.items() if value}

    def _parse(self, text: str, is_last: bool) -> None:
        if self._reasoning:
            reasoning_text, text = self._reasoning.feed(text, is_last)
            self._reasoning_texts.append(reasoning_text)
        if self._calls:
            text, parts = self._calls.feed(text, is_last)
            for part in parts:
                if self._parts and part.name is None:
                    self._parts[-1].arguments += part.arguments
                else:
                    self._parts.append(part)
            if self._held_prefix and not self.has_calls:
                known = len(commonprefix([text, self._held_prefix]))  # noqa: RUF071
                text, self._held_prefix = text[known:], self._held_prefix[known:]
        if self._stops:
            text = self._stops.end(text) if is_last else self._stops.push(text)
        self._texts.append(text)

    def _format_call(self, part: CallPart) -> Json:
        if part.name is None:
            return {"index": part.index, "function": {"arguments": part.arguments}}
        function = {"name": part.name, "arguments": part.arguments}
        return {"index": part.index, "id": self._format.new_id(), "type": "function", "function": function}


class RichMessage(Form):
    """Formats several choices, or one that may have reasoning, tool calls, logprobs or a hidden state."""

    is_plain = False

    def __init__(self, config: Markup, tokenizer: Tokenizer, choices: list[Choice]) -> None:
        self._tokenizer, self._has_tools = tokenizer, bool(config.functions)
        self._parsers: dict[int, _MessageParser] = defaultdict(lambda: _MessageParser(config))
        if config.functions or config.reasoning != "after":
            for choice in choices:
                if choice.has_stops:
                    choice.matcher = self._parsers[choice.index].take_over(choice.matcher)

    def whole(self, choice: Choice) -> Json:
        parser = self._parsers[choice.index]
        gained = parser.read(choice.text, is_last=True)
        message = {"role": "assistant", "content": None if parser.has_calls else ""} | gained
        return {"message": message, **self._choice_fields(choice, parser), **self._hidden_states(choice)}

    def step(self, choice: Choice, text: str) -> Json | None:
        """Always sends a choice's first delta, as OpenAI's client numbers choices in the order that it sees them."""
        parser = self._parsers[choice.index]
        role, parser.has_begun = {} if parser.has_begun else {"role": "assistant"}, True
        if role and choice.sample and choice.readings and not choice.finish:
            parser.unread = text  # OpenAI's client would count the logprobs in a later choice's first chunk twice.
            return {"delta": role}
        delta, choice_fields = parser.read(text, is_last=bool(choice.finish)), self._choice_fields(choice, parser)
        if not (delta or choice_fields or role or choice.finish):
            return None
        if not (delta or parser.has_calls or (self._has_tools and not choice.finish)):
            delta = {"content": ""}
        return {"delta": role | delta | self._hidden_states(choice), **choice_fields}

    def _choice_fields(self, choice: Choice, parser: _MessageParser) -> Json:
        """Returns the choice's fields outside `message`: `finish_reason` and `logprobs`."""
        fields: Json = {"finish_reason": "tool_calls"} if choice.finish == "stop" and parser.has_calls else {}
        if choice.readings and choice.readings.wanted.logprobs:
            start, parser.tokens_sent = parser.tokens_sent, len(choice.tokens)
            fields["logprobs"] = Raw(encode(chat_logprobs(choice, start, parser.tokens_sent, self._tokenizer)))
        return fields

    def _hidden_states(self, choice: Choice) -> Json:
        """Returns the hidden state that a finished choice's last token was sampled from."""
        if not (choice.finish and choice.readings and choice.readings.wanted.states_from is not None):
            return {}
        return {"hidden_states": choice.readings.states(self._tokenizer.config.hidden_size)[-1:].ravel().tolist()}
