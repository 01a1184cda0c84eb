"""Merges a stream's steps into fewer events, for `stream_interval` and to bound the size of a cumulative stream."""

from collections.abc import Callable

from kvrelay.router.requests.choice import Choice

Step = Callable[[Choice, str], bytes | None]

FREE_BYTES = 2**20  # The start of a cumulative stream, in which every step gets an event.
BYTES_PER_TOKEN = 2**10  # After that, the stream may take this much per token, besides the repetitions.
REPETITIONS = 8  # How often each token's text, id and logprobs may be repeated.


def paced(encode_step: Step, choices: list[Choice]) -> Step:
    """Merges steps into one event per `stream_interval` tokens. A choice's first and last tokens never wait."""
    if all(choice.stream_interval == 1 for choice in choices):
        return encode_step
    waiting: dict[Choice, list[str]] = {choice: [] for choice in choices}
    due = dict.fromkeys(choices, 0)  # in tokens

    def encode_steps(choice: Choice, text: str) -> bytes | None:
        waiting[choice].append(text)
        if len(choice.tokens) < due[choice] and not choice.finish:
            return None
        text, waiting[choice], due[choice] = "".join(waiting[choice]), [], len(choice.tokens) + choice.stream_interval
        return encode_step(choice, text)

    return encode_steps


class CumulativePacer:
    """Spaces out the events of a cumulative stream, so that the stream's size is linear in the output's.

    After an event, a choice waits for enough tokens to pay for that event's bytes. It waits at most until its output
    has doubled, as an event may be large only because of the prompt's logprobs.
    """

    def __init__(self, encode_cumulative: Callable[[Choice], bytes]) -> None:
        self._encode_cumulative, self._sent_bytes = encode_cumulative, 0
        self._first: dict[Choice, tuple[int, int]] = {}  # the tokens and bytes of each choice's first event
        self._last: dict[Choice, tuple[int, int]] = {}  # the tokens of its last event, and at which the next is due

    def is_due(self, choice: Choice) -> bool:
        """A choice's first and last steps are always due."""
        return choice not in self._last or len(choice.tokens) >= self._last[choice][1] or bool(choice.finish)

    def event(self, choice: Choice, _text: str) -> bytes:
        event, tokens, gap = self._encode_cumulative(choice), len(choice.tokens), 0
        first_tokens, first_bytes = self._first.setdefault(choice, (tokens, len(event)))
        self._sent_bytes += len(event)
        if self._sent_bytes > FREE_BYTES:
            growth = max(0, len(event) - first_bytes) // max(1, tokens - first_tokens)  # in bytes per token
            gap = min(tokens, len(event) // (BYTES_PER_TOKEN + REPETITIONS * growth))
        self._last[choice] = tokens, tokens + max(gap, choice.stream_interval)
        return event

    def unsent(self) -> list[Choice]:
        """The choices that have tokens which no event has shown yet."""
        return [choice for choice, (tokens, _) in self._last.items() if len(choice.tokens) > tokens]
