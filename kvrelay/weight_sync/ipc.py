"""Weight sync by IPC: a sender on this host fills a shared buffer again and again, and the receivers copy from it.

`serve_ipc_buffer` is the sender's side, and `receive_by_ipc` the receiver's. They speak checkpoint-engine's protocol
(docs/guides/weight-updates.md#trainer-protocols).
"""

import hashlib
import pickle
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain, islice
from typing import Any

import msgspec
import torch
import zmq
from torch import Tensor
from zmq.utils.monitor import recv_monitor_message

from kvrelay.protocol.errors import RequestError
from kvrelay.weight_sync import safe_pickle
from kvrelay.weight_sync.shared_memory import (
    HANDLE_BYTES,
    GpuBlock,
    GpuHandle,
    GpuMapping,
    HostBlock,
    HostHandle,
    map_host,
    tensor_at,
)
from kvrelay.weight_sync.tensors import parse_dtype, tensor_bytes, tensor_spec

MAX_MESSAGE_BYTES = 16 * 2**20
POLL_MILLISECONDS = 50  # between two checks of a silent socket

_REBUILD = "torch.multiprocessing.reductions.rebuild_cuda_tensor"
_COUNTERS = 10_000  # in each of torch's files of reference counts

BUFFER_BYTES = 256 * 2**20
_ALIGNMENT = 256
_MAX_ENTRIES = 4096  # in one message
_DISCONNECT_SECONDS = 2

_ON_THIS_HOST = re.compile(r"ipc://[ -~]{1,107}|tcp://(127\.0\.0\.1|localhost|\[::1\]):[0-9]{1,5}")
_CONNECT_SECONDS = 10  # one rank of checkpoint-engine posts the update while the others may have yet to listen
_LAST_MESSAGE_SECONDS = 120

TensorCheck = Callable[[list[tuple[str, Tensor]]], None]


class PairSocket:
    """A ZeroMQ socket between one sender and one receiver, which knows whether the other end is connected."""

    def __init__(self, kind: int) -> None:
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()  # so that closing delivers the last message
        self.socket = self._context.socket(kind)
        self.socket.maxmsgsize, self.socket.rcvhwm = MAX_MESSAGE_BYTES, 4
        self._monitor = self.socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        self._connected = self._disconnected = False

    @property
    def has_connected(self) -> bool:
        self._read_events()
        return self._connected

    @property
    def has_disconnected(self) -> bool:
        """Messages that the other end sent before it disconnected can still be read."""
        self._read_events()
        return self._disconnected

    def close(self) -> None:
        self.socket.disable_monitor()
        self._context.destroy(linger=1000 if self.has_connected and not self.has_disconnected else 0)

    def _read_events(self) -> None:
        while self._monitor.poll(0):
            if recv_monitor_message(self._monitor)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._connected = True
            else:
                self._disconnected = self._connected


class UnmapBuffer(msgspec.Struct, tag="unmap"):
    """Asks receivers to unmap the buffer, so that the sender can free it before it makes a larger one."""


class BufferEntry(msgspec.Struct):
    """Where one tensor lies in the buffer."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int


@contextmanager
def serve_ipc_buffer(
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
        thread.join(0 if server.error else _DISCONNECT_SECONDS)  # the last answers may be on their way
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
        self._entries: list[BufferEntry] = []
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
        self._entries.append(BufferEntry(*tensor_spec(name, tensor), offset=self._used))
        self._used += size

    def _replace_block(self, size: int) -> HostBlock | GpuBlock:
        if block := self._block:
            self._flush()
            self.receivers.send_and_wait(UnmapBuffer())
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
        # Unlike a REQ socket, a DEALER can send a failure while it waits for an answer.
        self._pairs = {name: PairSocket(zmq.DEALER) for name in self.addresses}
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
            poller.poll(POLL_MILLISECONDS)
            waited_for = {name: pair for name, pair in waited_for.items() if not _has_answered(name, pair)}

    def give_up(self, cause: str) -> None:
        """Reports a failure to all receivers, also late ones. Waits for each to unmap the buffer and disconnect."""
        data, unsent = pickle.dumps(RuntimeError(cause), 4), dict(self._pairs)
        deadline = time.monotonic() + self._seconds
        while time.monotonic() < deadline:
            if not (left := [pair for pair in self._pairs.values() if not pair.has_disconnected]):
                break
            _send_to_connected(unsent, data)
            if self.withdrawn.is_set():
                grace = _DISCONNECT_SECONDS if any(pair.has_connected for pair in left) else 0
                deadline = min(deadline, time.monotonic() + grace)
            time.sleep(POLL_MILLISECONDS / 1000)

    def close(self) -> None:
        for pair in self._pairs.values():
            pair.close()


def _send_to_connected(unsent: dict[str, PairSocket], data: bytes) -> None:
    """Sends to the receivers that have connected, and removes them from `unsent`."""
    for name, pair in list(unsent.items()):
        with suppress(zmq.Again):
            pair.socket.send_multipart([b"", data], zmq.NOBLOCK)
            del unsent[name]


def _has_answered(name: str, pair: PairSocket) -> bool:
    has_gone = pair.has_disconnected  # asked first: an answer that came before the break counts
    if pair.socket.poll(0):
        if error := pair.socket.recv_multipart()[-1]:
            raise RequestError(f"{name} failed: {error.decode(errors='replace')[:1000]}")
        return True
    if has_gone:
        raise RequestError(f"{name} has gone")
    return False


def receive_by_ipc(
    zmq_handles: dict[str, str],
    device: torch.device,
    receiver: str,
    seconds: float,
    check: TensorCheck = lambda _: None,
) -> Generator[tuple[str, Tensor], None, None]:
    """Yields tensors from the sender's buffer. Each is a view that is emptied when the next is asked for: keep none.

    `seconds` bounds each wait. Every failure is a `RequestError`; it, or closing the generator, fails the sender too.
    `check` is given all the tensors that are in the buffer at once, before the first of them is yielded.
    """
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    address = _address(zmq_handles, device, receiver)
    with _sole_receiver(address), closing(_SenderConnection(address, seconds)) as sender:
        buffer, outcome = MappedBuffer(device), "it stopped taking tensors; the update's reply says why"
        try:
            while (message := sender.receive_message()) is not None:
                if isinstance(message, list):
                    yield from _yield_views(buffer.tensors(message), check)
                    buffer.synchronize()
                else:
                    buffer.map(message)
                sender.answer("")
            outcome = ""
        except RequestError as error:
            outcome = str(error)
            raise
        finally:
            buffer.unmap()
            sender.answer(outcome)


def _yield_views(tensors: list[tuple[str, Tensor]], check: TensorCheck) -> Iterator[tuple[str, Tensor]]:
    try:
        check(tensors)
        for name, tensor in tensors:
            yield name, tensor
            _invalidate(tensor)
    finally:
        for _, tensor in tensors:
            _invalidate(tensor)


@torch.inference_mode()  # in which a tensor that was made in any mode may be changed
def _invalidate(tensor: Tensor) -> None:
    tensor.set_()  # type: ignore[call-overload]


def _address(zmq_handles: dict[str, str], device: torch.device, receiver: str) -> str:
    keys = [receiver, f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else "cpu"]
    if not (addresses := [zmq_handles[key] for key in keys if key in zmq_handles]):
        raise RequestError(f"zmq_handles has no address for {keys[0]!r} or {keys[1]!r}")
    if not _ON_THIS_HOST.fullmatch(addresses[0]):
        raise RequestError(f"zmq_handles takes ipc://PATH or tcp://127.0.0.1:PORT, not {addresses[0][:200]!r}")
    return addresses[0]


@contextmanager
def _sole_receiver(address: str) -> Iterator[None]:
    """Locks the address, as a sender would split its messages between two receivers. The lock ends with the process."""
    with socket.socket(socket.AF_UNIX) as lock:
        try:
            lock.bind(f"\0kvrelay-receives-{hashlib.sha256(address.encode()).hexdigest()}")
        except OSError as error:
            raise RequestError(
                f"another process is receiving from {address}: ranks that share a GPU need an address each in"
                " zmq_handles, under NODE/RANK, which checkpoint-engine cannot give"
            ) from error
        yield


class _SenderConnection:
    """The receiver's connection to the sender."""

    def __init__(self, address: str, seconds: float) -> None:
        self._address, self._seconds = address, seconds
        self._pair, self._owes_reply, self._answered = PairSocket(zmq.REP), False, False
        self._pair.socket.ipv6 = "[" in address
        try:
            self._pair.socket.connect(address)
        except zmq.ZMQError as error:
            self._pair.close()
            raise RequestError(f"cannot dial {address}: {error.strerror}") from error

    def receive_message(self) -> Any:
        self._answered = False
        data = self._wait(self._seconds)
        self._owes_reply = True
        if isinstance(message := safe_pickle.read_plain_pickle(data), safe_pickle.PickledCall):  # of an exception
            self._owes_reply = False
            cause = next((text for text in message.arguments if isinstance(text, str)), message.name)
            raise RequestError(f"the sender gave up: {cause[:1000]}")
        if self._pair.has_disconnected:
            raise RequestError(f"the sender at {self._address} has gone")
        return message

    def answer(self, error: str) -> None:
        if self._owes_reply:
            self._pair.socket.send(error.encode(errors="replace"))
            self._owes_reply, self._answered = False, True

    def close(self) -> None:
        if self._answered:
            threading.Thread(target=self._answer_last_message, name="weights-sender", daemon=True).start()
        else:
            self._pair.close()

    def _answer_last_message(self) -> None:
        """After a failure, and since 0.4 after the end, checkpoint-engine sends one more message and awaits a reply."""
        with closing(self._pair), suppress(RequestError):
            self._wait(_LAST_MESSAGE_SECONDS)
            self._pair.socket.send(b"")

    def _wait(self, seconds: float) -> bytes:
        pair, began = self._pair, time.monotonic()
        while not pair.socket.poll(POLL_MILLISECONDS):
            if pair.has_disconnected and not pair.socket.poll(0):
                raise RequestError(f"the sender at {self._address} has gone")
            if not pair.has_connected and time.monotonic() - began > min(seconds, _CONNECT_SECONDS):
                raise RequestError(f"no sender answers at {self._address}; it must be on this host")
            if time.monotonic() - began > seconds:
                raise RequestError(f"the sender at {self._address} was silent for {seconds:g} s")
        return pair.socket.recv_multipart()[0]


class _ReducedTensor(msgspec.Struct, array_like=True):
    """What torch's `reduce_tensor` gives for a tensor on a GPU."""

    tensor_class: str
    shape: tuple[int]
    strides: tuple[int]
    offset: int
    storage_class: str
    dtype: str
    device: int
    handle: bytes
    storage_size: int
    storage_offset: int
    requires_grad: bool
    counter_file: bytes
    counter: int


class MappedBuffer:
    """The receiver's mapping of the sender's buffer. There is one mapping at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._memory: Tensor | None = None
        self._mapping: GpuMapping | None = None
        self._reduced: _ReducedTensor | None = None

    def map(self, message: Any) -> None:
        self.unmap()
        handle: HostHandle | GpuHandle | UnmapBuffer
        if isinstance(message, tuple) and len(message) == 2 and message[0] == _REBUILD:
            self._reduced = _convert_message(message[1], _ReducedTensor)
            handle = _handle_in(self._reduced)
        else:
            handle = _convert_message(message, HostHandle | GpuHandle | UnmapBuffer)
        try:
            if isinstance(handle, HostHandle):  # it is unmapped with its last view, so none can dangle
                self._memory = torch.frombuffer(map_host(handle), dtype=torch.uint8)
            elif isinstance(handle, GpuHandle):
                self._memory = self._map_gpu(handle)
        except OSError as error:
            raise RequestError(f"cannot map the sender's buffer, which must be on this host: {error}") from error

    def tensors(self, message: Any) -> list[tuple[str, Tensor]]:
        if (memory := self._memory) is None:
            raise RequestError("the sender listed tensors without a buffer; does another process use its address?")
        return [(entry.name, _view(memory, entry)) for entry in _convert_message(message, list[BufferEntry])]

    def synchronize(self) -> None:
        """Waits for whatever still reads the buffer."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def unmap(self) -> None:
        mapping, reduced = self._mapping, self._reduced
        self._memory = self._mapping = self._reduced = None
        if mapping:
            self.synchronize()
            mapping.close()
        if mapping and reduced:  # or the sender's torch would never free the buffer
            torch.UntypedStorage._release_ipc_counter_cuda(reduced.counter_file, reduced.counter)

    def _map_gpu(self, handle: GpuHandle) -> Tensor:
        if self._device.type != "cuda":
            raise RequestError(f"the sender's buffer is on a GPU, and this rank is on {self._device}")
        self._mapping = GpuMapping(handle, self._device)
        if not self._mapping.holds(handle.size):
            raise OSError(f"its allocation does not have {handle.size} bytes at offset {handle.offset}")
        return tensor_at(self._mapping.address, handle.size, self._device)


def _handle_in(reduced: _ReducedTensor) -> GpuHandle:
    if (reduced.dtype, reduced.strides) != ("torch.uint8", (1,)):
        raise RequestError("the sender's buffer must be a contiguous tensor of uint8")
    # A version byte, and then "c" for memory from cudaMalloc.
    if len(reduced.handle) != HANDLE_BYTES and reduced.handle[1:2] != b"c":
        raise RequestError("cannot map the sender's buffer: its torch must have expandable_segments off")
    if not (re.fullmatch(rb"/torch_[\d_]{1,60}", reduced.counter_file) and 0 <= reduced.counter < _COUNTERS):
        raise RequestError("the sender's buffer has a reference count that is not torch's")
    return GpuHandle(reduced.handle[-HANDLE_BYTES:], reduced.storage_offset + reduced.offset, reduced.shape[0])


def _view(memory: Tensor, entry: BufferEntry) -> Tensor:
    dtype, name = parse_dtype(entry.dtype), entry.name[:200]
    end = entry.offset + tensor_bytes(name, dtype, entry.shape)
    if not 0 <= entry.offset <= end <= len(memory):
        raise RequestError(f"{name!r} lies outside the sender's buffer of {len(memory)} bytes")
    if entry.offset % dtype.itemsize or memory.data_ptr() % dtype.itemsize:
        raise RequestError(f"{name!r} is not aligned to the {dtype.itemsize} bytes of its dtype")
    return memory[entry.offset : end].view(dtype).view(entry.shape).data  # a view would hold its base once emptied


def _convert_message(message: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(message, kind, builtin_types=(bytes,))
    except (msgspec.ValidationError, UnicodeError) as error:
        raise RequestError(f"the sender's message is malformed: {str(error)[:200]}") from error
