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
    """For one choice that is nothing but text."""

    def whole(self, choice: Choice) -> Json:
        return {"message": {"role": "assistant", "content": choice.text}}

    def step(self, choice: Choice, text: str) -> Json:
        is_first = len(text) == choice.characters
        return {"delta": {"role": "assistant", "content": text} if is_first else {"content": text}}


@dataclass(frozen=True, slots=True)
class Markup:
    """What is looked for in one request's replies."""

    call_format: CallFormat
    functions: frozenset[str]
    reasoning: Start
    streams_reasoning: bool
    shows_reasoning: bool = True
    begun_calls: str = ""  # the end of a message that is continued, from where a call may start in it


class _Reply:
    """Parts one choice's text into reasoning, content and tool calls as it comes.

    Stops apply to the content alone. So a choice that has any sends its text through here token by token, in place of
    its `Stops`. Any other text is parsed only when it is read.
    """

    def __init__(self, markup: Markup) -> None:
        self.has_begun, self.unread, self.tokens_shown = False, "", 0
        self._format, self._shows_reasoning, start = markup.call_format, markup.shows_reasoning, markup.reasoning
        self._reasoning = ReasoningParser(start, markup.streams_reasoning) if start != "after" else None
        self._calls = CallParser(markup.call_format, markup.functions) if markup.functions else None
        self._stops: Stops | None = None
        self._thoughts, self._texts, self._parts = list[str](), list[str](), list[CallPart]()
        self._held_of_begun = ""  # which the client has already, should it turn out not to be a call
        if self._calls and markup.begun_calls:
            said, self._parts = self._calls.feed(markup.begun_calls, is_last=False)
            self._held_of_begun = "" if self._parts else markup.begun_calls.removeprefix(said)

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
        """The fields of the message that gain something."""
        text, self.unread = self.unread + text, ""
        if not self._stops:
            self._parse(text, is_last)
        thought = "".join(self._thoughts) if self._shows_reasoning else ""
        calls = [self._shown(part) for part in self._parts]
        fields = {"reasoning_content": thought, "content": "".join(self._texts), "tool_calls": calls}
        self._thoughts, self._texts, self._parts = [], [], []
        return {name: value for name, value in fields.items() if value}

    def _parse(self, text: str, is_last: bool) -> None:
        if self._reasoning:
            thought, text = self._reasoning.feed(text, is_last)
            self._thoughts.append(thought)
        if self._calls:
            text, parts = self._calls.feed(text, is_last)
            for part in parts:
                if self._parts and part.name is None:
                    self._parts[-1].arguments += part.arguments
                else:
                    self._parts.append(part)
            if self._held_of_begun and not self.has_calls:
                known = len(commonprefix([text, self._held_of_begun]))  # noqa: RUF071
                text, self._held_of_begun = text[known:], self._held_of_begun[known:]
        if self._stops:
            text = self._stops.end(text) if is_last else self._stops.push(text)
        self._texts.append(text)

    def _shown(self, part: CallPart) -> Json:
        if part.name is None:
            return {"index": part.index, "function": {"arguments": part.arguments}}
        function = {"name": part.name, "arguments": part.arguments}
        return {"index": part.index, "id": self._format.new_id(), "type": "function", "function": function}


class RichMessage(Form):
    """For several choices, or for one that may have reasoning, tool calls, logprobs or a hidden state."""

    is_plain = False

    def __init__(self, markup: Markup, tokenizer: Tokenizer, choices: list[Choice]) -> None:
        self._tokenizer, self._has_tools = tokenizer, bool(markup.functions)
        self._replies: dict[int, _Reply] = defaultdict(lambda: _Reply(markup))
        if markup.functions or markup.reasoning != "after":
            for choice in choices:
                if choice.has_stops:
                    choice.matcher = self._replies[choice.index].take_over(choice.matcher)

    def whole(self, choice: Choice) -> Json:
        reply = self._replies[choice.index]
        gained = reply.read(choice.text, is_last=True)
        message = {"role": "assistant", "content": None if reply.has_calls else ""} | gained
        return {"message": message, **self._beside(choice, reply), **self._states(choice)}

    def step(self, choice: Choice, text: str) -> Json | None:
        """A choice's first step is always sent, as OpenAI's client numbers choices in the order that it meets them."""
        reply = self._replies[choice.index]
        role, reply.has_begun = {} if reply.has_begun else {"role": "assistant"}, True
        if role and choice.sample and choice.readings and not choice.finish:
            reply.unread = text  # that client would count the logprobs in a later choice's first chunk twice
            return {"delta": role}
        delta, beside = reply.read(text, is_last=bool(choice.finish)), self._beside(choice, reply)
        if not (delta or beside or role or choice.finish):
            return None
        if not (delta or reply.has_calls or (self._has_tools and not choice.finish)):
            delta = {"content": ""}
        return {"delta": role | delta | self._states(choice), **beside}

    def _beside(self, choice: Choice, reply: _Reply) -> Json:
        """The fields of the choice that stand outside its message."""
        fields: Json = {"finish_reason": "tool_calls"} if choice.finish == "stop" and reply.has_calls else {}
        if choice.readings and choice.readings.wanted.logprobs:
            start, reply.tokens_shown = reply.tokens_shown, len(choice.tokens)
            fields["logprobs"] = Raw(encode(chat_logprobs(choice, start, reply.tokens_shown, self._tokenizer)))
        return fields

    def _states(self, choice: Choice) -> Json:
        """Once the choice has finished, the hidden state that its last token was sampled from."""
        if not (choice.finish and choice.readings and choice.readings.wanted.states_from is not None):
            return {}
        return {"hidden_states": choice.readings.states(self._tokenizer.config.hidden_size)[-1:].ravel().tolist()}
