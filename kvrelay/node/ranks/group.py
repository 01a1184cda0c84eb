"""The ranks of one node: how they meet, talk, and end together."""

import logging
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import TypeVar

import msgspec
import numpy as np
import torch
from torch import distributed

from kvrelay.checkpoint.shard import Shard
from kvrelay.engine.layers.parallel import TensorGroup
from kvrelay.net.ports import Meeting, bind, interface_with, keep_alive
from kvrelay.node.ranks import orders
from kvrelay.node.ranks.orders import Order, Stop
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.liveness import PROBE_SECONDS

log = logging.getLogger(__name__)

T = TypeVar("T")

_PATIENCE = timedelta(minutes=30)  # for the slowest rank to start, or to load its weights
_BEAT_SECONDS = 0.2
_BEAT, _DRAIN = b"beat", b"drain"  # all that the other ranks ever say to the first


class Group:
    """A node of one rank: nobody to tell, and nothing to agree on."""

    shard = Shard()

    def tensors(self, device: torch.device, backend: str) -> TensorGroup:
        return TensorGroup()

    def exchange(self, name: str, value: T) -> list[T]:
        """Every rank's value, by rank. For the start only: it waits for all."""
        return [value]

    def gather(self, data: bytes) -> list[bytes]:
        """The same for a command, of which one runs at a time."""
        return [data]

    def together(self, work: Callable[[], T]) -> T:
        """Waits for all ranks to do theirs, and fails on all if it fails on any."""
        try:
            result = work()
        except Exception as error:
            self.gather(f"on rank {self.shard.rank}, {error}".encode(errors="replace"))
            raise
        if failure := next(filter(None, self.gather(b"")), None):
            raise StartupError(failure.decode())
        return result

    def minimum(self, table: np.ndarray) -> np.ndarray:
        return table

    def tell(self, order: Order) -> None:
        pass

    def all_answer(self) -> bool:
        return True


class ManyRanks(Group):
    """Orders go over plain sockets, so that a step costs no collective but the model's, and a death shows at once."""

    def __init__(self, shard: Shard, meeting: Meeting, own_host: str, on_death: Callable[[str], None]) -> None:
        self.shard, self._stopping = shard, False
        self._last_beats = dict.fromkeys(range(1, shard.ranks), 0.0)
        for library in ("GLOO", "NCCL"):  # or they would pick an interface by themselves
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", interface_with(own_host))
        if shard.rank == 0:
            log.info("waiting for %d ranks to meet at %s port %d", shard.ranks, meeting.host, meeting.port)
        descriptor = meeting.listener.detach() if meeting.listener else None
        try:
            self._store = distributed.TCPStore(  # type: ignore[attr-defined]
                meeting.host, meeting.port, None, shard.rank == 0, _PATIENCE, master_listen_fd=descriptor
            )
            self._lines = self._accept(meeting.host) if shard.rank == 0 else {0: self._dial(meeting.host)}
            threading.Thread(target=self._watch, args=(on_death,), name="lifeline", daemon=True).start()
            distributed.init_process_group("gloo", None, _PATIENCE, shard.ranks, shard.rank, self._store)
            self._commands = distributed.new_group(timeout=_PATIENCE)
        except (RuntimeError, OSError, EOFError) as error:
            raise StartupError(f"the ranks did not meet at {meeting.host} port {meeting.port}: {error}") from error

    def tensors(self, device: torch.device, backend: str) -> TensorGroup:
        """A group of its own, as the model's collectives and the step loop's run on different threads."""
        if backend == "auto":
            backend = "nccl" if device.type == "cuda" else "gloo"
        if backend == "nccl":
            card = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
            if len(set(self.exchange("card", card))) < self.shard.ranks:
                raise StartupError("NCCL needs a GPU for each rank; to share one, or for a CPU, use --tp-backend gloo")
        return TensorGroup(self.shard, distributed.new_group(backend=backend))

    def exchange(self, name: str, value: T) -> list[T]:
        self._store.set(f"{name}/{self.shard.rank}", msgspec.msgpack.encode(value))  # type: ignore[arg-type]
        everyone = (self._store.get(f"{name}/{rank}") for rank in range(self.shard.ranks))
        return [msgspec.msgpack.decode(data, type=type(value)) for data in everyone]

    def gather(self, data: bytes) -> list[bytes]:
        sizes = torch.zeros(self.shard.ranks, dtype=torch.int64)
        sizes[self.shard.rank] = len(data)
        distributed.all_reduce(sizes, group=self._commands)
        everyone = [bytearray(data if rank == self.shard.rank else size) for rank, size in enumerate(sizes.tolist())]
        for rank, each in enumerate(everyone):
            if each:
                distributed.broadcast(torch.frombuffer(each, dtype=torch.uint8), rank, self._commands)
        return [*map(bytes, everyone)]

    def minimum(self, table: np.ndarray) -> np.ndarray:
        distributed.all_reduce(torch.from_numpy(table), distributed.ReduceOp.MIN)
        return table

    def tell(self, order: Order) -> None:
        self._stopping = isinstance(order, Stop)
        data = orders.encode(order)
        for line in self._lines.values():
            line.send_bytes(data)
        if self._stopping:
            for line in self._lines.values():
                hang_up = select.poll()
                hang_up.register(line, select.POLLRDHUP)
                hang_up.poll(5000)  # if we went first, that would look like a death

    def all_answer(self) -> bool:
        """On the first rank: whether none of the others is frozen or cut off."""
        return time.monotonic() - min(self._last_beats.values()) < PROBE_SECONDS

    def hear(self) -> Iterator[Order]:
        """On the other ranks. A signal there asks the first rank to drain the whole node."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: self._lines[0].send_bytes(_DRAIN))
        threading.Thread(target=self._beat, name="beat", daemon=True).start()
        while not isinstance(order := orders.decode(self._lines[0].recv_bytes()), Stop):
            yield order

    def _accept(self, host: str) -> dict[int, Connection]:
        with bind(host, 0) as listener:
            listener.settimeout(_PATIENCE.total_seconds())
            self._store.set("orders", f"{listener.getsockname()[1]} {self.shard.ranks}")
            lines = [_line(listener.accept()[0]) for _ in range(1, self.shard.ranks)]
        by_rank = {int(line.recv_bytes(16)): line for line in lines}
        if len(by_rank) < len(lines):
            raise StartupError("two hosts have the same --node-rank")
        return by_rank

    def _dial(self, host: str) -> Connection:
        port, ranks = map(int, self._store.get("orders").split())
        if ranks != self.shard.ranks:
            raise StartupError(f"--tp is {self.shard.ranks} here, but {ranks} on host 0")
        line = _line(socket.create_connection((host, port)))
        line.send_bytes(b"%d" % self.shard.rank)
        return line

    def _beat(self) -> None:
        with suppress(OSError):  # the lifeline tells of it
            while True:
                self._lines[0].send_bytes(_BEAT)
                time.sleep(_BEAT_SECONDS)

    def _watch(self, on_death: Callable[[str], None]) -> None:
        """On a thread, as the others may be stuck in a collective that a dead rank will never join."""
        ranks, poller = {line.fileno(): rank for rank, line in self._lines.items()}, select.poll()
        for descriptor in ranks:
            poller.register(descriptor, select.POLLRDHUP | (select.POLLIN if self.shard.rank == 0 else 0))
        while (event := poller.poll()[0])[1] == select.POLLIN:
            self._last_beats[ranks[event[0]]] = time.monotonic()
            if self._lines[ranks[event[0]]].recv_bytes(16) == _DRAIN:
                os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.3)  # a rank on this host has its cause told by the process that started it
        if not self._stopping:
            on_death(f"rank {ranks[event[0]]} has gone")


def _line(connected: socket.socket) -> Connection:
    """Only for its framing of bytes: nothing is pickled. A host that vanishes breaks it within five seconds."""
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    keep_alive(connected, seconds=5)
    return Connection(connected.detach())
