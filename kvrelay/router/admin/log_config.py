"""SGLang's `/configure_logging`, which changes what this router logs and dumps."""

import asyncio
import logging
from pathlib import Path
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from kvrelay.protocol.errors import RequestError
from kvrelay.router.http import bodies
from kvrelay.router.http.bodies import read_admin_body
from kvrelay.router.http.responses import json_response
from kvrelay.router.http.routes import AdminAuth, routes_for
from kvrelay.router.observability.observers import RequestObservers
from kvrelay.router.observability.request_log import ensure_writable

PATH = "/configure_logging"
_UNSUPPORTED: bodies.Unsupported = {"crash_dump_folder": ()}
_LEVELS = "debug", "info", "warning", "error", "critical"
_log = logging.getLogger("kvrelay")


class LoggingConfig(Struct, forbid_unknown_fields=True):
    log_requests: bool | None = None
    log_requests_level: Annotated[int, Meta(ge=0, le=3)] | None = None
    dump_requests_folder: Annotated[str, Meta(max_length=1024)] | None = None  # empty for none
    dump_requests_threshold: Annotated[int, Meta(ge=1)] | None = None
    log_level: str | None = None


class LoggingRoute:
    def __init__(self, observers: RequestObservers, admin: AdminAuth) -> None:
        self._log, self._dumps, self._root = observers.log, observers.dumps, observers.dump_root
        self._admin = admin

    def routes(self) -> list[web.RouteDef]:
        return routes_for("GET POST", PATH, self._admin.only(self._configure))

    async def _configure(self, request: web.Request) -> web.Response:
        await self._change(bodies.parse(await read_admin_body(request), LoggingConfig, _UNSUPPORTED))
        return json_response(
            LoggingConfig(
                log_requests=self._log.is_on,
                log_requests_level=self._log.level,
                dump_requests_folder=str(self._dumps.folder or ""),
                dump_requests_threshold=self._dumps.threshold,
                log_level=logging.getLevelName(_log.getEffectiveLevel()).lower(),
            )
        )

    async def _change(self, change: LoggingConfig) -> None:
        """Validates first, so that a change is applied in full or not at all."""
        if change.log_level is not None and change.log_level.lower() not in _LEVELS:
            raise RequestError(f"`log_level` is one of {', '.join(_LEVELS)}")
        if (name := change.dump_requests_folder) is not None:
            folder = await asyncio.to_thread(self._within_root, name) if name else None
            self._dumps.flush()
            self._dumps.folder = folder
        if change.dump_requests_threshold is not None:
            self._dumps.flush()
            self._dumps.threshold = change.dump_requests_threshold
        if change.log_requests is not None:
            self._log.is_on = change.log_requests
        if change.log_requests_level is not None:
            self._log.level = change.log_requests_level
        if change.log_level is not None:
            _log.setLevel(change.log_level.upper())

    def _within_root(self, name: str) -> Path:
        """Confines the dump folder, so that a caller cannot put clients' text wherever the router can write."""
        if self._root is None:
            raise RequestError("`dump_requests_folder` needs a router that was started with --dump-requests-root")
        try:
            folder = (self._root / name).resolve()
            if not folder.is_relative_to(self._root):
                raise RequestError(f"`dump_requests_folder` must be within {self._root}")
            return ensure_writable(folder)
        except (OSError, ValueError, RuntimeError) as error:  # the last two: a NUL, and a loop of links
            raise RequestError(f"`dump_requests_folder` cannot be written: {error}") from error
