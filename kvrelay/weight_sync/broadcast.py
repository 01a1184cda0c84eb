"""Weight sync by broadcast: rank 0 of a torch.distributed group sends tensors to all others, over NCCL or gloo."""

import math
import re
import socket
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import zip_longest
from typing import TypeVar

import msgspec
import torch
from torch import Tensor, distributed

from kvrelay.net.ports import bind
from kvrelay.protocol.commands import TensorSpec
from kvrelay.protocol.errors import OperatorError, RequestError
from kvrelay.weight_sync.collective import Collective, GlooSubprocess
from kvrelay.weight_sync.tensors import parse_dtype, tensor_bytes, tensor_spec

__all__ = ["BroadcastGroup", "TensorSpec", "parse_dtype", "tensor_spec"]

T = TypeVar("T")

MAX_SPECS_BYTES = 32 * 2**20
_CLOSING_SECONDS = 1
_UNWRITTEN = 0xFF  # as a float's last byte, it means NaN or about the type's lowest value, which no weight has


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

        def meet() -> Collective | GlooSubprocess:
            if is_confined and rank and backend == "gloo":
                return GlooSubprocess(address, port, rank, world_size, name, seconds)
            own = (listener or bind(address, port)) if rank == 0 else None
            return Collective(address, port, own, rank, world_size, name, self._device, seconds)

        failure = f"the group {name!r} did not meet at {address} port {port}"
        self._collective: Collective | GlooSubprocess | None = _call_with_timeout(seconds, meet, failure)

    @property
    def closed(self) -> bool:
        return self._collective is None

    def check_settings(self) -> None:
        """Refuses a group in which NCCL would fail or hang. For rank 0, once the others have joined."""
        if isinstance(self._collective, Collective):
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
