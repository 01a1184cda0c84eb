"""The step agreement: before each step, the replicas of a data-parallel node tell each other what theirs is like.

Each sends one short message straight to every other, which takes one hop. A collective of gloo takes several.
"""

import select
import socket
import struct
import threading
from collections.abc import Callable
from typing import NamedTuple

_GRAPH_BYTES = 124
_MESSAGE = struct.Struct(f"<I{_GRAPH_BYTES}s")

ANY_GRAPH = 2 ** (8 * _GRAPH_BYTES) - 1


class StepShape(NamedTuple):
    rows: int
    graphs: int  # bit `i` is set if the step fits CUDA graph number `i`


class StepAgreement:
    """Joins the ranks that have one TP rank. `agree` runs on the thread that launches steps."""

    def __init__(self, peers: list[socket.socket]) -> None:
        self._peers, self._is_joining, self._is_watched = peers, False, threading.Event()
        self._poller = self._new_poller()

    def agree(self, own: StepShape) -> StepShape:
        """A collective. Returns the most rows of any replica, and the graphs that all their steps fit."""
        rows, graphs = own.rows, own.graphs & ANY_GRAPH
        message = _MESSAGE.pack(rows, graphs.to_bytes(_GRAPH_BYTES))
        for peer in self._peers:
            peer.sendall(message)
        for peer in self._peers:
            if len(message := peer.recv(_MESSAGE.size, socket.MSG_WAITALL)) < _MESSAGE.size:
                raise EOFError("a replica has gone")
            their_rows, their_graphs = _MESSAGE.unpack(message)
            rows, graphs = max(rows, their_rows), graphs & int.from_bytes(their_graphs)
        self._is_joining = False
        return StepShape(rows, graphs)

    def must_join(self) -> bool:
        """For a step loop with no step in flight: whether another replica waits, so that it must launch an empty one.

        If none does, `watch` wakes the loop when one begins to.
        """
        if self._is_joining:
            return False
        self._is_joining = any(event == select.POLLIN for _, event in self._poller.poll(0))
        if not self._is_joining:
            self._is_watched.set()
        return self._is_joining

    def watch(self, wake: Callable[[], None]) -> None:
        """Starts the thread that lets an idle step loop sleep."""

        def run(poller: select.poll) -> None:
            while self._is_watched.wait():
                events = poller.poll()
                self._is_watched.clear()
                wake()
                if any(event != select.POLLIN for _, event in events):  # a replica has gone, so the node is ending
                    return

        threading.Thread(target=run, args=(self._new_poller(),), name="step-watch", daemon=True).start()

    def _new_poller(self) -> "select.poll":
        poller = select.poll()
        for peer in self._peers:
            poller.register(peer, select.POLLIN | select.POLLRDHUP)
        return poller
