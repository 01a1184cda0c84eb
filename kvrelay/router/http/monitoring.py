"""`/health_generate`, which shows that the cluster serves by having it compute one token."""

# MERGED: Serves the live page. Its files hold no data: it reads `/metrics` and sends prompts as any client would.

import asyncio
from http import HTTPStatus
from importlib.resources import files
from pathlib import PurePosixPath

from aiohttp import web
from msgspec import Raw

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.sampling_params import OutputOptions
from kvrelay.router.generation.input_processor import InputProcessor
from kvrelay.router.generation.options import GenerationInput, SamplingOptions
from kvrelay.router.tokenizer.prompts import TokenIdsPrompt

PATH = "/health_generate"
HEALTH_GENERATE_SECONDS = 20.0


_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_DASHBOARD_HEADERS = {
    # With Trusted Types the browser refuses to turn any string into markup, be it a node's id or model output.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def health_routes(processor: InputProcessor) -> list[web.RouteDef]:
    probe: asyncio.Task[str | None] | None = None

    async def check(_request: web.Request) -> web.Response:
        """Has the cluster compute one token. The route needs no key, so concurrent callers share one probe."""
        nonlocal probe
        if probe is None or probe.done():
            probe = asyncio.create_task(_probe_failure(processor))
        if failure := await asyncio.shield(probe):
            raise RequestError(failure, HTTPStatus.SERVICE_UNAVAILABLE)
        return web.Response()

    return [web.get(PATH, check)]


async def _probe_failure(processor: InputProcessor) -> str | None:
    prompt, generates = TokenIdsPrompt(Raw(b"[0]"), "the probe"), processor.tokenizer.config.head == "tokens"
    ask = (
        GenerationInput(prompt, SamplingOptions(), 1)
        if generates
        else GenerationInput(prompt, SamplingOptions(), 0, wanted=OutputOptions(states_from=-1))
    )
    try:
        async with asyncio.timeout(HEALTH_GENERATE_SECONDS):
            generation = await processor.prepare([ask], priority=0)
            await generation.run_unobserved()
    except TimeoutError:
        return f"no node has computed the probe within {HEALTH_GENERATE_SECONDS:g} seconds"
    except RequestError as error:
        return str(error)
    return None


def dashboard_routes() -> list[web.RouteDef]:
    """Serves the dashboard's static files. The page reads `/metrics` and sends prompts like any other client."""
    folder = files(__package__) / "static"
    types = {
        file.name: kind for file in folder.iterdir() if (kind := _CONTENT_TYPES.get(PurePosixPath(file.name).suffix))
    }
    contents = {name: (folder / name).read_bytes() for name in types}

    async def serve(request: web.Request) -> web.Response:
        name = request.match_info.get("file", "index.html")
        if not name:
            raise web.HTTPFound("../dashboard")  # every link is relative, so that a proxy may add a prefix
        if name not in contents:
            raise RequestError(f"the page has no file {name[:200]!r}", 404)
        return web.Response(body=contents[name], content_type=types[name], charset="utf-8", headers=_DASHBOARD_HEADERS)

    return [web.get("/dashboard", serve), web.get("/dashboard/{file:[^/]*}", serve)]
