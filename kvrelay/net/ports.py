"""Resolves this host's addresses, and binds and reserves its TCP ports."""

import errno
import os
import re
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import psutil

from kvrelay.protocol.addresses import is_loopback, is_wildcard
from kvrelay.protocol.errors import StartupError

_LOCK_SECONDS = 5.0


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
