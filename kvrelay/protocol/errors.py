"""The errors that reach a person: one for operators, one for clients."""


class StartupError(Exception):
    """A command cannot do its job. The message is one line that names the cause."""


class RequestError(Exception):
    """A request cannot be served. The client gets the message with this HTTP status."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
