"""The one place at which a generation request begins and ends, for all that observe it."""

from asyncio import CancelledError
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic

from aiohttp import web

from kvrelay.protocol.errors import RequestError
from kvrelay.router.generation import Generation
from kvrelay.router.observe.metrics import RouterMetrics
from kvrelay.router.observe.timeline import Timeline
from kvrelay.router.observe.visit import CLIENT_LEFT, Visit

VISIT = web.RequestKey("visit", Visit)

Observer = Callable[[Visit], None]  # hears of each request as it ends

_LEFT = RequestError("the client has left", CLIENT_LEFT)


class Visits:
    def __init__(self, metrics: RouterMetrics, observers: Sequence[Observer] = ()) -> None:
        self._metrics, self._observers = metrics, [metrics.count, *observers]

    @contextmanager
    def of(self, request: web.Request) -> Iterator[None]:
        visit = request[VISIT] = Visit()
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
            raise
        finally:
            del request[VISIT]  # an idle connection keeps its last request
            visit.ended = monotonic()
            self._metrics.in_flight -= 1
            for observe in self._observers:
                observe(visit)

    def follow(self, visit: Visit, generation: Generation) -> None:
        tallies = self._metrics.to_first_token, self._metrics.between_tokens
        visit.choices = generation.choices
        visit.timelines = [Timeline(visit.began, course.legs, *tallies) for course in generation.courses]
        generation.timelines = visit.timelines
