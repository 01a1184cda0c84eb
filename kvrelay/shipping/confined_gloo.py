"""A receiving rank of a gloo group, run in a child process.

Gloo aborts the process that is sent more bytes than it expects, from a thread on which nothing can catch the error.
So a node receives a trainer's broadcasts through this child, and shares a buffer with it.
"""

import os
import select
import signal
import sys
import threading
from contextlib import suppress

import msgspec
import torch
from torch import Tensor

from kvrelay.net.confined import Confined, confine, serve
from kvrelay.protocol.errors import OperatorError
from kvrelay.shipping.collective import Collective
from kvrelay.shipping.host_memory import HostBlock, HostHandle, map_host

_MEMORY_GIB = 16  # for torch's libraries and threads; the shared buffer does not count
_MIN_BUFFER_BYTES = 2**20


class _Join(msgspec.Struct, tag=True):
    address: str
    port: int
    rank: int
    world_size: int
    name: str
    seconds: float


class _Receive(msgspec.Struct, tag=True):
    buffer: HostHandle
    size: int
    seconds: float


class ConfinedGloo:
    """A receiving rank of a gloo group, run in a child process and used like a `Collective`.

    Gloo aborts a process that is sent more bytes than it expects, from a thread on which nothing can catch the error.
    So a node receives through the child, and shares a buffer with it. Every failure is a `RuntimeError`.
    """

    def __init__(self, address: str, port: int, rank: int, world_size: int, name: str, seconds: float) -> None:
        self._child = Confined([sys.executable, "-P", "-m", __name__])
        self._block = HostBlock(_MIN_BUFFER_BYTES)
        try:
            self._ask(_Join(address, port, rank, world_size, name, seconds))
        except RuntimeError:
            self.close()
            raise

    def broadcast(self, tensor: Tensor, seconds: float) -> None:
        """Receives into `tensor`. If too few bytes come, its last byte stays as it was."""
        if tensor.nbytes > self._block.handle.size:
            smaller, self._block = self._block, HostBlock(tensor.nbytes)
            smaller.free()
        ours, shared = tensor.view(-1).view(torch.uint8), self._block.memory[: tensor.nbytes]
        shared[-1:] = ours[-1:]
        self._ask(_Receive(self._block.handle, tensor.nbytes, seconds))
        ours.copy_(shared)

    def close(self) -> None:
        self._child.kill()
        self._child.wait()
        self._block.free()

    def _ask(self, order: _Join | _Receive) -> None:
        error = self._child.ask(msgspec.msgpack.encode(order), order.seconds)
        if error is None and self._child.returncode == -signal.SIGABRT:
            raise RuntimeError("gloo gave up, as it does when more bytes come than the posted dtype and shape have")
        if error is None:
            raise RuntimeError(f"another rank was silent for {order.seconds:g} s, or the receiving process was killed")
        if error:
            raise RuntimeError(error.decode())


class _Receiver:
    """The child process's side. An empty answer means success."""

    def __init__(self) -> None:
        self._handle: HostHandle | None = None

    def answer(self, message: bytes) -> bytes:
        try:
            match msgspec.msgpack.decode(message, type=_Join | _Receive):
                case _Join(address, port, rank, size, name, seconds):
                    self._collective = Collective(address, port, None, rank, size, name, torch.device("cpu"), seconds)
                case _Receive(handle, size, seconds):
                    if handle != self._handle:
                        self._handle, self._memory = handle, torch.frombuffer(map_host(handle), dtype=torch.uint8)
                    self._collective.broadcast(self._memory[:size], seconds)
        except (RuntimeError, OSError, ValueError, OperatorError) as error:
            return (str(error) or repr(error)).encode(errors="replace")
        return b""


def _exit_with_the_node() -> None:
    """The main thread may be waiting for a broadcast, and the trainer must learn that this rank has gone."""
    hang_up = select.poll()
    hang_up.register(0, select.POLLRDHUP)
    with suppress(OSError):
        hang_up.poll()
    os._exit(0)


if __name__ == "__main__":
    confine(_MEMORY_GIB)
    threading.Thread(target=_exit_with_the_node, daemon=True).start()
    serve(_Receiver().answer)
    os._exit(0)
