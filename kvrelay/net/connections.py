"""Limits an HTTP server's connections, so that idle or slow ones cannot use up its file descriptors."""

import asyncio
import resource
from collections import OrderedDict
from typing import Any, cast

from aiohttp import web

MAX_CONNECTIONS = 2**15  # at some 15 KiB each


def connection_limit() -> int:
    """The most HTTP connections. A quarter of the descriptors stays free for links to nodes, files and new clients."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(MAX_CONNECTIONS, descriptors * 3 // 4)


class ConnectionPool:
    """A protocol factory that keeps idle or slow connections from using up the file descriptors.

    Beyond the limit, each new connection closes the idle one that has been silent longest.
    """

    def __init__(self, server: web.Server, **options: Any) -> None:
        """`options` are those of aiohttp's `RequestHandler`."""
        self.connections: OrderedDict[_Connection, asyncio.Transport] = OrderedDict()  # least recently active first
        self._server, self._limit = server, connection_limit()
        self._options: dict[str, Any] = options | {"loop": asyncio.get_running_loop()}

    def __call__(self) -> web.RequestHandler:
        connection = _Connection(self._server, **self._options)
        connection.limiter = self
        return connection

    def add(self, connection: "_Connection", transport: asyncio.Transport) -> None:
        for _ in range(len(self.connections)):
            if len(self.connections) < self._limit:
                break
            oldest = next(iter(self.connections))
            if oldest.is_being_served:
                self.connections.move_to_end(oldest)
            else:
                self.connections.pop(oldest).abort()
        self.connections[connection] = transport


class _Connection(web.RequestHandler):
    __slots__ = ("limiter",)

    limiter: ConnectionPool

    @property
    def is_being_served(self) -> bool:
        """Whether a whole request has arrived, and its handler is running."""
        return self._current_request is not None and self._current_request.content.is_eof()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.limiter.add(self, cast(asyncio.Transport, transport))
        super().connection_made(transport)

    def data_received(self, data: bytes) -> None:
        if self in self.limiter.connections:
            self.limiter.connections.move_to_end(self)
        super().data_received(data)

    def connection_lost(self, exc: BaseException | None) -> None:
        self.limiter.connections.pop(self, None)
        super().connection_lost(exc)
