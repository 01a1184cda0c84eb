"""Builds the observers of finished requests (log, dumps, traces), and `/configure_logging`, which changes them."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from aiohttp import web
from msgspec import Meta, Struct

from kvrelay.protocol.errors import RequestError, StartupError
from kvrelay.router.http import bodies
from kvrelay.router.http.app import Auth, Route, RouteDoc, ServedBy
from kvrelay.router.http.bodies import read_admin_body
from kvrelay.router.http.responses import json_response, openai_error
from kvrelay.router.observability.request_log import (
    RequestContext,
    RequestDumper,
    RequestLog,
    ensure_writable,
)
from kvrelay.settings import GIB, RouterSettings

_UNSUPPORTED: bodies.Unsupported = {"crash_dump_folder": ()}
_LEVELS = "debug", "info", "warning", "error", "critical"
_log = logging.getLogger("kvrelay")


class RequestObservers:
    def __init__(self, settings: RouterSettings) -> None:
        folder = _folder("--dump-requests-folder", settings.dump_requests_folder)
        self.dump_root = _folder("--dump-requests-root", settings.dump_requests_root) or folder
        self.log = RequestLog(settings.log_requests, settings.log_requests_level)
        max_bytes = settings.dump_requests_gib * GIB / settings.workers
        self.dumps = RequestDumper(folder, settings.dump_requests_threshold, max_bytes)
        self.all: list[Callable[[RequestContext], None]] = [self.log.observe, self.dumps.observe]
        self._closers = [self.dumps.close]
        if settings.otlp_endpoint:
            self._trace(_traces_url(settings.otlp_endpoint))

    def close(self) -> None:
        for close in self._closers:
            close()

    def _trace(self, url: str) -> None:
        try:
            from kvrelay.router.observability.tracing import TraceExporter
        except ImportError as error:
            raise StartupError(f"--otlp-endpoint needs `pip install 'kvrelay[otel]'`: {error}") from error
        traces = TraceExporter(url)
        self.all.append(traces.observe)
        self._closers.append(traces.close)


def _folder(flag: str, path: str | None) -> Path | None:
    try:
        return ensure_writable(Path(path)) if path else None
    except OSError as error:
        raise StartupError(f"{flag} cannot be written: {error}") from error


def _traces_url(endpoint: str) -> str:
    with suppress(ValueError):
        url = urlsplit(endpoint)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url.geturl() if url.path.strip("/") else url._replace(path="/v1/traces").geturl()
    raise StartupError("--otlp-endpoint must be the URL of an OTLP/HTTP collector, such as http://collector:4318")


class LoggingConfig(Struct, forbid_unknown_fields=True):
    log_requests: bool | None = None
    log_requests_level: Annotated[int, Meta(ge=0, le=3)] | None = None
    dump_requests_folder: Annotated[str, Meta(max_length=1024)] | None = None  # empty for none
    dump_requests_threshold: Annotated[int, Meta(ge=1)] | None = None
    log_level: str | None = None


class LoggingRoute:
    def __init__(self, observers: RequestObservers) -> None:
        self._log, self._dumps, self._root = observers.log, observers.dumps, observers.dump_root

    def route(self) -> Route:
        return Route(
            "GET POST",
            "/configure_logging",
            self._configure,
            RouteDoc("Change what is logged and dumped", [LoggingConfig], response=LoggingConfig),
            errors=openai_error,
            auth=Auth.ADMIN_KEY,
            served_by=ServedBy.ALL_WORKERS,
        )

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
