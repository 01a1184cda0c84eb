import queue
import threading

import numpy as np

from kvrelay.protocol.events import Write
from kvrelay.transfer.backend import TransferError
from kvrelay.transfer.writers import Writers
from tests.support.fakes import record


class ScriptedBackend:
    """Also serves as its own connection."""

    def __init__(self, on_connect=lambda endpoint: None):
        self.on_connect, self.writes = on_connect, []

    def connect(self, endpoint):
        self.on_connect(endpoint)
        return self

    def write(self, ranges):
        self.writes.append(ranges.tolist())


def start(backend, *peers):
    written = queue.Queue()
    writers = Writers(backend, record("prefill", "prefill").ranks[0], written.put)
    for peer in peers:
        writers.open(record(peer, "decode"))
    return writers, lambda: written.get(timeout=60)


def write(peer, slots=None):
    return Write(peer, 1, np.array([2, 3], np.int32), np.array([7, 8], np.int32), slots)


def test_the_slot_follows_the_pages_in_a_write_of_its_own():
    writers, written = start(backend := ScriptedBackend(), "decode")
    writers.submit(write("decode", slots=(1, 2)))
    assert written().kv_bytes == 2
    assert backend.writes == [[[2, 7, 2]], [[64, 128, 64]]]


def test_a_stalled_peer_holds_up_no_other():
    resumed = threading.Event()
    writers, written = start(ScriptedBackend(lambda endpoint: endpoint == b"slow" and resumed.wait(60)), "slow", "fast")
    writers.submit(write("slow"))
    writers.submit(write("fast"))
    assert written().peer == "fast"
    resumed.set()
    assert written().peer == "slow"


def test_a_failed_connection_is_told_and_tried_again():
    failures = [TransferError("no route")] * 2  # on joining, and for the first write

    def connect(_endpoint):
        if failures:
            raise failures.pop()

    writers, written = start(ScriptedBackend(connect), "decode")
    writers.submit(write("decode"))
    writers.submit(write("decode"))
    assert [written().error, written().error] == ["a write failed: no route", None]
