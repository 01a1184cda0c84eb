"""The errors that reach a person: an operator or a client."""

from collections.abc import Iterator
from contextlib import contextmanager


class OperatorError(Exception):
    """An error that is reported to the operator. The message is one line that names the cause."""


class StartupError(OperatorError):
    """A process or a CLI command cannot start, or cannot do its job."""


class CommandError(OperatorError):
    """An admin command has failed while the cluster serves."""


class CheckpointError(OperatorError):
    """A model's or an adapter's files cannot be used, at start or in an update."""


class RequestError(Exception):
    """A request cannot be served. The client gets the message with this HTTP status."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = int(status)  # an `HTTPStatus` would show its name in logs


class MalformedRequest(RequestError):
    """The body is not JSON, or not of the route's shape."""


class PromptTooLong(RequestError):
    """The prompt, alone or with the new tokens that are asked for, has more tokens than a sequence may.

    LiteLLM, LangChain and Claude Code recognise a context overflow by this wording, and then shorten the conversation.
    """

    def __init__(self, cause: str, *, tokens: int | None = None, limit: int | None = None) -> None:
        """`tokens` is None if they were not all counted, and `limit` if the prompt is over a limit of another kind."""
        counts = "" if tokens is None else f"{tokens} tokens > {limit} maximum, as "
        context = "" if limit is None else f" This model's maximum context length is {limit} tokens."
        super().__init__(f"prompt is too long: {counts}{cause}.{context}")
        self.tokens, self.limit = tokens, limit


class LeakError(Exception):
    """The leak check has failed. The node exits, as it can no longer be sure who owns a page."""


@contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Puts `subject`, such as a flag and its value, in front of an error's message."""
    try:
        yield
    except OperatorError as error:
        raise type(error)(f"{subject}: {error}") from error
