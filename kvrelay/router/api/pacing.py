"""Merges a stream's steps into fewer events, for `stream_interval`."""

from collections.abc import Callable

from kvrelay.router.requests.choice import Choice

Step = Callable[[Choice, str], bytes | None]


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
