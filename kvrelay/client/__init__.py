"""The Python `Engine`, which starts a cluster or joins one, and speaks HTTP to its router."""

from kvrelay.client.connection import ControlError
from kvrelay.client.engine import Engine
from kvrelay.protocol.errors import RequestError, StartupError

__all__ = ["ControlError", "Engine", "RequestError", "StartupError"]
