"""A trainer's end of an update by IPC: one buffer, filled again and again, which all receivers read at once."""

import pickle
import secrets
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice

import msgspec
import torch
import zmq
from torch import Tensor

from kvrelay.protocol.errors import RequestError
from kvrelay.shipping.buffers import Entry, Unmap
from kvrelay.shipping.gpu_memory import GpuBlock
from kvrelay.shipping.host_memory import HostBlock
from kvrelay.shipping.line import TICK_MILLISECONDS, Line
from kvrelay.shipping.specs import spec_of

BUFFER_BYTES = 256 * 2**20
_ALIGNMENT = 256
_MAX_ENTRIES = 4096  # in one message
_PARTING_SECONDS = 2


@contextmanager
def offering(
    named_tensors: Iterable[tuple[str, Tensor]],
    receivers: list[str],
    device: torch.device | None = None,
    seconds: float = 600,
    buffer_bytes: int = BUFFER_BYTES,
) -> Iterator[dict[str, str]]:
    """The sender's side: yields `zmq_handles`, and serves the tensors at those addresses on a thread.

    That thread takes one tensor at a time from `named_tensors`. The buffer is on `device`, by default the first
    tensor's, and grows to the largest tensor. Receivers advance together, so all must be receiving at once; `seconds`
    bounds each wait. Leaving the context raises unless every receiver has taken everything.
    """
    if not receivers:
        raise RequestError("there is no receiver to offer weights to")
    rest = iter(named_tensors)
    if not (first := list(islice(rest, 1))):
        raise RequestError("there is no tensor to offer")
    device = torch.empty(0, device=device or first[0][1].device).device  # with its index
    if first[0][1].is_cuda:
        torch.cuda.synchronize(first[0][1].device)  # the thread has another stream than ours may be
    server = _BufferServer(_ReceiverConnections(receivers, seconds), device, buffer_bytes)
    thread = threading.Thread(target=server.serve, args=(chain(iter(first), rest),), name="weights-offer", daemon=True)
    del first
    thread.start()
    try:
        yield server.receivers.addresses
        thread.join(0 if server.error else _PARTING_SECONDS)  # the last answers may be on their way
    finally:
        server.receivers.withdrawn.set()
        thread.join(seconds)
    if server.error or thread.is_alive():
        raise server.error or RequestError(f"the next tensor to offer did not come within {seconds:g} s")


class _BufferServer:
    """Fills one buffer again and again, which all receivers read at once."""

    def __init__(self, receivers: "_ReceiverConnections", device: torch.device, buffer_bytes: int) -> None:
        self.receivers, self._device, self._buffer_bytes = receivers, device, buffer_bytes
        self.error: Exception | None = None
        self._block: HostBlock | GpuBlock | None = None
        self._entries: list[Entry] = []
        self._used = 0

    def serve(self, named_tensors: Iterable[tuple[str, Tensor]]) -> None:
        try:
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
            for name, tensor in named_tensors:
                self._add(name, tensor.detach())
            self._flush()
            self.receivers.send_and_wait(None)
        except Exception as error:  # whatever it was, both the receivers and the caller must hear of it
            self.error = error
            self.receivers.give_up(str(error))
        finally:
            self.receivers.close()
            if self._block:
                self._block.free()

    def _add(self, name: str, tensor: Tensor) -> None:
        size = -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        if not self._block or size > self._block.handle.size:
            self._block = self._replace_block(max(size, self._buffer_bytes))
            self.receivers.send_and_wait(self._block.handle)
        if self._used + size > self._block.handle.size or len(self._entries) == _MAX_ENTRIES:
            self._flush()
        destination = self._block.memory[self._used : self._used + tensor.nbytes]
        destination.view(tensor.dtype).view(tensor.shape).copy_(tensor)
        self._entries.append(Entry(*spec_of(name, tensor), self._used))
        self._used += size

    def _replace_block(self, size: int) -> HostBlock | GpuBlock:
        if block := self._block:
            self._flush()
            self.receivers.send_and_wait(Unmap())
            self._block = None
            block.free()
        try:
            return GpuBlock(size, self._device) if self._device.type == "cuda" else HostBlock(size)
        except OSError as error:
            raise RequestError(f"cannot make a buffer of {size} bytes on {self._device}: {error}") from error

    def _flush(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self.receivers.send_and_wait(self._entries)
        self._entries, self._used = [], 0


class _ReceiverConnections:
    def __init__(self, names: list[str], seconds: float) -> None:
        self.addresses = {name: f"ipc://@kvrelay-weights-{secrets.token_hex(16)}" for name in names}
        self.withdrawn, self._seconds = threading.Event(), seconds
        self._pairs = {name: Line(zmq.DEALER) for name in self.addresses}  # unlike REQ, it can give up at any time
        for name, pair in self._pairs.items():
            pair.socket.bind(self.addresses[name])

    def send_and_wait(self, message: object) -> None:
        """Sends a message to all receivers, and returns once all have answered that they are done with it."""
        data = pickle.dumps(msgspec.to_builtins(message, builtin_types=(bytes,)), 4)
        unsent, waited_for, deadline = dict(self._pairs), dict(self._pairs), time.monotonic() + self._seconds
        while waited_for:
            if self.withdrawn.is_set() or time.monotonic() > deadline:
                when = "when the offer ended" if self.withdrawn.is_set() else f"after {self._seconds:g} s"
                raise RequestError(f"{', '.join(waited_for)} had not taken the weights {when}")
            _send_to_connected(unsent, data)
            poller = zmq.Poller()
            for name, pair in waited_for.items():
                poller.register(pair.socket, zmq.POLLOUT if name in unsent else zmq.POLLIN)
            poller.poll(TICK_MILLISECONDS)
            waited_for = {name: pair for name, pair in waited_for.items() if not _has_answered(name, pair)}

    def give_up(self, cause: str) -> None:
        """Reports a failure to all receivers, also late ones. Waits for each to unmap the buffer and disconnect."""
        data, unsent = pickle.dumps(RuntimeError(cause), 4), dict(self._pairs)
        deadline = time.monotonic() + self._seconds
        while (left := [pair for pair in self._pairs.values() if not pair.parted]) and time.monotonic() < deadline:
            _send_to_connected(unsent, data)
            if self.withdrawn.is_set():
                deadline = min(deadline, time.monotonic() + _PARTING_SECONDS * any(pair.met for pair in left))
            time.sleep(TICK_MILLISECONDS / 1000)

    def close(self) -> None:
        for pair in self._pairs.values():
            pair.close()


def _send_to_connected(unsent: dict[str, Line], data: bytes) -> None:
    """Sends to the receivers that have connected, and removes them from `unsent`."""
    for name, pair in list(unsent.items()):
        with suppress(zmq.Again):
            pair.socket.send_multipart([b"", data], zmq.NOBLOCK)
            del unsent[name]


def _has_answered(name: str, pair: Line) -> bool:
    has_gone = pair.parted  # asked first: an answer that came before the break counts
    if pair.socket.poll(0):
        if error := pair.socket.recv_multipart()[-1]:
            raise RequestError(f"{name} failed: {error.decode(errors='replace')[:1000]}")
        return True
    if has_gone:
        raise RequestError(f"{name} has gone")
    return False
