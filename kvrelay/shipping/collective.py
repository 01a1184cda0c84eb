"""A torch.distributed backend that stands apart from the process's own groups. Any call here may block for ever."""

import os
import socket
import threading
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d

from kvrelay.net.ports import resolve
from kvrelay.shipping import cumem

c10d: Any = _distributed_c10d  # its stubs lack most of what a backend has

_BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"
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
            cumem.publish(store, rank)
            self._backend = _nccl(store, rank, world_size, device, timeout)
        else:
            options = c10d.ProcessGroupGloo._Options()
            options._devices = [c10d.ProcessGroupGloo.create_device(hostname=_own_address_towards(address, port))]
            options._timeout, options._threads = timeout, 1
            self._backend = c10d.ProcessGroupGloo(store, rank, world_size, options)

    def check_settings(self) -> None:
        if self._device.type == "cuda":
            cumem.check(self._store, self._world_size)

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
