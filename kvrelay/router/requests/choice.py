"""One sequence as its client sees it: what was asked, and the text so far."""

from dataclasses import dataclass, field
from typing import Literal

from kvrelay.protocol.extras import Extras, Grammar, Wanted
from kvrelay.protocol.figures import Guesses
from kvrelay.protocol.messages import FinishReason, Sampling, Update
from kvrelay.protocol.wishes import Weights
from kvrelay.router.media.prompts import PromptMedia
from kvrelay.router.observe.timeline import Timeline
from kvrelay.router.requests.options import Options
from kvrelay.router.requests.readings import Readings
from kvrelay.router.text.chat import Chat
from kvrelay.router.text.embeds import Embeds
from kvrelay.router.text.patterns import Patterns
from kvrelay.router.text.stops import Stops, StopStrings
from kvrelay.router.text.tokenizer import Prompt, Tokenizer


@dataclass(slots=True)
class Ask:
    """One prompt and its options, independent of the API dialect. It becomes `options.n` choices."""

    prompt: Prompt | Embeds
    options: Options
    max_new_tokens: int | None  # None means as many as fit
    grammar: Grammar | None = None
    wanted: Wanted | None = None  # a `states_from` of -1 stands for the prompt's last token
    context: list[int] = field(default_factory=list)  # a session's tokens, which come before the prompt
    shown_ids: frozenset[int] | None = None  # the tokens that decode to text; overrides `skip_special_tokens`
    salt: str = ""
    media: PromptMedia | None = None
    adapter: str = ""  # the LoRA adapter's digest


class Choice:
    """One sequence as the client sees it. Detokenizes its tokens incrementally and applies the stop strings."""

    timeline: Timeline  # set before the sequence starts

    def __init__(
        self,
        index: int,
        ask: Ask,
        prompt: list[int],
        sampling: Sampling,
        extras: Extras | None,
        tokenizer: Tokenizer,
        patterns: Patterns | None = None,
        stops: list[str] | None = None,
    ) -> None:
        """Choices are numbered by prompt, then by sample. `stops` overrides the stop strings of the options."""
        self.samples, self.sample, self.extras = ask.options.n, index % ask.options.n, extras
        self.readings = Readings(extras.wanted) if extras and extras.wanted else None
        self.index, self.prompt, self.sampling, self.stops = index, prompt, sampling, stops or ask.options.stops
        self.characters = 0  # of `text`
        self._text_parts: list[str] = []  # joined on demand: appending to one string would copy it for each token
        self.tokens: list[int] = []
        self.cached_tokens, self.guesses = 0, Guesses()
        self.weights: Weights | None = None  # the weight version that generated it, once known
        self.finish: FinishReason | Literal["abort"] | None = None
        self.matched: int | str | None = None  # the stop token or stop string that ended it
        self.stream_interval = ask.options.stream_interval
        # A chat reply starts a new text, so it gets no leading space from the prompt.
        context = [] if isinstance(ask.prompt, Chat) and not ask.prompt.continues else prompt
        shown_ids = ask.shown_ids
        if ask.grammar and ask.options.skip_special_tokens and ask.options.has_structural_tag():
            # The grammar allows only two kinds of special token: those in its tags, which must show, and stop tokens.
            shown_ids = tokenizer.known_ids
            if ask.options.no_stop_trim or ask.options.include_stop_str_in_output:
                shown_ids -= sampling.stop_ids - tokenizer.ordinary_ids
        self._detokenizer = tokenizer.detokenizer(context, ask.options.skip_special_tokens, shown_ids)
        self._keeps_stop = ask.options.no_stop_trim or ask.options.include_stop_str_in_output
        self.matcher: Stops = StopStrings(self.stops, patterns, self._keeps_stop)  # a route may wrap it
        self.has_stops, self._hidden_size = bool(self.stops or patterns), tokenizer.config.hidden_size

    @property
    def text(self) -> str:
        self._text_parts = ["".join(self._text_parts)]
        return self._text_parts[0]

    def accept(self, update: Update) -> str:
        """Applies a node's update and returns the new text. A stop token is counted, but has no text unless kept."""
        self.cached_tokens = update.cached_tokens
        if update.guesses:
            self.guesses.add(update.guesses)
        if update.details and self.readings:
            self.readings.add(update.details)
        delta = ""
        for token in update.tokens:
            self.tokens.append(token)
            if token in self.sampling.stop_ids:
                self.matched = token
                if not self._keeps_stop:
                    continue
            if not self.has_stops:
                delta += self._detokenizer.push(token)
            else:
                delta += self.matcher.push(self._detokenizer.push(token))
                if self.matcher.matched:
                    break
        if update.finish and not self.matcher.matched:
            delta += self.matcher.end(self._detokenizer.flush())
        self.finish = update.finish
        if self.matcher.matched:
            self.finish, self.matched = "stop", self.matcher.matched
            if self.readings:
                self.readings.cut(len(self.prompt), len(self.tokens), self._hidden_size)
        self._text_parts.append(delta)
        self.characters += len(delta)
        return delta
