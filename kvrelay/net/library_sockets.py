"""Controls the TCP sockets that a native transfer library opens, where the library has no setting for them."""

import errno
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from kvrelay.protocol.addresses import is_loopback
from kvrelay.protocol.errors import StartupError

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
