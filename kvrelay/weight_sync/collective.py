"""A torch.distributed backend that stands apart from the process's own groups. Any call here may block for ever."""

# MERGED: A receiving rank of a gloo group, run in a child process.
# MERGED: Gloo aborts the process that is sent more bytes than it expects, from a thread on which nothing can catch the error.
# MERGED: So a node receives a trainer's broadcasts through this child, and shares a buffer with it.

import os
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any

import msgspec
import torch
from torch import Tensor
from torch._C import _distributed_c10d

from kvrelay.net.confined import ConfinedProcess, confine, serve_parent
from kvrelay.net.ports import resolve
from kvrelay.protocol.errors import OperatorError
from kvrelay.weight_sync import nccl_cumem
from kvrelay.weight_sync.shared_memory import HostBlock, HostHandle, map_host

_BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"


_MEMORY_GIB = 16  # for torch's libraries and threads; the shared buffer does not count
_MIN_BUFFER_BYTES = 2**20


c10d: Any = _distributed_c10d  # its stubs lack most of what a backend has
_environment_lock = threading.Lock()


class Collective:
    """A torch.distributed backend that is separate from the process's own groups. Any call may block for ever."""

    def __init__(
        self,
        address: str,
        port: int,
        listener: socket.socket | None,
        rank: int,
        world_size: int,
        name: str,
        device: torch.device,
        seconds: float,
    ) -> None:
        """NCCL if `device` is a GPU, else gloo. Rank 0's store takes `listener` over."""
        timeout, descriptor = timedelta(seconds=seconds), listener.detach() if listener else None
        store = c10d.TCPStore(  # the other ranks must register, as a trainer's store waits for that
            address, port, world_size, rank == 0, timeout, wait_for_workers=rank != 0, master_listen_fd=descriptor
        )
        for prefix in (name, f"{name}/", f"{device.type}/"):  # a trainer's own, then the two that torch adds
            store = c10d.PrefixStore(prefix, store)
        self._store, self._device, self._is_in_sync, self._world_size = store, device, True, world_size
        if device.type == "cuda":
            nccl_cumem.publish(store, rank)
            self._backend = _nccl(store, rank, world_size, device, timeout)
        else:
            options = c10d.ProcessGroupGloo._Options()
            options._devices = [c10d.ProcessGroupGloo.create_device(hostname=_own_address_towards(address, port))]
            options._timeout, options._threads = timeout, 1
            self._backend = c10d.ProcessGroupGloo(store, rank, world_size, options)

    def check_settings(self) -> None:
        if self._device.type == "cuda":
            nccl_cumem.check(self._store, self._world_size)

    def broadcast(self, tensor: Tensor, seconds: float) -> None:
        """Broadcasts from rank 0, as bytes, which is the same on the wire and works for every dtype."""
        options = c10d.BroadcastOptions()
        options.rootRank, options.timeout, options.asyncOp = 0, timedelta(seconds=seconds), True
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        self._is_in_sync = False
        self._backend.broadcast([tensor.view(-1).view(torch.uint8)], options).wait(options.timeout)
        self._is_in_sync = True

    def close(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            # An abort may drop bytes that we have yet to pass on, and a shutdown waits for a failed broadcast.
            (self._backend.shutdown if self._is_in_sync else self._backend.abort)()
        del self._backend, self._store


def _nccl(store: Any, rank: int, world_size: int, device: torch.device, timeout: timedelta) -> Any:
    """With blocking waits, a failure is raised in the caller, and there is no watchdog to end the process."""
    torch.cuda.set_device(device)
    options = c10d.ProcessGroupNCCL.Options()
    options._timeout = timeout
    with _environment_lock:  # torch has no other switch, and reads this one as a group is made
        before = os.environ.get(_BLOCKING_WAIT)
        os.environ[_BLOCKING_WAIT] = "1"
        try:
            return c10d.ProcessGroupNCCL(store, rank, world_size, options)
        finally:
            if before is None:
                del os.environ[_BLOCKING_WAIT]
            else:
                os.environ[_BLOCKING_WAIT] = before


def _own_address_towards(host: str, port: int) -> str:
    address = resolve(host)
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, port))  # only looks the route up
        return str(probe.getsockname()[0])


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


class GlooSubprocess:
    """A receiving rank of a gloo group, run in a child process and used like a `Collective`.

    Gloo aborts a process that is sent more bytes than it expects, from a thread on which nothing can catch the error.
    So a node receives through the child, and shares a buffer with it. Every failure is a `RuntimeError`.
    """

    def __init__(self, address: str, port: int, rank: int, world_size: int, name: str, seconds: float) -> None:
        self._child = ConfinedProcess([sys.executable, "-P", "-m", __name__])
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
    serve_parent(_Receiver().answer)
    os._exit(0)
