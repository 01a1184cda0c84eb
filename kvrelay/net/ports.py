"""This host's addresses and TCP ports, and options for the sockets that a native transfer library opens by itself."""

import errno
import logging
import os
import re
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count

import psutil

from kvrelay.protocol.addresses import is_loopback, is_wildcard
from kvrelay.protocol.errors import StartupError

log = logging.getLogger(__name__)

_LOCK_SECONDS = 5.0
_RESOLVE_PAUSE_SECONDS = 0.5

# Prefixes of the variables that would override the transport that kvrelay chooses for Mooncake's engine or store.
MOONCAKE_TRANSPORT_VARIABLES = (
    "MC_FORCE_",
    "MC_INTRANODE_NVLINK",
    "MC_MS_AUTO_DISC",
    "MC_TCP_ENABLE_CONNECTION_POOL",  # without it, each write has a socket that we cannot set options on
    "MC_TCP_PROTO",  # 1 reports success before the bytes arrive
    "MC_USE_IPV6",
    "MC_USE_TENT",
    "MC_USE_TEV1",
)

_NO_LINGER = struct.pack("ii", 1, 0)


@dataclass(frozen=True, slots=True)
class Rendezvous:
    """The address at which a node's ranks find each other."""

    host: str
    port: int
    listener: socket.socket | None  # on the first rank


def split_address(text: str) -> tuple[str, int]:
    """Parses HOST:PORT, with an IPv6 address in brackets."""
    match = re.fullmatch(r"(?:tcp://)?(?:\[(.+)\]|([^:]+)):(\d{1,5})", text.strip())
    if not match or not 0 < int(match[3]) < 2**16:
        raise StartupError(f"{text!r} is not HOST:PORT")
    return match[1] or match[2], int(match[3])


def resolve(host: str, family: int = socket.AF_INET) -> str:
    """The numeric address of a name, in `family` if it has one there."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot resolve the host name {host!r}: {error}") from error
    return str(min(found, key=lambda entry: entry[0] != family)[4][0])


def await_name(host: str, seconds: float) -> None:
    """Waits until a name resolves. That of a pod or a container does so only once it has started."""
    deadline = time.monotonic() + seconds
    for attempt in count():
        try:
            resolve(host)
            return
        except StartupError as error:
            if time.monotonic() >= deadline:
                raise
            if not attempt:
                log.warning("%s; it tries again for %.0f s", error, seconds)
            time.sleep(_RESOLVE_PAUSE_SECONDS)


def advertised_address(host: str, advertise_host: str | None) -> str:
    """The address that peers are given. It is numeric, so they never wait for DNS or follow a name that has moved."""
    bound = resolve(host)
    name = advertise_host or (socket.gethostname() if is_wildcard(bound) else bound)
    address = resolve(name, socket.AF_INET6 if ":" in bound else socket.AF_INET)
    if is_wildcard(address) or (not advertise_host and is_wildcard(bound) and is_loopback(address)):
        raise StartupError(f"other hosts cannot reach this one as {name!r}, which is {address}: set --advertise-host")
    return address


def interface_with(address: str) -> str:
    if is_loopback(address):
        return "lo"
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return interface.partition(":")[0]  # an alias is listed as eth0:1
    raise StartupError(f"no network interface of this host has the address {address}")


def bind(host: str, port: int, shared: bool = False) -> socket.socket:
    """A listening socket. Port 0 picks a free one. Call it before anything slow, so a busy port is reported at once."""
    with _binding(host, port) as (address, family):
        return socket.create_server((address, port), family=family, reuse_port=shared)


def bind_shared(host: str, port: int, count: int) -> list[socket.socket]:
    """Several listeners on one port, among which the kernel distributes connections.

    SO_REUSEPORT would also join another router's listeners. So `reserve_port` first checks that the port has none, and
    a lock keeps other routers from binding between that check and our own listeners.
    """
    with _port_lock(host, port), reserve_port(host, port) as chosen:
        return [bind(host, chosen, shared=count > 1) for _ in range(count)]


@contextmanager
def _port_lock(host: str, port: int) -> Iterator[None]:
    """An abstract Unix socket as a mutex. Like a port, it belongs to a network namespace and ends with its process."""
    deadline = time.monotonic() + _LOCK_SECONDS
    with socket.socket(socket.AF_UNIX) as lock:
        with _binding(host, port):
            while True:
                try:
                    lock.bind(f"\0kvrelay-port-{port}")
                    break
                except OSError as error:
                    if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                        raise
                    time.sleep(0.01)
        yield


@contextmanager
def reserve_port(host: str, port: int = 0) -> Iterator[int]:
    """Reserves a free port for a listener that starts later, or restarts, in any process.

    Linux gives a bound port neither to an outgoing connection nor to a bind to port 0. As nothing listens here, a
    process that names the port and sets SO_REUSEADDR, as servers do, can still bind it.
    """
    with ExitStack() as stack:
        with _binding(host, port) as (address, family):
            holder = stack.enter_context(socket.socket(family))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if family == socket.AF_INET6:  # as a listener from `bind` is
                holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
            holder.bind((address, port))
        yield holder.getsockname()[1]


def keep_alive(connection: socket.socket, seconds: int) -> None:
    """Ends the connection once the other host has been silent for so long. Its kernel answers for a frozen process."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        connection.setsockopt(socket.IPPROTO_TCP, option, max(1, seconds // 7))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, seconds * 1000)


@contextmanager
def _binding(host: str, port: int) -> Iterator[tuple[str, socket.AddressFamily]]:
    address = resolve(host)
    try:
        yield address, socket.AF_INET6 if ":" in address else socket.AF_INET
    except OSError as error:
        raise StartupError(f"cannot listen on {host} port {port}: {os.strerror(error.errno or 0)}") from error


def reset_on_close(connection: socket.socket) -> None:
    """Makes a close, by an exit too, send a TCP reset and drop what the kernel has not yet delivered."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)


def reset_connections_to(address: str, ports: list[int]) -> int:
    """Applies `reset_on_close` to this process's connections to those ports, and returns how many there are."""
    ends = [(address, port) for port in ports]
    found = [each for each in psutil.Process().net_connections("tcp") if each.raddr in ends]
    for each in found:
        with suppress(OSError), _duplicate(each.fd) as connection:  # it may have closed meanwhile
            reset_on_close(connection)
    return sum(each.status == psutil.CONN_ESTABLISHED for each in found)


def listening_ports() -> dict[int, int]:
    """The port of each of this process's listening descriptors."""
    connections = psutil.Process().net_connections("tcp")
    return {each.fd: each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN}


@contextmanager
def restrict_to_loopback(address: str) -> Iterator[None]:
    """If `address` is a loopback one, binds the listeners that are opened within the block to that interface."""
    before = listening_ports()
    yield
    for descriptor in listening_ports().keys() - before if is_loopback(address) else ():
        try:
            with _duplicate(descriptor) as listener:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
        except OSError as error:
            cause = "that needs Linux 5.7, or CAP_NET_RAW" if error.errno == errno.EPERM else error
            raise StartupError(
                f"Mooncake listens on every interface, and cannot be kept to loopback: {cause}"
            ) from error


def _duplicate(descriptor: int) -> socket.socket:
    """A second descriptor of the same socket, so that closing it leaves the library's open."""
    return socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM)
