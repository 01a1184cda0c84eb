"""One prefill rank's writes: off the step loop, on one thread per peer, so that a stalled peer delays no other."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from torch import Tensor

from kvrelay.faults import NO_FAULTS, Faults
from kvrelay.protocol.directory import NodeRecord, RankAddress
from kvrelay.protocol.events import Push, Seal
from kvrelay.transfer.backend import Backend, Connection, TransferError
from kvrelay.transfer.checksum import head_checksums
from kvrelay.transfer.heads import Route, route_heads
from kvrelay.transfer.runs import Runs, byte_ranges, group_runs
from kvrelay.transfer.slot import Metadata, SlotTable
from kvrelay.transfer.status import Progress

log = logging.getLogger(__name__)


class Writers:
    def __init__(
        self,
        backend: Backend,
        ranks: tuple[RankAddress, ...],
        rank: int,
        memory: Tensor,
        slots: SlotTable,
        wake: Callable[[], None],
        faults: Faults = NO_FAULTS,
    ) -> None:
        self._backend, self._ranks, self._rank = backend, ranks, rank
        self._memory, self._slots, self._wake, self._faults = memory, slots, wake, faults
        self._by_peer: dict[str, _Writer] = {}
        self._free_slots = list(range(ranks[rank].slots[0].pages))  # of our own, to write from

    def open(self, peer: NodeRecord) -> None:
        routes = route_heads([rank.heads for rank in self._ranks], [rank.heads for rank in peer.ranks])
        ours = [route for route in routes if route.sender == self._rank]
        self._by_peer[peer.incarnation] = _Writer(self._backend, self._ranks[self._rank], peer, ours)

    def close(self, peer: str) -> None:
        """Drops the connections behind the writes that are queued. Left open, they keep a dead peer's pool alive."""
        if writer := self._by_peer.pop(peer, None):
            writer.thread.submit(writer.disconnect)

    def push(self, task: Push) -> tuple[Progress, Callable[[range], None]]:
        """Also returns what to call as bands are stored."""
        writer, progress, runs = self._by_peer[task.peer], Progress(), group_runs(task.source, task.destination)
        fails = self._faults.strikes("fail_write", task.rooms[0] if len(task.rooms) == 1 else None)

        def write(bands: range) -> None:
            writer.write_pages(runs, bands)
            if fails:
                raise TransferError("injected fault: fail_write")

        def on_bands(bands: range) -> None:
            if delay := self._faults.seconds("write_delay"):
                writer.thread.submit(_sleep_until, time.monotonic() + delay)
            writer.thread.submit(self._attempt, partial(write, bands), progress, bands.stop == len(self._memory))

        return progress, on_bands

    def seal(self, task: Seal) -> Progress:
        writer, progress = self._by_peer[task.peer], Progress()
        fails = self._faults.strikes("fail_slot", task.room)

        def fill_and_write() -> None:
            if fails:
                raise TransferError("injected fault: fail_slot")
            sums = [0] * self._slots.heads if task.summed is None else head_checksums(self._memory, task.summed)
            ours = self._free_slots.pop()  # a peer's writes are serial, so one for each peer is enough
            try:
                for head, checksum in enumerate(sums):
                    metadata = Metadata(task.room, task.token_count, task.cached_tokens, checksum)
                    self._slots.write(ours, head, metadata, task.firsts)
                writer.write_slot(ours, task.slot)
            finally:
                self._free_slots.append(ours)

        writer.thread.submit(self._attempt, fill_and_write, progress, True)
        return progress

    def _attempt(self, write: Callable[[], None], progress: Progress, is_last: bool) -> None:
        try:
            if not progress.error:
                write()
        except Exception as error:  # whatever it was, the room must hear of it
            log.warning("a write failed: %s", error, exc_info=not isinstance(error, TransferError))
            progress.may_still_land = not isinstance(error, TransferError) or error.may_still_land
            progress.error = f"a write failed: {error}"
        progress.over = is_last
        if is_last or progress.error:
            self._wake()


def _sleep_until(due: float) -> None:
    time.sleep(max(0, due - time.monotonic()))


class _Writer:
    """Writes to the ranks of one peer. Its thread ends once nothing refers to it."""

    def __init__(self, backend: Backend, source: RankAddress, peer: NodeRecord, routes: list[Route]) -> None:
        self._backend, self._source, self._peer, self._routes = backend, source, peer, routes
        self._connections: dict[int, Connection] = {}
        self._closed = False
        self.thread = ThreadPoolExecutor(1, f"write-{peer.incarnation}")
        for route in routes:
            self.thread.submit(self._connect, route.receiver)  # if this fails, the first write tries again and tells

    def write_pages(self, runs: Runs, bands: range) -> None:
        for _, receiver, source, destination in self._routes:
            ours = [region for band in bands for region in self._source.kv[band][source]]
            theirs = [region for band in bands for region in self._peer.ranks[receiver].kv[band][destination]]
            self._connect(receiver).write(byte_ranges(runs, ours, theirs))

    def write_slot(self, slot: int, peer_slot: int) -> None:
        run = np.array([(slot, peer_slot, 1)], np.int64)
        for _, receiver, source, destination in self._routes:
            theirs = self._peer.ranks[receiver].slots[destination]
            self._connect(receiver).write(byte_ranges(run, self._source.slots[source], theirs))

    def disconnect(self) -> None:
        self._closed = True
        while self._connections:
            self._connections.popitem()[1].close()

    def _connect(self, rank: int) -> Connection:
        if self._closed:
            raise TransferError(f"{self._peer.id!r} has left")
        if rank not in self._connections:
            self._connections[rank] = self._backend.connect(self._peer.ranks[rank].endpoint)
        return self._connections[rank]
