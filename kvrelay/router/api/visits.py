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
_ID = web.RequestKey("id", str)  # outlasts the visit, as an error's reply does

Observer = Callable[[Visit], None]  # hears of each request as it ends

_LEFT = RequestError("the client has left", CLIENT_LEFT)


class Visits:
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
                visit.fail(_LEFT)
        except RequestError as error:
            visit.fail(error)
            raise
        except (CancelledError, ConnectionError):
            visit.fail(_LEFT)
            raise
        except Exception as error:
            visit.fail(RequestError(type(error).__name__, 500))
            log.exception("a request broke", extra={"fields": {"request_id": visit.id}})
            raise
        finally:
            request[_ID] = request.pop(VISIT).id  # an idle connection keeps its last request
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
        visit.headers = {}  # a dump keeps the visit for a while, and these hold a key
        self._metrics.in_flight -= 1


async def add_id_header(request: web.Request, response: web.StreamResponse) -> None:
    if request_id := request[VISIT].id if VISIT in request else request.get(_ID):
        response.headers[ID_HEADER] = request_id
