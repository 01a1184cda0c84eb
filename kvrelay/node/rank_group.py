"""The ranks of one node: their rendezvous, their collectives, and the check that all have the same model."""

import logging
import math
import os
import secrets
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
import torch
from torch import distributed

from kvrelay.checkpoint.config import Shard
from kvrelay.checkpoint.draft_heads import MTPConfig
from kvrelay.checkpoint.files import hash_files, tokenizer_digest
from kvrelay.checkpoint.parallel_config import Axis, ParallelConfig
from kvrelay.checkpoint.saved_model import Checkpoint
from kvrelay.engine.expert_parallel.agreement import StepAgreement
from kvrelay.engine.layers.parallel import ParallelGroups, TensorParallelGroup
from kvrelay.engine.sizing import EngineSizes
from kvrelay.engine.weights.kv_scales import ScaleEntry
from kvrelay.engine.weights.loaded import LoadedWeights
from kvrelay.net.ports import Rendezvous, bind, interface_with, keep_alive
from kvrelay.node.interfaces import RankOrder, StopRanks, decode_order, encode_order
from kvrelay.protocol.desired_state import WeightsVersion
from kvrelay.protocol.directory import Fingerprint
from kvrelay.protocol.errors import OperatorError, StartupError
from kvrelay.protocol.liveness import PROBE_SECONDS

log = logging.getLogger(__name__)

T = TypeVar("T")

_TIMEOUT = timedelta(minutes=30)  # for the slowest rank to start, or to load its weights
HEARTBEAT_SECONDS = 0.2
LAUNCHER_SECONDS = 0.3  # for which a rank that notices a death lets the launcher report its real cause first
_HEARTBEAT, _DRAIN = b"beat", b"drain"  # the only messages from the other ranks to rank 0

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")  # identifies the host, also from within a container


class RankGroup:
    """The collectives among the ranks of one replica, which are all of a node's unless it is data-parallel.

    This base class is a node of one rank, for which they are trivial.
    """

    parallel = ParallelConfig()

    @property
    def rank(self) -> int:
        return self.parallel.replica_rank

    @property
    def size(self) -> int:
        return self.parallel.replica_size

    @property
    def shard(self) -> Shard:
        return self.parallel.shard

    @property
    def whole_node(self) -> "RankGroup":
        """The ranks of all replicas, for `all_gather` and `run_on_all`."""
        return self

    def new_model_groups(self, device: torch.device, backend: str) -> ParallelGroups:
        """The process groups for the model's own collectives."""
        return ParallelGroups()

    def exchange_at_startup(self, name: str, value: T) -> list[T]:
        """The value of every rank of the whole node, by rank. It waits for all, and each `name` can be used once."""
        return [value]

    def all_gather(self, data: bytes) -> list[bytes]:
        """Every rank's bytes, by rank. For admin commands, of which one runs at a time."""
        return [data]

    def run_on_all(self, work: Callable[[], T]) -> T:
        """Runs `work` on each rank and waits for all. If it fails on any rank, it raises on all."""
        try:
            result = work()
        except Exception as error:
            self.all_gather(f"on {self.parallel.rank_name()}, {error}".encode(errors="replace"))
            raise
        if failure := next(filter(None, self.all_gather(b"")), None):
            raise OperatorError(failure.decode())
        return result

    def all_reduce_min(self, table: np.ndarray) -> np.ndarray:
        return table

    def send_order(self, order: RankOrder) -> None:
        """On rank 0: sends an order to the other ranks."""

    def all_responsive(self) -> bool:
        """On rank 0: whether no other rank is frozen or cut off."""
        return True


class DistributedRankGroup(RankGroup):
    """A node of several ranks, on `torch.distributed`.

    Orders go over plain sockets, so a step costs no collective but the model's, and a dead rank is noticed at once.
    """

    def __init__(
        self, parallel: ParallelConfig, rendezvous: Rendezvous, own_host: str, on_fatal: Callable[[str], None]
    ) -> None:
        self.parallel, self._own_host, self._stopping = parallel, own_host, False
        self._last_heartbeats = dict.fromkeys(range(1, self.size), 0.0)
        for library in ("GLOO", "NCCL"):  # or they would pick an interface by themselves
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", interface_with(own_host))
        if is_first := parallel.rank == 0:
            log.info("waiting for %d ranks to meet at %s port %d", parallel.size, rendezvous.host, rendezvous.port)
        descriptor = rendezvous.listener.detach() if rendezvous.listener else None
        try:
            self._store = distributed.TCPStore(  # type: ignore[attr-defined]
                rendezvous.host, rendezvous.port, None, is_first, _TIMEOUT, master_listen_fd=descriptor
            )
            self._check_layout()
            self._check_ranks_are_distinct()
            self._connections = (
                {0: self._dial()} if self.rank else self._accept(rendezvous.host if is_first else own_host)
            )
            threading.Thread(target=self._watch, args=(on_fatal,), name="rank-watch", daemon=True).start()
            distributed.init_process_group("gloo", None, _TIMEOUT, parallel.size, parallel.rank, self._store)
            self._loop_group, self._command_group = (self._new_group("gloo", "pp", "tp") for _ in range(2))
            self.name = self.exchange_at_startup("name", secrets.token_hex(8))[0]  # of this start of the node
        except (RuntimeError, OSError, EOFError) as error:
            raise StartupError(
                f"the ranks did not meet at {rendezvous.host} port {rendezvous.port}: {error}"
            ) from error

    @property
    def whole_node(self) -> RankGroup:
        return _WholeNode(self.parallel) if self.parallel.dp > 1 else self

    def new_model_groups(self, device: torch.device, backend: str) -> ParallelGroups:
        """Process groups of their own, as the model's collectives and the step loop's run on different threads."""
        if backend == "auto":
            backend = "nccl" if device.type == "cuda" else "gloo"
        if backend == "nccl":
            card = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
            if len(set(self.exchange_at_startup("card", card))) < self.parallel.size:
                raise StartupError("NCCL needs a GPU for each rank; to share one, or for a CPU, use --tp-backend gloo")

        def along(axis: Axis) -> distributed.ProcessGroup | None:
            return self._new_group(backend, axis) if getattr(self.parallel, axis) > 1 else None

        groups = ParallelGroups(
            TensorParallelGroup(self.shard, along("tp")),
            pipeline=along("pp"),
            data=along("dp"),
            gather_from_stages=self.all_gather if self.parallel.pp > 1 else None,
        )
        if not groups.data:
            return groups
        experts = self._new_group(backend, "dp", "tp") if self.parallel.tp > 1 else groups.data
        return replace(groups, experts=experts, agreement=StepAgreement([*self.connect_replicas("steps").values()]))

    def connect_replicas(self, name: str) -> dict[int, socket.socket]:
        """A connection to this rank's like in each other replica, by DP rank. All of those must call it together."""
        own, key, connections = self.parallel.dp_rank, f"{name}/{self.rank}", {}
        with bind(self._own_host, 0) as listener:
            listener.settimeout(_TIMEOUT.total_seconds())
            self._publish_address(f"{key}/{own}", self._own_host, listener)
            for replica in range(own):
                connections[replica] = self._connect_to(f"{key}/{replica}")
                connections[replica].sendall(own.to_bytes(4))
            for _ in range(own + 1, self.parallel.dp):
                connection = listener.accept()[0]
                connections[int.from_bytes(connection.recv(4, socket.MSG_WAITALL))] = connection
        return {replica: _tuned(connection) for replica, connection in connections.items()}

    def exchange_at_startup(self, name: str, value: T) -> list[T]:
        self._store.set(f"{name}/{self.parallel.rank}", msgspec.msgpack.encode(value))  # type: ignore[arg-type]
        everyone = (self._store.get(f"{name}/{rank}") for rank in range(self.parallel.size))
        return [msgspec.msgpack.decode(data, type=type(value)) for data in everyone]

    def all_gather(self, data: bytes) -> list[bytes]:
        return _all_gather(data, self._command_group)

    def all_reduce_min(self, table: np.ndarray) -> np.ndarray:
        distributed.all_reduce(torch.from_numpy(table), distributed.ReduceOp.MIN, self._loop_group)
        return table

    def send_order(self, order: RankOrder) -> None:
        self._stopping = isinstance(order, StopRanks)
        data = encode_order(order)
        for connection in self._connections.values():
            connection.send_bytes(data)
        if self._stopping:
            for connection in self._connections.values():
                hang_up = select.poll()
                hang_up.register(connection, select.POLLRDHUP)
                hang_up.poll(5000)  # if rank 0 exited first, the others would take it for a crash

    def all_responsive(self) -> bool:
        return time.monotonic() - min(self._last_heartbeats.values(), default=math.inf) < PROBE_SECONDS

    def receive_orders(self) -> Iterator[RankOrder]:
        """On the other ranks: yields orders until told to stop. A signal there asks rank 0 to drain the whole node."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: self._connections[0].send_bytes(_DRAIN))
        threading.Thread(target=self._send_heartbeats, name="beat", daemon=True).start()
        while not isinstance(order := decode_order(self._connections[0].recv_bytes()), StopRanks):
            yield order

    def _check_layout(self) -> None:
        if self.parallel.rank == 0:
            self._store.set("layout", str(self.parallel))
        if (first := self._store.get("layout").decode()) != str(self.parallel):
            raise StartupError(f"the flags give {self.parallel} here, but {first} on host 0")

    def _check_ranks_are_distinct(self) -> None:
        """Waits for as many ranks as the node has. If one came twice, a collective would wait for the missing one."""
        size, arrival = self.parallel.size, self._store.add("arrivals", 1)
        self._store.set(f"arrival/{arrival}", str(self.parallel.rank))
        if arrival > size or len({self._store.get(f"arrival/{each + 1}") for each in range(size)}) < size:
            raise StartupError("two hosts have the same --node-rank, or one has restarted without the others")

    def _new_group(self, backend: str, *axes: Axis) -> distributed.ProcessGroup:
        """This rank's process group along some axes. All ranks of the node must call it together."""
        group: distributed.ProcessGroup
        group, _ = distributed.new_subgroups_by_enumeration(self.parallel.groups(*axes), _TIMEOUT, backend)
        return group

    def _publish_address(self, key: str, host: str, listener: socket.socket) -> None:
        self._store.set(key, f"{host} {listener.getsockname()[1]}")

    def _connect_to(self, key: str) -> socket.socket:
        host, port = self._store.get(key).decode().split()
        return socket.create_connection((host, int(port)))

    def _accept(self, host: str) -> dict[int, Connection]:
        with bind(host, 0) as listener:
            listener.settimeout(_TIMEOUT.total_seconds())
            self._publish_address(f"orders/{self.parallel.dp_rank}", host, listener)
            connections = [framed(listener.accept()[0]) for _ in range(1, self.size)]
        return {int(connection.recv_bytes(16)): connection for connection in connections}

    def _dial(self) -> Connection:
        connection = framed(self._connect_to(f"orders/{self.parallel.dp_rank}"))
        connection.send_bytes(b"%d" % self.rank)
        return connection

    def _send_heartbeats(self) -> None:
        with suppress(OSError):  # `_watch` reports a broken connection
            while True:
                self._connections[0].send_bytes(_HEARTBEAT)
                time.sleep(HEARTBEAT_SECONDS)

    def _watch(self, on_fatal: Callable[[str], None]) -> None:
        """Receives heartbeats, and ends the process if a rank dies.

        It has its own thread, as the others may be stuck in a collective that a dead rank will never join.
        """
        ranks, poller = {connection.fileno(): rank for rank, connection in self._connections.items()}, select.poll()
        for descriptor in ranks:
            poller.register(descriptor, select.POLLRDHUP | (select.POLLIN if self.rank == 0 else 0))
        while (event := poller.poll()[0])[1] == select.POLLIN:
            self._last_heartbeats[ranks[event[0]]] = time.monotonic()
            if self._connections[ranks[event[0]]].recv_bytes(16) == _DRAIN:
                os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(LAUNCHER_SECONDS)
        if not self._stopping:
            on_fatal(f"{self.parallel.rank_name(ranks[event[0]])} has gone")


class _WholeNode(RankGroup):
    """All replicas of a data-parallel node, on the default process group, which only admin commands use."""

    def __init__(self, parallel: ParallelConfig) -> None:
        self.parallel = parallel

    @property
    def rank(self) -> int:
        return self.parallel.rank

    @property
    def size(self) -> int:
        return self.parallel.size

    def all_gather(self, data: bytes) -> list[bytes]:
        return _all_gather(data, None)


def _all_gather(data: bytes, group: distributed.ProcessGroup | None) -> list[bytes]:
    own, sizes = distributed.get_rank(group), torch.zeros(distributed.get_world_size(group), dtype=torch.int64)
    sizes[own] = len(data)
    distributed.all_reduce(sizes, group=group)
    everyone = [bytearray(data if rank == own else size) for rank, size in enumerate(sizes.tolist())]
    for rank, each in enumerate(everyone):
        if each:
            distributed.broadcast(torch.frombuffer(each, dtype=torch.uint8), group=group, group_src=rank)
    return [*map(bytes, everyone)]


def framed(connected: socket.socket) -> Connection:
    """A `Connection`, only for its framing: nothing is pickled."""
    return Connection(_tuned(connected).detach())


def _tuned(connected: socket.socket) -> socket.socket:
    """It sends at once, and breaks within five seconds if a host vanishes."""
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    keep_alive(connected, seconds=5)
    return connected


def fingerprint_of(saved: Checkpoint, draft: Checkpoint | None, sizes: EngineSizes, reach: str) -> Fingerprint:
    """The fingerprint that paired nodes must share. It includes a draft model's weights, as those never change.

    An MTP layer's weights lie in the target's files, and so are left out. Only the acceptance depends on them.
    """
    draft_weights = draft.digest() if draft and not isinstance(draft.config, MTPConfig) else None
    models = saved.config.computation(), draft and (draft.config.computation(), draft_weights)
    model = hash_files([], msgspec.json.encode(models))
    return Fingerprint(model, tokenizer_digest(saved.folder), str(sizes.precision), sizes.page_size, reach)


def weights_digest(saved: Checkpoint, group: RankGroup) -> str:
    """The checkpoint's digest. All ranks call it, and of those that see the same files, only the first reads them."""
    rank, stamps = group.rank, group.run_on_all(saved.stamps)
    views = group.all_gather(msgspec.json.encode([_BOOT_ID.read_text(), stamps]))
    reader = views.index(views[rank])
    own = group.run_on_all(saved.digest if reader == rank else str)
    return group.all_gather(own.encode())[reader].decode()


def kv_scales_digest(weights: LoadedWeights, group: RankGroup) -> str:
    """A collective. The digest of all heads' KV scales, whatever the number of ranks, or "" if all of them are 1."""
    everyone = group.all_gather(msgspec.msgpack.encode(weights.kv_scale_entries()))
    entries = {entry for each in everyone for entry in msgspec.msgpack.decode(each, type=list[ScaleEntry])}
    return hash_files([], msgspec.msgpack.encode(sorted(entries))) if entries else ""


def initial_weights(saved: Checkpoint, path: str, sizes: EngineSizes, group: RankGroup) -> WeightsVersion:
    """The version of the weights at start-up. Random weights differ by the type of device, so it goes into theirs."""
    weights = weights_digest(saved, group)
    return (
        WeightsVersion(weights, path=path)
        if saved.files
        else WeightsVersion(hash_files([], sizes.device.type.encode()))
    )


def check_ranks_match(group: RankGroup, fingerprint: Fingerprint, weights: WeightsVersion, limits: str) -> None:
    for rank, theirs in enumerate(group.exchange_at_startup("fingerprint", fingerprint)):
        if differences := fingerprint.differences(theirs):
            raise StartupError(f"ranks {group.parallel.rank} and {rank} differ: {differences}")
    if len(set(group.exchange_at_startup("weights", weights.digest))) > 1:
        raise StartupError("the ranks have different weights")
    if len(all_limits := set(group.exchange_at_startup("limits", limits))) > 1:
        raise StartupError(f"the ranks were given different limits: {' and '.join(sorted(all_limits))}")
