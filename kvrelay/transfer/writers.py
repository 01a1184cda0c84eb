"""Carries out `Write` actions off the step loop, on one thread per peer so that a stalled peer delays no other."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from kvrelay.protocol.directory import NodeRecord, RankAddress
from kvrelay.protocol.events import Write, Written
from kvrelay.transfer.backend import Backend, Connection, TransferError
from kvrelay.transfer.runs import byte_ranges, group_runs

log = logging.getLogger(__name__)


class Writers:
    def __init__(self, backend: Backend, source: RankAddress, on_written: Callable[[Written], None]) -> None:
        self._backend, self._source, self._on_written = backend, source, on_written
        self._by_peer: dict[str, _Writer] = {}

    def open(self, peer: NodeRecord) -> None:
        self._by_peer[peer.incarnation] = _Writer(self._backend, self._source, peer)

    def submit(self, write: Write) -> None:
        """Each write is answered by one `Written`, in order for each peer."""
        writer = self._by_peer[write.peer]
        writer.thread.submit(lambda: self._on_written(writer.write(write)))

    def close(self, peer: str) -> None:
        """Drops the connection behind the writes that are queued. Left open, it would keep a dead peer's pool alive."""
        if writer := self._by_peer.pop(peer, None):
            writer.thread.submit(writer.disconnect)
            writer.thread.shutdown(wait=False)


class _Writer:
    def __init__(self, backend: Backend, source: RankAddress, peer: NodeRecord) -> None:
        self._backend, self._source, self._peer_id = backend, source, peer.id
        [self._destination] = peer.ranks
        self._connection: Connection | None = None
        self.thread = ThreadPoolExecutor(1, f"write-{peer.incarnation}")
        self.thread.submit(self._connect)  # if this fails, the first write tries again and tells

    def write(self, write: Write) -> Written:
        try:
            connection = self._connect()
            pages = byte_ranges(group_runs(write.source, write.destination), self._source.kv, self._destination.kv)
            connection.write(pages)
            if write.slots:  # a write of its own, as the ranges of one may land in any order
                run = np.array([(*write.slots, 1)], np.int64)
                connection.write(byte_ranges(run, [self._source.slots], [self._destination.slots]))
        except Exception as error:  # whatever it was, the room must hear of it
            log.warning("a write to %r failed: %s", self._peer_id, error, exc_info=not isinstance(error, TransferError))
            return Written(write.peer, write.room, 0, f"a write failed: {error}")
        return Written(write.peer, write.room, int(pages[:, 2].sum()))

    def disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()

    def _connect(self) -> Connection:
        if self._connection is None:
            self._connection = self._backend.connect(self._destination.endpoint)
        return self._connection
