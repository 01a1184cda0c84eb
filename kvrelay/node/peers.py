"""Turns the directory, and the backend's proof of exits, into a role's `PeerJoined` and `PeerLeft` events."""

import logging
from collections.abc import Callable

from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.events import Event, PeerJoined, PeerLeft

log = logging.getLogger(__name__)


class Peers:
    def __init__(self, own: NodeRecord, has_exited: Callable[[bytes], bool], post: Callable[[Event], None]) -> None:
        self._own, self._has_exited, self._post = own, has_exited, post
        self._listed: dict[str, NodeRecord] = {}  # the directory as last seen
        self._watched: dict[str, NodeRecord] = {}  # peers that have not exited, whether listed or not

    def update(self, nodes: dict[str, NodeRecord]) -> None:
        for incarnation in (self._listed.keys() - nodes.keys()) & self._watched.keys():
            self._post(PeerLeft(incarnation, exited=False))
        for record in nodes.values():
            if record.incarnation in self._listed or record.role == self._own.role:
                continue
            if differences := self._own.fingerprint.differences(record.fingerprint):
                log.warning("will not pair with %r: %s", record.id, differences)
            elif not self._exited(record):
                self._watched[record.incarnation] = record
                self._post(PeerJoined(record))
        self._listed = nodes

    def check_exits(self) -> None:
        for record in list(filter(self._exited, self._watched.values())):
            log.info("%r has exited, or its address is wrong: %s", record.id, record.address)
            del self._watched[record.incarnation]
            self._post(PeerLeft(record.incarnation, exited=True))

    def _exited(self, record: NodeRecord) -> bool:
        answers = [self._has_exited(rank.endpoint) for rank in record.ranks]  # all are asked: proof takes some calls
        return all(answers)
