"""The HTTP server that every process runs, with its limit on connections and its checks of `Host` and `Origin`.

Those checks keep other sites' pages in a browser away from a server that has no key. Such a page can send a form or a
`fetch` to any address (cross-site request forgery). If its owner points the site's name at this host, it can also read
the replies (DNS rebinding). Programs send none of the headers that mark a page.
"""

import asyncio
import hmac
import ipaddress
import logging
import re
import resource
import signal
import socket
import ssl
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Container
from contextlib import asynccontextmanager, closing, suppress
from functools import lru_cache, partial
from http import HTTPStatus
from typing import Any, cast

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware

from kvrelay.net.redaction import redact_exception
from kvrelay.protocol.addresses import is_loopback
from kvrelay.protocol.errors import RequestError, StartupError

log = logging.getLogger(__name__)

IDLE_SECONDS = 75  # for a request's whole head, since the connection's start or last reply; proxies reuse one for 60
HANDSHAKE_SECONDS = 5  # for TLS
STALL_SECONDS = 60  # for a client to take more of its reply

MAX_CONNECTIONS = 2**15  # at some 15 KiB each
_BACKLOG = 4096

PROBE_PATHS = "/health", "/ready", "/started"  # they show nothing, and load balancers send them any `Host`

_FORWARDING_HEADER = re.compile(r"(x-)?(forwarded|original-forwarded|envoy)(-.+)?|via|.*(real|client|connecting)-ip")

# An app sets this if it needs a key, or calls `check_host` and `check_origin` itself.
GUARDS_ITSELF = web.AppKey("guards_itself", bool)
ALLOWED_ORIGINS = web.AppKey("allowed_origins", frozenset[str])


def parse_allowed_hosts(text: str | None) -> frozenset[str]:
    """The names in `--allowed-hosts`."""
    names = frozenset(filter(None, (name.strip().lower().removesuffix(".") for name in (text or "").split(","))))
    for name in names:
        if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
            raise StartupError(f"--allowed-hosts takes names without a scheme, port or wildcard, not {name!r}")
    return names


def check_host(request: web.Request, on_loopback: bool, allowed: Container[str] = ()) -> None:
    """Refuses a `Host` that another site may have pointed at this server.

    A server that is not on loopback has names that it cannot know, so it checks only requests that have an `Origin`.
    A name without a dot, such as a proxy's name for its upstream, cannot be registered.
    """
    name = _host_name(request.headers.get("Host", ""))
    if is_own_name(name) or name in allowed:
        return
    if "Origin" in request.headers or (on_loopback and "." in name):
        raise _forbidden(f"the `Host` {name[:200]!r} may be another site's; a router needs it in --allowed-hosts")


def check_origin(request: web.Request, allowed: Container[str] = ()) -> None:
    """Refuses a request from a page of another origin. Another port of the same host is another origin."""
    site, origin = request.headers.get("Sec-Fetch-Site"), request.headers.get("Origin")
    if site == "same-origin" or (origin is None and site in (None, "none")):
        return
    if origin in request.app.get(ALLOWED_ORIGINS, ()):
        return
    if origin is None or not (_is_same_origin(request, origin) or _host_name(_authority(origin)) in allowed):
        raise _forbidden("another site's page is not served without a key; a router needs its name in --allowed-hosts")


def is_direct(request: web.Request) -> bool:
    """Whether a request to a loopback address shows no sign of a proxy, or of a page that is not the server's own.

    Browsers mark a cross-site GET only if it names a loopback address, so any other `Host` counts against it, even
    0.0.0.0. So does HTTP/1.0, which is the only sign of an nginx that is left at its defaults.
    """
    headers = request.headers
    return (
        is_loopback(_host_name(headers.get("Host", "")))
        and request.version >= HttpVersion11
        and headers.get("Sec-Fetch-Site") in (None, "none", "same-origin")
        and all(_is_same_origin(request, headers[name]) for name in ("Origin", "Referer") if name in headers)
        and not any(_FORWARDING_HEADER.fullmatch(name.lower()) for name in headers)
    )


@lru_cache(256)
def is_own_name(name: str) -> bool:
    """Whether the name is an IP address or one of this host's, which no other site can have."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name in ("localhost", socket.gethostname().lower()) or name.endswith(".localhost")
    return True


def _host_name(authority: str) -> str:
    name = authority[1:].partition("]")[0] if authority.startswith("[") else authority.partition(":")[0]
    return name.lower().removesuffix(".")


def _authority(url: str) -> str:
    """The host and port of a URL. `Origin: null` has none."""
    return url.partition("://")[2].partition("/")[0].lower()


def _is_same_origin(request: web.Request, url: str) -> bool:
    """The scheme is not compared, as a proxy may have ended TLS."""
    return _authority(url) == request.headers.get("Host", "").lower() != ""


def _forbidden(cause: str) -> RequestError:
    return RequestError(cause, HTTPStatus.FORBIDDEN)


def connection_limit() -> int:
    """The most HTTP connections. A quarter of the descriptors stays free for links to nodes, files and new clients."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(MAX_CONNECTIONS, descriptors * 3 // 4)


class ConnectionLimiter:
    """A protocol factory that keeps idle or slow connections from using up the file descriptors.

    Beyond the limit, each new connection closes the idle one that has been silent longest.
    """

    def __init__(self, server: web.Server, **options: Any) -> None:
        """`options` are those of aiohttp's `RequestHandler`."""
        # Each with the function that cuts it off. The least recently active is first.
        self.connections: OrderedDict[_Connection, Callable[[], None]] = OrderedDict()
        self._server, self._limit = server, connection_limit()
        self._options: dict[str, Any] = options | {"loop": asyncio.get_running_loop()}

    def __call__(self) -> "_Connection":
        connection = _Connection(self._server, **self._options)
        connection.limiter = self
        return connection

    def add(self, connection: "_Connection", abort: Callable[[], None]) -> None:
        self.connections.pop(connection, None)  # with TLS, it was added before its handshake
        for _ in range(len(self.connections)):
            if len(self.connections) < self._limit:
                break
            oldest = next(iter(self.connections))
            if oldest.is_being_served:
                self.connections.move_to_end(oldest)
            else:
                self.connections.pop(oldest)()
        self.connections[connection] = abort


class _Connection(web.RequestHandler):
    __slots__ = ("limiter",)

    limiter: ConnectionLimiter

    @property
    def is_being_served(self) -> bool:
        """Whether a whole request has arrived, and its handler is running."""
        return self._current_request is not None and self._current_request.content.is_eof()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.limiter.add(self, cast(asyncio.Transport, transport).abort)
        super().connection_made(transport)

    def data_received(self, data: bytes) -> None:
        if self in self.limiter.connections:
            self.limiter.connections.move_to_end(self)
        super().data_received(data)

    def connection_lost(self, exc: BaseException | None) -> None:
        self.limiter.connections.pop(self, None)
        super().connection_lost(exc)


class _TlsServer:
    """Accepts connections itself, because the event loop's server shows none to the limiter until after a handshake."""

    def __init__(self, listener: socket.socket, limiter: ConnectionLimiter, tls: ssl.SSLContext) -> None:
        self._listener, self._limiter, self._tls = listener, limiter, tls
        self._loop, self._handshakes = asyncio.get_running_loop(), set[asyncio.Task[None]]()
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        self._loop.add_reader(listener, self._accept)

    def close(self) -> None:
        self._loop.remove_reader(self._listener)
        self._listener.close()
        for handshake in self._handshakes:
            handshake.cancel()

    def _accept(self) -> None:
        with suppress(OSError):  # the client may have left
            handshake = self._loop.create_task(self._shake_hands(self._listener.accept()[0]))
            self._handshakes.add(handshake)
            handshake.add_done_callback(self._handshakes.remove)

    async def _shake_hands(self, client: socket.socket) -> None:
        self._limiter.add(connection := self._limiter(), partial(_shut_down, client))
        try:
            await self._loop.connect_accepted_socket(
                lambda: connection, client, ssl=self._tls, ssl_handshake_timeout=HANDSHAKE_SECONDS
            )
        except OSError:
            self._limiter.connections.pop(connection, None)


def _shut_down(client: socket.socket) -> None:
    """Makes a handshake fail. Its transport then closes the socket."""
    with suppress(OSError):
        client.shutdown(socket.SHUT_RDWR)


def _is_server_error(record: logging.LogRecord) -> bool:
    """A log filter that drops errors of malformed HTTP. They are the client's, and quote a line that may hold a key."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


log.addFilter(_is_server_error)
log.addFilter(redact_exception)


@asynccontextmanager
async def serving(
    app: web.Application, listener: socket.socket, grace: float = 0.1, tls: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    """Serves the app within the block. A client that disconnects cancels its handler.

    On the way out, requests under way get `grace` seconds to finish.
    """
    if listener.family != socket.AF_UNIX:
        # Connections inherit this. The kernel then ends one whose client has stopped reading, at no cost to any write.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(STALL_SECONDS * 1000))
        if not app.get(GUARDS_ITSELF):
            app.middlewares.insert(0, _cross_site_guard(is_loopback(listener.getsockname()[0])))
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=grace)
    await runner.setup()
    assert runner.server
    connections = ConnectionLimiter(
        runner.server,
        access_log=None,
        logger=log,
        keepalive_timeout=IDLE_SECONDS,
        auto_decompress=False,  # aiohttp would inflate even the body of a refused request, to its end
    )
    try:
        server = (
            _TlsServer(listener, connections, tls)
            if tls
            else await asyncio.get_running_loop().create_server(connections, sock=listener, backlog=_BACKLOG)
        )
        with closing(server):
            yield
    finally:
        await runner.cleanup()


def on_termination() -> asyncio.Event:
    """An event that SIGINT or SIGTERM sets. After that, Ctrl-C ends the process at once."""
    event = asyncio.Event()

    def terminate() -> None:
        event.set()
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, terminate)
    return event


def has_bearer_token(request: web.Request, token: str) -> bool:
    """Whether the request has this bearer token. No token at all counts as an empty one."""
    scheme, _, given = request.headers.get("Authorization", "bearer").partition(" ")
    return is_same_secret(token, given) and scheme.lower() == "bearer"


def has_key_header(request: web.Request, key: str) -> bool:
    """Whether the request has this key in `x-api-key`, where Anthropic's clients send it."""
    return "x-api-key" in request.headers and is_same_secret(key, request.headers["x-api-key"])


def is_same_secret(ours: str, theirs: str) -> bool:
    return hmac.compare_digest(*(text.strip().encode(errors="surrogateescape") for text in (ours, theirs)))


async def healthy(_request: web.Request) -> web.Response:
    return web.Response()


def _cross_site_guard(on_loopback: bool) -> Middleware:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.path not in PROBE_PATHS:
                check_host(request, on_loopback)
                check_origin(request)
        except RequestError as error:
            raise web.HTTPForbidden(text=str(error)) from None
        return await handler(request)

    return guard
