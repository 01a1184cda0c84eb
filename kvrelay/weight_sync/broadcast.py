"""Weight sync by broadcast: rank 0 of a torch.distributed group sends tensors to all others, over NCCL or gloo.

Run as a program, this module is the child process of a `_GlooSubprocess`.
"""

import math
import os
import re
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import zip_longest
from typing import Any, TypeVar

import msgspec
import torch
from torch import Tensor, distributed
from torch._C import _distributed_c10d

from kvrelay.net.confined import ConfinedProcess, confine, serve_parent
from kvrelay.net.ports import bind, resolve
from kvrelay.protocol.commands import TensorSpec
from kvrelay.protocol.errors import OperatorError, RequestError
from kvrelay.weight_sync import nccl_cumem
from kvrelay.weight_sync.shared_memory import HostBlock, HostHandle, map_host
from kvrelay.weight_sync.tensors import parse_dtype, tensor_bytes, tensor_spec

T = TypeVar("T")

MAX_SPECS_BYTES = 32 * 2**20
_CLOSING_SECONDS = 1
_UNWRITTEN = 0xFF  # as a float's last byte, it means NaN or about the type's lowest value, which no weight has
_BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"
_CHILD_MEMORY_GIB = 16  # for torch's libraries and threads; the shared buffer does not count
_MIN_BUFFER_BYTES = 2**20

c10d: Any = _distributed_c10d  # its stubs lack most of what a backend has
_environment_lock = threading.Lock()


class BroadcastGroup:
    """One rank's membership of a broadcast group.

    Every failure is a `RequestError` and closes the group, as its ranks would be out of sync.
    """

    def __init__(
        self,
        address: str,
        port: int,
        rank: int,
        world_size: int,
        name: str,
        backend: str,
        device: torch.device,
        seconds: float,
        listener: socket.socket | None = None,
        *,
        is_confined: bool = False,
        most_seconds: float = math.inf,
    ) -> None:
        """Joins the group, and may wait for the other ranks.

        Rank 0 listens at `address` and `port`, or takes over a `listener` that is bound there. If `is_confined`, a rank
        that receives by gloo survives a broadcast that is longer than it expects.
        """
        self.name, self.seconds = name, seconds  # for each wait; it may be changed between calls
        self._most_seconds = most_seconds  # for one broadcast, whatever `seconds` is
        self._rank = rank
        self._device = device if backend == "nccl" else torch.device("cpu")
        if backend not in ("nccl", "gloo"):
            raise RequestError(f"backend must be nccl or gloo, not {backend!r}")
        if backend == "nccl" and (device.type != "cuda" or not distributed.is_nccl_available()):
            raise RequestError(f"the backend nccl needs a GPU, and this rank is on {device}: use gloo")
        if not 0 <= rank < world_size:
            raise RequestError(f"a group whose world_size is {world_size} has no rank {rank}")
        if not 0 < port < 2**16:
            raise RequestError(f"the port must be from 1 to 65535, not {port}")
        if self._device.type == "cuda" and self._device.index is None:
            self._device = torch.device("cuda", torch.cuda.current_device())

        def join() -> _Collective | _GlooSubprocess:
            if is_confined and rank and backend == "gloo":
                return _GlooSubprocess(address, port, rank, world_size, name, seconds)
            own = (listener or bind(address, port)) if rank == 0 else None
            return _Collective(address, port, rank, world_size, name, seconds, device=self._device, listener=own)

        failure = f"the group {name!r} did not meet at {address} port {port}"
        self._collective: _Collective | _GlooSubprocess | None = _call_with_timeout(seconds, join, failure)

    @property
    def closed(self) -> bool:
        return self._collective is None

    def check_settings(self) -> None:
        """Refuses a group in which NCCL would fail or hang. For rank 0, once the others have joined."""
        if isinstance(self._collective, _Collective):
            with self._closing_on_failure():
                _call_with_timeout(
                    self.seconds, self._collective.check_settings, f"the group {self.name!r} cannot work"
                )

    def receive(self, specs: list[TensorSpec] | None) -> Generator[tuple[str, Tensor], None, None]:
        """Yields the tensors of `specs`, or with None those that the sender announces. Stopping early closes the group.

        Each tensor is newly allocated: on the GPU with NCCL, and on the host with gloo.
        """
        with self._closing_on_failure():
            if self._rank == 0:
                raise RequestError(f"rank 0 of the group {self.name!r} sends, and cannot receive")
            wanted = [(name, parse_dtype(dtype), shape) for name, dtype, shape in self._receive_specs(specs)]
            for each in wanted:
                tensor_bytes(*each)
            yield from map(self._receive_tensor, wanted[:-1])
            last = [self._receive_tensor(each) for each in wanted[-1:]]
        yield from last  # outside the block: the ranks are in sync, even if the caller never asks for more

    def send(self, tensors: Iterable[tuple[str, Tensor]], specs: list[TensorSpec] | None = None) -> None:
        """Broadcasts the tensors. `specs` are announced first, for ranks that call `receive(None)`, and must match."""
        with self._closing_on_failure():
            if self._rank != 0:
                raise RequestError(f"only rank 0 of the group {self.name!r} can send")
            self.check_settings()
            if specs is not None:
                text = torch.frombuffer(bytearray(msgspec.json.encode(specs)), dtype=torch.uint8)
                self._broadcast(torch.tensor([len(text)], device=self._device), "the list of tensors")
                self._broadcast(text.to(self._device), "the list of tensors")
                tensors = _as_announced(tensors, specs)
            for name, tensor in tensors:
                self._broadcast(tensor.detach().to(self._device).contiguous(), repr(name))

    def close(self) -> None:
        collective, self._collective = self._collective, None
        if collective:
            with suppress(RequestError):  # then it ends when its last wait does
                _call_with_timeout(_CLOSING_SECONDS, collective.close, "")

    def _receive_specs(self, specs: list[TensorSpec] | None) -> list[TensorSpec]:
        if specs is not None:
            return specs
        size = int(self._broadcast(torch.zeros(1, dtype=torch.int64, device=self._device), "the list of tensors"))
        if not 0 < size <= MAX_SPECS_BYTES:
            raise RequestError(f"the list of tensors must have 1 to {MAX_SPECS_BYTES} bytes, not {size}")
        text = self._broadcast(torch.zeros(size, dtype=torch.uint8, device=self._device), "the list of tensors")
        try:
            return msgspec.json.decode(text.cpu().numpy().tobytes(), type=list[TensorSpec])
        except (msgspec.DecodeError, UnicodeError) as error:
            raise RequestError(f"the list of tensors is not JSON of [name, dtype, shape]: {error}") from error

    def _receive_tensor(self, wanted: tuple[str, torch.dtype, tuple[int, ...]]) -> tuple[str, Tensor]:
        name, dtype, shape = wanted
        tensor = torch.empty(shape, dtype=dtype, device=self._device)
        last_byte = tensor.view(-1).view(torch.uint8)[-1:].fill_(_UNWRITTEN)  # too short a broadcast raises no error
        self._broadcast(tensor, repr(name))
        if dtype.is_floating_point and dtype.itemsize > 1 and last_byte.tolist() == [_UNWRITTEN]:
            cause = f"was shorter than {dtype} of shape {shape}, or its last value is not finite"
            raise RequestError(f"the broadcast of {name!r} {cause}")
        return name, tensor

    def _broadcast(self, tensor: Tensor, what: str) -> Tensor:
        if not (collective := self._collective):
            raise RequestError(f"the group {self.name!r} is closed: make it again")
        if tensor.is_cuda:
            torch.cuda.current_stream(tensor.device).synchronize()  # the broadcast is on another thread's stream
        failure = f"the broadcast of {what} in the group {self.name!r} failed"
        seconds = min(self.seconds, self._most_seconds)
        _call_with_timeout(seconds, lambda: collective.broadcast(tensor, seconds), failure)
        return tensor

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise


def _as_announced(tensors: Iterable[tuple[str, Tensor]], specs: list[TensorSpec]) -> Iterator[tuple[str, Tensor]]:
    announced = [(name, str(parse_dtype(dtype)).removeprefix("torch."), tuple(shape)) for name, dtype, shape in specs]
    for given, spec in zip_longest(tensors, announced):
        if (found := given and tensor_spec(*given)) != spec:
            raise RequestError(f"{spec or 'nothing more'} was announced, but {found or 'nothing more'} came to be sent")
        yield given


def _call_with_timeout(seconds: float, call: Callable[[], T], failure: str) -> T:
    """Calls on a thread that can be abandoned, as neither the store nor NCCL's set-up times out on a frozen peer."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except (RuntimeError, OSError, ValueError, OperatorError) as error:
            cause = re.sub(r"\[[^\]]*\.(cc|cpp|h):\d+\] ", "", str(error)).partition("\nException raised")[0]
            outcome.set_exception(RequestError(f"{failure}: {' '.join(cause.split())[:400]}"))

    thread = threading.Thread(target=run, name="weights-group", daemon=True)
    thread.start()
    try:
        return outcome.result(seconds)
    except TimeoutError:
        thread.join(_CLOSING_SECONDS / 4)  # if it times out too, its port is free once we return
        raise RequestError(f"{failure}: another rank was silent for {seconds:g} s") from None


class _Collective:
    """A torch.distributed backend that is separate from the process's own groups. Any call may block for ever."""

    def __init__(
        self,
        address: str,
        port: int,
        rank: int,
        world_size: int,
        name: str,
        seconds: float,
        *,
        device: torch.device,
        listener: socket.socket | None = None,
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


class _GlooSubprocess:
    """A receiving rank of a gloo group, run in a child process and used like a `_Collective`.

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
                    self._collective = _Collective(address, port, rank, size, name, seconds, device=torch.device("cpu"))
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
    confine(_CHILD_MEMORY_GIB)
    threading.Thread(target=_exit_with_the_node, daemon=True).start()
    serve_parent(_Receiver().answer)
    os._exit(0)
