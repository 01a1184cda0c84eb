"""Tracks the nodes that this one can pair with, and reports when they join, leave or exit."""

import logging
from collections import Counter
from collections.abc import Callable

from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.events import NodeEvent, PeerForgotten, PeerJoined, PeerLeft

log = logging.getLogger(__name__)

EXIT_CHECK_SECONDS = 0.5
FORGET_SECONDS = 600  # after a peer has left the directory: a host that has vanished never gives proof of an exit


class PeerTracker:
    """Turns the directory, and the transfer backend's proof of exits, into `Peer*` events for the role."""

    def __init__(self, own: NodeRecord, has_exited: Callable[[bytes], bool], post: Callable[[NodeEvent], None]) -> None:
        self._own, self._has_exited, self._post = own, has_exited, post
        self._listed: dict[str, NodeRecord] = {}  # the directory as last seen
        self._watched: dict[str, NodeRecord] = {}  # peers that have not exited, whether listed or not
        self._absent: Counter[str] = Counter()  # for how many checks in a row each peer was not listed

    def update(self, nodes: dict[str, NodeRecord]) -> None:
        """Takes the whole directory, by incarnation, after each change."""
        for incarnation in self._watched:
            if incarnation in self._listed and incarnation not in nodes:
                self._post(PeerLeft(incarnation, exited=False))
        for record in nodes.values():
            if record.incarnation in self._listed or not self._own.pairs_with(record):
                continue
            try:
                if incompatibility := self._own.incompatibility(record):
                    log.warning("will not pair with %r: %s", record.id, incompatibility)
                elif not self._exited(record):
                    self._watched[record.incarnation] = record
                    self._post(PeerJoined(record))
            except Exception as error:  # a malformed endpoint may raise anything, and must exclude only that peer
                log.warning("will not pair with %r: %r", record.id, error)
        self._listed = nodes

    def check_exits(self) -> None:
        """Asks the backend which peers have exited. To be called every `EXIT_CHECK_SECONDS`."""
        self._absent = Counter({peer: self._absent[peer] + 1 for peer in self._watched if peer not in self._listed})
        for peer, record in list(self._watched.items()):
            if exited := self._exited(record):
                log.info("%r has exited, or its address is wrong: %s", record.id, record.address)
                self._post(PeerLeft(peer, exited=True))
            if exited or self._absent[peer] * EXIT_CHECK_SECONDS >= FORGET_SECONDS:
                del self._watched[peer]
                self._post(PeerForgotten(peer))

    def _exited(self, record: NodeRecord) -> bool:
        # No short circuit: the proof for each rank builds up over several calls.
        answers = [self._has_exited(rank.endpoint) for rank in record.ranks]
        return all(answers)
