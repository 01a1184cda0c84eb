"""All that is known of one generation request, from its head to the last byte of its reply."""

from dataclasses import dataclass, field
from time import monotonic

from kvrelay.protocol.errors import RequestError
from kvrelay.router.choice import Choice
from kvrelay.router.observe.timeline import Timeline

CLIENT_LEFT = 499  # nginx's status for it


@dataclass(eq=False, slots=True)
class Visit:
    began: float = field(default_factory=monotonic)
    choices: list[Choice] = field(default_factory=list)  # once the request is found valid
    timelines: list[Timeline] = field(default_factory=list)  # one for each choice
    ended: float = 0.0
    status: int = 200  # of a stream that ends in an error, the error's
    error: str | None = None

    def fail(self, error: RequestError) -> None:
        """The first cause stands: a client may well hang up on hearing it."""
        if self.error is None:
            self.status, self.error = error.status, str(error)
