"""The errors that reach a person: an operator or a client."""

from collections.abc import Iterator
from contextlib import contextmanager


class StartupError(Exception):
    """A command cannot do its job. The message is one line that names the cause."""


class RequestError(Exception):
    """A request cannot be served. The client gets the message with this HTTP status."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = int(status)  # an `HTTPStatus` would show its name in logs


class MalformedRequest(RequestError):
    """The body is not JSON, or not of the route's shape."""


class PromptTooLong(RequestError):
    """The prompt, alone or with the new tokens that are asked for, has more tokens than a sequence may."""


class LeakError(Exception):
    """A node's books do not add up. It ends, as it can no longer vouch for whose a page is."""


@contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Puts `subject`, such as a flag and its value, in front of an error's message."""
    try:
        yield
    except StartupError as error:
        raise StartupError(f"{subject}: {error}") from error
