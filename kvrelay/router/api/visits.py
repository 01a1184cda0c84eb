"""The one place at which a generation request begins and ends, for all that observe it."""

import logging
from asyncio import CancelledError
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from aiohttp import web

from kvrelay.net.redaction import redact_exception
from kvrelay.protocol.errors import RequestError
from kvrelay.router.observe.metrics import RouterMetrics
from kvrelay.router.observe.visit import CLIENT_LEFT, ID_HEADER, Visit
from kvrelay.router.requests.generation import Generation

log = logging.getLogger(__name__)
log.addFilter(redact_exception)

VISIT = web.RequestKey("visit", Visit)
_REQUEST_ID = web.RequestKey("id", str)  # outlives the context, as an error response does

Observer = Callable[[Visit], None]  # called as each request ends

_CLIENT_DISCONNECTED = RequestError("the client has left", CLIENT_LEFT)


class Visits:
    """The one place where a generation request begins and ends, for metrics, logs and traces."""

    def __init__(self, metrics: RouterMetrics, observers: Sequence[Observer] = ()) -> None:
        self._metrics, self._observers = metrics, [metrics.count, *observers]

    @contextmanager
    def of(self, request: web.Request) -> Iterator[None]:
        visit = request[VISIT] = Visit(request.method, request.path, request.headers)
        visit.name()
        self._metrics.in_flight += 1
        try:
            yield
            if request.transport is None or request.transport.is_closing():
                visit.fail(_CLIENT_DISCONNECTED)
        except RequestError as error:
            visit.fail(error)
            raise
        except (CancelledError, ConnectionError):
            visit.fail(_CLIENT_DISCONNECTED)
            raise
        except Exception as error:
            visit.fail(RequestError(type(error).__name__, 500))
            log.exception("a request broke", extra={"fields": {"request_id": visit.id}})
            raise
        finally:
            request[_REQUEST_ID] = request.pop(VISIT).id  # an idle connection keeps its last request
            self._end(visit)

    def follow(self, visit: Visit, generation: Generation) -> None:
        visit.choices = generation.choices
        generation.time(visit.began, self._metrics.to_first_token, self._metrics.between_tokens)

    def _end(self, visit: Visit) -> None:
        visit.end()
        for observe in self._observers:
            try:
                observe(visit)
            except Exception:  # neither the client nor the other observers should suffer
                log.exception("a request could not be recorded", extra={"fields": {"request_id": visit.id}})
        visit.headers = {}  # A dump keeps the context for a while, and the headers hold the API key.
        self._metrics.in_flight -= 1


async def add_id_header(request: web.Request, response: web.StreamResponse) -> None:
    if request_id := request[VISIT].id if VISIT in request else request.get(_REQUEST_ID):
        response.headers[ID_HEADER] = request_id
