"""Takes a TCP port."""

import os
import re
import socket
from dataclasses import dataclass

from kvrelay.protocol.errors import StartupError


@dataclass(frozen=True, slots=True)
class Meeting:
    """Where a node's ranks find each other."""

    host: str
    port: int
    listener: socket.socket | None  # on the first rank


def split_address(typed: str) -> tuple[str, int]:
    """From HOST:PORT, with an IPv6 address in brackets."""
    match = re.fullmatch(r"(?:tcp://)?(?:\[(.+)\]|([^:]+)):(\d{1,5})", typed.strip())
    if not match or not 0 < int(match[3]) < 2**16:
        raise StartupError(f"{typed!r} is not HOST:PORT")
    return match[1] or match[2], int(match[3])


def bind(host: str, port: int) -> socket.socket:
    """Comes before anything slow, so that a busy port is reported at once. Port 0 picks a free one."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "the host name is unknown"
        raise StartupError(f"cannot listen on {host} port {port}: {cause}") from error
