"""What SGLang's routes share: the form of their errors."""

from http import HTTPStatus

from kvrelay.protocol.errors import MalformedRequest, RequestError
from kvrelay.router.api.bodies import Json


def error_body(error: RequestError) -> Json:
    """SGLang 1.0 puts a malformed body's cause straight under `error`; 0.5 has the flat fields. All are given."""
    fields = {"message": str(error), "type": HTTPStatus(error.status).phrase.replace(" ", ""), "code": error.status}
    retryable = error.status in (408, 429, 503)
    nested = str(error) if isinstance(error, MalformedRequest) else fields | {"retryable": retryable}
    return {"error": nested, "object": "error", **fields}
