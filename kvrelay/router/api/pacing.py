"""Merges a stream's steps into fewer events, for `stream_interval` and to bound the size of a cumulative stream."""

from collections.abc import Callable

from kvrelay.router.requests.choice import Choice

Step = Callable[[Choice, str], bytes | None]

FREE_BYTES = 2**20  # of a cumulative stream, within which every step has its event
BYTES_PER_TOKEN = 2**10  # that the rest of it may take, beside the repetitions
REPETITIONS = 8  # of each token's own text, id and logprobs


def paced(of_step: Step, choices: list[Choice]) -> Step:
    """A choice's first token and its last are never kept waiting."""
    if all(choice.stream_interval == 1 for choice in choices):
        return of_step
    waiting: dict[Choice, list[str]] = {choice: [] for choice in choices}
    due = dict.fromkeys(choices, 0)  # in tokens

    def of_steps(choice: Choice, text: str) -> bytes | None:
        waiting[choice].append(text)
        if len(choice.tokens) < due[choice] and not choice.finish:
            return None
        text, waiting[choice], due[choice] = "".join(waiting[choice]), [], len(choice.tokens) + choice.stream_interval
        return of_step(choice, text)

    return of_steps


class CumulativePacer:
    """Spaces out events that repeat all of a result so far, so that a stream's size is linear in its answers'.

    After an event, its choice waits for as many tokens as pay for that event's bytes. It waits at most until its answer
    has doubled, as an event may be large only for its prompt's logprobs.
    """

    def __init__(self, so_far: Callable[[Choice], bytes]) -> None:
        self._so_far, self._sent_bytes = so_far, 0
        self._first: dict[Choice, tuple[int, int]] = {}  # the tokens and bytes of each choice's first event
        self._last: dict[Choice, tuple[int, int]] = {}  # the tokens of its last event, and at which the next is due

    def is_due(self, choice: Choice) -> bool:
        """A choice's first step and its last always are."""
        return choice not in self._last or len(choice.tokens) >= self._last[choice][1] or bool(choice.finish)

    def event(self, choice: Choice, _text: str) -> bytes:
        event, tokens, gap = self._so_far(choice), len(choice.tokens), 0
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
