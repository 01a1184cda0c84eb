"""Builds the observers that are called as each request ends: the request log, dumps and traces."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from kvrelay.protocol.errors import StartupError
from kvrelay.router.observability.request_context import RequestContext
from kvrelay.router.observability.request_log import DecodeTokens, RequestDumper, RequestLog, ensure_writable
from kvrelay.settings import GIB, RouterSettings


class RequestObservers:
    def __init__(self, settings: RouterSettings, decode: DecodeTokens) -> None:
        folder = _folder("--dump-requests-folder", settings.dump_requests_folder)
        self.dump_root = _folder("--dump-requests-root", settings.dump_requests_root) or folder
        self.log = RequestLog(decode, settings.log_requests, settings.log_requests_level)
        max_bytes = settings.dump_requests_gib * GIB / settings.workers
        self.dumps = RequestDumper(decode, folder, settings.dump_requests_threshold, max_bytes)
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
