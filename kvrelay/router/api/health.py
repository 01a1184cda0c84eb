"""`/health_generate`, which shows that the cluster serves by having it compute one token."""

import asyncio
from http import HTTPStatus

from aiohttp import web
from msgspec import Raw

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.extras import Wanted
from kvrelay.router.requests.choice import Ask
from kvrelay.router.requests.options import Options
from kvrelay.router.requests.service import Service
from kvrelay.router.text.ids import Ids

PATH = "/health_generate"
DEADLINE_SECONDS = 20.0


def routes(service: Service) -> list[web.RouteDef]:
    probe: asyncio.Task[str | None] | None = None

    async def check(_request: web.Request) -> web.Response:
        """Has the cluster compute one token. The route needs no key, so concurrent callers share one probe."""
        nonlocal probe
        if probe is None or probe.done():
            probe = asyncio.create_task(_probe_failure(service))
        if failure := await asyncio.shield(probe):
            raise RequestError(failure, HTTPStatus.SERVICE_UNAVAILABLE)
        return web.Response()

    return [web.get(PATH, check)]


async def _probe_failure(service: Service) -> str | None:
    prompt, generates = Ids(Raw(b"[0]"), "the probe"), service.tokenizer.config.head == "tokens"
    ask = Ask(prompt, Options(), 1) if generates else Ask(prompt, Options(), 0, wanted=Wanted(states_from=-1))
    try:
        async with asyncio.timeout(DEADLINE_SECONDS):
            generation = await service.prepare([ask], priority=0)
            await generation.run_unobserved()
    except TimeoutError:
        return f"no node has computed the probe within {DEADLINE_SECONDS:g} seconds"
    except RequestError as error:
        return str(error)
    return None
