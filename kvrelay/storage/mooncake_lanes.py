"""Keeps a client process of Mooncake Store running, and calls it without ever waiting long."""

import mmap
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

import numpy as np
from msgspec import json

from kvrelay.net.mooncake import TRANSPORT_CHOICES
from kvrelay.protocol.errors import StartupError
from kvrelay.storage import mooncake_client
from kvrelay.storage.mooncake_client import Call, Setup

_CALL_SECONDS = 2.0
_STUCK_SECONDS = 120.0  # longer than the library's own timeouts: a new client starts with its share of the store empty
_RESTART_SECONDS = 2.0
_ENVIRONMENT = {
    "MC_RPC_TIMEOUT_MS": "3000",
    "MC_RPC_CONNECT_TIMEOUT_MS": "1000",
    "MC_TCP_PROGRESS_TIMEOUT_SEC": "3",
    "MC_TCP_STATUS_TIMEOUT_SEC": "3",
    "MC_STORE_CLIENT_SETUP_RETRIES": "1",
    "MC_STORE_CLIENT_METRIC": "0",
    "MC_STORE_RPC_CLIENT_IO_THREADS": "2",
}


class Lane:
    """One thread's channel to the client process: one call at a time, with a timeout, and shared memory for values."""

    def __init__(self, config: Setup) -> None:
        self.buffer = os.memfd_create("kvrelay-store")
        os.ftruncate(self.buffer, config.slots * config.value_bytes)
        self.slots = np.frombuffer(mmap.mmap(self.buffer, 0), np.uint8).reshape(config.slots, -1)
        self._lock = threading.Lock()

    def attach(self, pipe: Connection, process: subprocess.Popen[str]) -> None:
        with self._lock:
            self._pipe, self._process = pipe, process
            self._is_pending, self._asked_at = True, float("inf")  # its first message says that it has connected

    def await_turn(self, seconds: float = 0.0) -> None:
        """Raises `OSError` while an earlier call is unanswered. Until then the slots belong to the client."""
        with self._lock:
            self._collect(seconds)

    def call(self, call: Call) -> list[int]:
        with self._lock:
            self._collect(0.0)
            self._is_pending, self._asked_at = True, time.monotonic()
            self._pipe.send_bytes(json.encode(call))
            return self._collect(_CALL_SECONDS)

    def _collect(self, seconds: float) -> list[int]:
        if not self._is_pending:
            return []
        if not self._pipe.poll(seconds):
            if time.monotonic() - self._asked_at > _STUCK_SECONDS:
                self._process.kill()
            raise TimeoutError("no answer")
        try:
            answer = self._pipe.recv_bytes()
        except EOFError as error:
            raise ConnectionError("its client has ended") from error
        self._is_pending = False
        return json.decode(answer, type=list[int])


def open_lanes(config: Setup, count: int) -> list[Lane]:
    """Starts the client process, which is restarted whenever it ends, and returns `count` channels to it."""
    channels = [Lane(config) for _ in range(count)]
    process = _start_client(config, channels)
    assert process.stdout
    if (failure := process.stdout.readline()) != "\n":
        process.communicate()
        raise StartupError(
            f"--mooncake-store cannot load Mooncake ({failure.strip() or 'it crashed'}): pip install '.[mooncake]', "
            "and apt install --no-install-recommends libibverbs1 libnuma1 libcurl4"
        )
    threading.Thread(
        target=_supervise_client, args=(process, config, channels), name="store-client", daemon=True
    ).start()
    return channels


def _supervise_client(process: subprocess.Popen[str], config: Setup, channels: list[Lane]) -> None:
    while True:
        process.wait()
        time.sleep(_RESTART_SECONDS)
        with suppress(OSError):
            process = _start_client(config, channels)


def _start_client(config: Setup, channels: list[Lane]) -> subprocess.Popen[str]:
    pipes = [Pipe() for _ in channels]
    descriptors = [(theirs.fileno(), channel.buffer) for channel, (_, theirs) in zip(channels, pipes, strict=True)]
    # The node sets these for its own transfers, and they would override `config`.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(TRANSPORT_CHOICES)}
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", mooncake_client.__name__, json.encode([config, descriptors])],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=None if os.environ.get("KVRELAY_MOONCAKE_STORE_LOG") else subprocess.DEVNULL,  # many lines a second
        text=True,
        pass_fds=[descriptor for pair in descriptors for descriptor in pair],
        env=_ENVIRONMENT | inherited | ({"MC_USE_IPV6": "1"} if ":" in config.host else {}),
    )
    for channel, (ours, theirs) in zip(channels, pipes, strict=True):
        theirs.close()
        channel.attach(ours, process)
    return process
