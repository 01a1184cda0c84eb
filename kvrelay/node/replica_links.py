"""The links between the step loops of a data-parallel node's replicas, which step, update, drain and die together."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import cast

import msgspec
from msgspec.structs import replace

from kvrelay.node.control.replicas import ReplicaStatus
from kvrelay.node.interfaces import LaunchStep
from kvrelay.node.loop import StepLoop
from kvrelay.node.rank import RankWorker
from kvrelay.node.rank_group import HEARTBEAT_SECONDS, LAUNCHER_SECONDS, DistributedRankGroup, framed
from kvrelay.protocol.commands import Command
from kvrelay.protocol.directory import Replica
from kvrelay.protocol.events import NodeEvent, RunCommand, Stopping
from kvrelay.protocol.liveness import PROBE_SECONDS

_decode = msgspec.msgpack.Decoder(ReplicaStatus | Command).decode


class ReplicaLinks:
    """Runs a replica's step loop in step with the others. It is on the replica's first rank, and has a link to each.

    A status is sent when it changes, and again as a heartbeat.
    """

    def __init__(self, group: DistributedRankGroup, on_fatal: Callable[[str], None]) -> None:
        """A collective, before the model is loaded, so that a replica which fails to start ends the others."""
        self._links = {rank: framed(each) for rank, each in group.connect_replicas("status").items()}
        self.replica = Replica(group.name, group.parallel.dp_rank)
        self._group, self._on_fatal, self._sending = group, on_fatal, threading.Lock()
        self._sent: ReplicaStatus | None = None
        self._inbox: deque[tuple[int, ReplicaStatus | Command]] = deque()
        self._heard_at = dict.fromkeys(self._links, 0.0)  # from a replica whose ranks are all responsive
        self._wake: Callable[[], None] = lambda: None
        threading.Thread(target=self._receive, name="replica-watch", daemon=True).start()

    def attach(self, rank: RankWorker, wake: Callable[[], None]) -> None:
        assert rank.agreement is not None
        self._rank, self._agreement, self._replicas, self._wake = rank, rank.agreement, rank.reconciler.replicas, wake
        self._sent, rank.all_responsive = self._replicas.own, self._all_responsive
        self._agreement.watch(wake)
        threading.Thread(target=self._send_heartbeats, name="replica-beat", daemon=True).start()

    def run_once(self, loop: StepLoop, events: list[NodeEvent], now: float) -> float | None:
        """`StepLoop.run_once`. A replica that has drained goes on serving the others' tokens until all have."""
        wait = loop.run_once([*self._read_inbox(), *events], now)
        replicas, is_exiting = self._replicas, loop.is_draining and not loop.next_role
        if replicas.are_updating and loop.is_idle:
            replicas.note_idle()
        if is_exiting:
            replicas.own = replace(replicas.own, is_draining=True, has_drained=replicas.own.has_drained or wait is None)
        if replicas.own != self._sent:
            self._sent = replicas.own
            self._send_status()
        while replicas.relayed:
            self._send(lambda: Command(0, replicas.relayed.pop(0)))
        if self._rank.resources.is_serving and not loop.has_steps_in_flight and self._agreement.must_join():
            self._rank.run_order(LaunchStep([], []), self._on_fatal)
            wait = None if wait is None else 0  # to look for the next step at once
        if wait is None and is_exiting and not all(each.has_drained for each in replicas.others.values()):
            return HEARTBEAT_SECONDS
        return wait

    def _read_inbox(self) -> list[NodeEvent]:
        events: list[NodeEvent] = []
        while self._inbox:
            sender, message = self._inbox.popleft()
            if isinstance(message, Command):
                self._rank.execute(RunCommand(None, message))
            else:
                self._rank.reconciler.hear_replica(sender, message)
                if message.is_draining and not self._replicas.own.is_draining:
                    events.append(Stopping())
        return events

    def _all_responsive(self) -> bool:
        return self._group.all_responsive() and time.monotonic() - min(self._heard_at.values()) < PROBE_SECONDS

    def _send(self, message: Callable[[], object]) -> None:
        """The message is made under the lock, so that a heartbeat cannot follow a newer status with an older one."""
        with self._sending:
            data = msgspec.msgpack.encode(message())
            for link in self._links.values():
                with suppress(OSError):  # `_receive` reports a broken link
                    link.send_bytes(data)

    def _send_status(self) -> None:
        self._send(lambda: self._sent and replace(self._sent, is_responsive=self._group.all_responsive()))

    def _send_heartbeats(self) -> None:
        while True:
            self._send_status()
            time.sleep(HEARTBEAT_SECONDS)

    def _receive(self) -> None:
        """Ends the process if a replica dies. Other threads may be stuck in a collective that it will never join."""
        ranks: dict[Connection, int] = {link: rank for rank, link in self._links.items()}
        latest: dict[int, ReplicaStatus] = {}
        while ranks:
            for link in cast(list[Connection], wait(ranks)):
                rank = ranks[link]
                try:
                    message = _decode(link.recv_bytes())
                except (EOFError, OSError):
                    if rank in latest and latest[rank].has_drained and self._sent and self._sent.has_drained:
                        del ranks[link]
                        continue
                    self._heard_at[rank] = 0.0
                    time.sleep(LAUNCHER_SECONDS)
                    self._on_fatal(f"replica {rank} has gone")
                    return
                if message != latest.get(rank):
                    self._inbox.append((rank, message))
                    self._wake()
                if isinstance(message, ReplicaStatus):
                    latest[rank] = message
                    self._heard_at[rank] = time.monotonic() if message.is_responsive else 0.0
