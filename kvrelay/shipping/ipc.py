"""Weights from a buffer that another process on this host fills, in checkpoint-engine's protocol (docs/guides/weight-updates.md#trainer-protocols)."""

import hashlib
import re
import socket
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import torch
import zmq
from torch import Tensor

from kvrelay.protocol.errors import RequestError
from kvrelay.shipping import pickles
from kvrelay.shipping.buffers import Buffer
from kvrelay.shipping.line import TICK_MILLISECONDS, Line
from kvrelay.shipping.offers import offering

__all__ = ["offering", "receive"]

_ON_THIS_HOST = re.compile(r"ipc://[ -~]{1,107}|tcp://(127\.0\.0\.1|localhost|\[::1\]):[0-9]{1,5}")
_CONNECT_SECONDS = 10  # one rank of checkpoint-engine posts the update while the others may have yet to listen
_LAST_MESSAGE_SECONDS = 120

Check = Callable[[list[tuple[str, Tensor]]], None]


def receive(
    zmq_handles: dict[str, str], device: torch.device, receiver: str, seconds: float, check: Check = lambda _: None
) -> Generator[tuple[str, Tensor], None, None]:
    """Yields tensors from the sender's buffer. Each is a view that is emptied when the next is asked for: keep none.

    `seconds` bounds each wait. Every failure is a `RequestError`; it, or closing the generator, fails the sender too.
    `check` is given all the tensors that are in the buffer at once, before the first of them is yielded.
    """
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    address = _address(zmq_handles, device, receiver)
    with _sole_receiver(address), closing(_SenderConnection(address, seconds)) as sender:
        buffer, outcome = Buffer(device), "it stopped taking tensors; the update's reply says why"
        try:
            while (message := sender.receive_message()) is not None:
                if isinstance(message, list):
                    yield from _yield_views(buffer.cut(message), check)
                    buffer.settle()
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


def _yield_views(tensors: list[tuple[str, Tensor]], check: Check) -> Iterator[tuple[str, Tensor]]:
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
        self._pair, self._owes_reply, self._answered = Line(zmq.REP), False, False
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
        if isinstance(message := pickles.read(data), pickles.Call):  # of an exception
            self._owes_reply = False
            cause = next((text for text in message.arguments if isinstance(text, str)), message.name)
            raise RequestError(f"the sender gave up: {cause[:1000]}")
        if self._pair.parted:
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
        while not pair.socket.poll(TICK_MILLISECONDS):
            if pair.parted and not pair.socket.poll(0):
                raise RequestError(f"the sender at {self._address} has gone")
            if not pair.met and time.monotonic() - began > min(seconds, _CONNECT_SECONDS):
                raise RequestError(f"no sender answers at {self._address}; it must be on this host")
            if time.monotonic() - began > seconds:
                raise RequestError(f"the sender at {self._address} was silent for {seconds:g} s")
        return pair.socket.recv_multipart()[0]
