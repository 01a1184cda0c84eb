"""Takes a TCP port."""

import os
import socket

from kvrelay.protocol.errors import StartupError


def bind(host: str, port: int) -> socket.socket:
    """Comes before anything slow, so that a busy port is reported at once. Port 0 picks a free one."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "the host name is unknown"
        raise StartupError(f"cannot listen on {host} port {port}: {cause}") from error
