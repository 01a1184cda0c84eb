"""The state of one generation request, from its headers to the last byte of its response."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from http.client import responses
from time import monotonic, time

from kvrelay.protocol.errors import RequestError
from kvrelay.router.generation.output_processor import Choice

CLIENT_LEFT = 499  # nginx's status for it
ID_HEADER = "X-Request-Id"
_SANE_ID = re.compile(r"[\w.:/+=@;-]{1,128}", re.ASCII)  # it goes into headers and logs


@dataclass(eq=False, slots=True)
class RequestContext:
    method: str
    route: str
    headers: Mapping[str, str]
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    began: float = field(default_factory=monotonic)
    unix_time: float = field(default_factory=time)  # of `began`
    choices: list[Choice] = field(default_factory=list)  # once the request is found valid
    ended: float = 0.0
    status: int = 200  # of a stream that ends in an error, the error's
    error: str | None = None  # as the client got it, so it may quote the client's own text

    @property
    def redacted_error(self) -> str | None:
        """The name of the error's status, for logs and traces that must hold no client's text."""
        return self.error and responses.get(self.status, "Client Closed Request")

    def adopt_client_id(self, rid: object = None) -> None:
        """Takes the client's request id, if any. The header wins over the body's `rid`, as proxies have logged it."""
        given = self.headers.get(ID_HEADER), rid
        self.id = next((each for each in given if isinstance(each, str) and _SANE_ID.fullmatch(each)), self.id)

    def fail(self, error: RequestError) -> None:
        """Keeps the first error, as a client may well disconnect on receiving it."""
        if self.error is None:
            self.status, self.error = error.status, str(error)

    def end(self) -> None:
        for choice in self.choices:
            choice.timeline.end()
        self.ended = monotonic()
