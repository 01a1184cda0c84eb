"""Storage in Mooncake Store: memory that the ranks of a cluster pool, and a master that knows where each page is.

The library runs in a child process (`mooncake_client.py`), which is called with timeouts and restarted if it ends.
"""

import mmap
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import numpy as np
from msgspec import json

from kvrelay.net.ports import MOONCAKE_TRANSPORT_VARIABLES, resolve, split_address
from kvrelay.protocol.errors import OperatorError, StartupError
from kvrelay.protocol.pages import Tier
from kvrelay.settings import GIB, NodeSettings
from kvrelay.storage import mooncake_client
from kvrelay.storage.base import HEADER_BYTES, ErrorLog, PageBytes, PageHeaders
from kvrelay.storage.mooncake_client import UNREACHABLE, ClientConfig, StoreCall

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

_BATCH_BYTES, _BATCH_PAGES = 2**25, 256  # of a call with values. The library queues 1024 for one peer over TCP.
_BATCH_KEYS = 1024  # of a call without: it fits a socket's buffer, so a frozen client cannot block the sender
_SLAB_BYTES = 2**24  # the smallest share of memory that a client can contribute
_CONNECT_SECONDS = 3.0
_FULL, _TOO_LARGE, _ABSENT = -200, -600, (-703, -704)  # The library's codes. A value that is being written is absent.
_NICS = Path("/sys/class/infiniband")


class ClientChannel:
    """One thread's channel to the client process: one call at a time, with a timeout, and shared memory for values."""

    def __init__(self, config: ClientConfig) -> None:
        self.buffer = os.memfd_create("kvrelay-store")
        os.ftruncate(self.buffer, config.slots * config.value_bytes)
        self.slots = np.frombuffer(mmap.mmap(self.buffer, 0), np.uint8).reshape(config.slots, -1)
        self._lock = threading.Lock()

    def attach(self, pipe: Connection, process: subprocess.Popen[str]) -> None:
        with self._lock:
            self._pipe, self._process = pipe, process
            self._is_pending, self._asked_at = True, float("inf")  # its first message says that it has connected

    def await_idle(self, seconds: float = 0.0) -> None:
        """Raises `OSError` while an earlier call is unanswered. Until then the slots belong to the client."""
        with self._lock:
            self._collect(seconds)

    def call(self, call: StoreCall) -> list[int]:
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


def open_channels(config: ClientConfig, count: int) -> list[ClientChannel]:
    """Starts the client process, which is restarted whenever it ends, and returns `count` channels to it."""
    channels = [ClientChannel(config) for _ in range(count)]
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


def _supervise_client(process: subprocess.Popen[str], config: ClientConfig, channels: list[ClientChannel]) -> None:
    while True:
        process.wait()
        time.sleep(_RESTART_SECONDS)
        with suppress(OSError):
            process = _start_client(config, channels)


def _start_client(config: ClientConfig, channels: list[ClientChannel]) -> subprocess.Popen[str]:
    pipes = [Pipe() for _ in channels]
    descriptors = [(theirs.fileno(), channel.buffer) for channel, (_, theirs) in zip(channels, pipes, strict=True)]
    # The node sets these for its own transfers, and they would override `config`.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(MOONCAKE_TRANSPORT_VARIABLES)}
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


class MooncakeStore:
    tier: Tier = "EXTERNAL"

    def __init__(self, settings: NodeSettings, model: str, identity: bytes, page_bytes: int, host: str) -> None:
        self._model = model
        self._page_bytes, self._config = page_bytes, _client_config(settings, HEADER_BYTES + page_bytes, host)
        self.set_identity(identity)
        self._errors = ErrorLog(f"--mooncake-store {self._config.master}")
        self._reading, self._writing = open_channels(self._config, 2)
        self._clear_is_pending = False
        with self._logging_errors():
            self._reading.await_idle(_CONNECT_SECONDS)
            self._writing.await_idle(_CONNECT_SECONDS)

    def count(self, digests: list[bytes]) -> int:
        return sum(takewhile(bool, self.contains(digests)))

    def contains(self, digests: list[bytes]) -> list[bool]:
        with self._logging_errors():
            if not self._clear_is_pending:
                return [key is not None for key in self._find(self._reading, digests)]
        return [False] * len(digests)

    def get(self, digests: list[bytes], into: list[PageBytes]) -> int:
        found = 0
        with self._logging_errors():
            stored = [] if self._clear_is_pending else self._find(self._reading, digests)
            keys = [key or self._key(digest) for key, digest in zip(stored, digests, strict=False)]
            while found < len(keys) and not self._clear_is_pending:
                codes = self._reading.call(StoreCall("get", keys[found : found + self._config.slots]))
                for code, slot in zip(codes, self._reading.slots, strict=False):
                    if not self._accept_page(digests[found], keys[found], code, slot, into[found]):
                        return found
                    found += 1
            self._look_up(self._reading, keys[:found])
        return found

    def put(self, digests: list[bytes], pages: list[PageBytes]) -> int:
        channel, stored = self._writing, []
        with self._logging_errors():
            self._run_pending_clear()
            stored = self._find(channel, digests)
            missing = [at for at, key in enumerate(stored) if not key]
            for start in range(0, len(missing), len(channel.slots)):
                batch = missing[start : start + len(channel.slots)]
                for at, slot in zip(batch, channel.slots, strict=False):
                    slot[:HEADER_BYTES] = np.frombuffer(self._headers.of(digests[at], pages[at]), np.uint8)
                    slot[HEADER_BYTES:] = pages[at].reshape(-1)
                codes = channel.call(StoreCall("put", keys := [self._key(digests[at]) for at in batch]))
                for at, key, code in zip(batch, keys, codes, strict=True):
                    stored[at] = None if code else key
                if _FULL in codes:  # it evicts in the background
                    self._errors.warn("is full", "of pages that were used in the last seconds")
                    break
                _check(codes)
            stored = self._find(channel, digests)
        return _count_leading(stored)

    def clear(self) -> bool:
        """Removes the model's pages. If the store is down, they count as gone until a later `put` removes them."""
        self._clear_is_pending = True
        with self._logging_errors():
            self._run_pending_clear()
        return not self._clear_is_pending

    def set_identity(self, identity: bytes) -> None:
        self._headers = PageHeaders(identity, self._page_bytes)

    def take_evicted(self) -> list[bytes]:
        return self._errors.take_lost()

    def _run_pending_clear(self) -> None:
        if self._clear_is_pending:
            ours_or_unnamed = f"^kvrelay/({self._model}/)?[0-9a-f]{{16}}/[0-9a-f]{{64}}$"
            _check(self._writing.call(StoreCall("remove_matching", [ours_or_unnamed])))
            self._clear_is_pending = False

    def _find(self, channel: ClientChannel, digests: list[bytes]) -> list[str | None]:
        """The key of each page that is stored, else None. Stored pages may also have keys that name no model.

        A prefix is evicted from its end, so those keys are tried only if the first missing page has one.
        """
        keys = self._look_up(channel, [*map(self._key, digests)])
        unnamed = [
            f"kvrelay/{self._headers.namespace}/{d.hex()}" for d, key in zip(digests, keys, strict=True) if not key
        ]
        if not any(self._look_up(channel, unnamed[:1])):
            return keys
        others = iter(self._look_up(channel, unnamed))
        return [key or next(others) for key in keys]

    def _look_up(self, channel: ClientChannel, keys: list[str]) -> list[str | None]:
        """Each key that is stored, else None. A lookup counts as a use, so the first keys are looked up last."""
        codes: list[int] = []
        for start in reversed(range(0, len(keys), _BATCH_KEYS)):
            codes[:0] = _check(channel.call(StoreCall("use", keys[start : start + _BATCH_KEYS])))
        return [key if code == 1 else None for key, code in zip(keys, codes, strict=True)]

    def _accept_page(self, digest: bytes, key: str, code: int, slot: PageBytes, page: PageBytes) -> bool:
        """Copies a value from its slot and checks it. A damaged one is removed from the store."""
        if code == len(slot):
            page.reshape(-1)[:] = slot[
                HEADER_BYTES:
            ]  # the copy is checked: a read that failed may still land in a slot
            if slot[:HEADER_BYTES].tobytes() == self._headers.of(digest, page):
                return True
        if code not in (*_ABSENT, _TOO_LARGE):
            _check([code])
        self._errors.note_lost(digest)
        if code not in _ABSENT:
            self._errors.warn("has a damaged or foreign page", digest.hex())
            self._reading.call(StoreCall("remove", [key]))  # so that it is written again
        return False

    def _key(self, digest: bytes) -> str:
        return f"kvrelay/{self._model}/{self._headers.namespace}/{digest.hex()}"

    @contextmanager
    def _logging_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._errors.warn("is not available", error)


def _count_leading(keys: list[str | None]) -> int:
    return sum(takewhile(bool, map(bool, keys)))


def _check(codes: list[int]) -> list[int]:
    for code in codes:
        if code < 0:
            raise OSError("its master does not answer" if code == UNREACHABLE else f"Mooncake's error {code}")
    return codes


def _client_config(settings: NodeSettings, value_bytes: int, host: str) -> ClientConfig:
    try:
        master, port = split_address(settings.mooncake_store or "")
    except OperatorError as error:
        raise StartupError(f"--mooncake-store {error}") from error
    share = int(settings.mooncake_store_gib * GIB) // _SLAB_BYTES * _SLAB_BYTES
    if settings.mooncake_store_gib and not share:
        raise StartupError(f"--mooncake-store-gib must be 0 or at least {_SLAB_BYTES / GIB}")
    rdma = settings.transfer_protocol == "rdma" or (not settings.transfer_protocol and settings.ib_device is not None)
    return ClientConfig(
        master=f"{_bracketed(master)}:{port}",
        host=_bracketed(resolve(host)),
        protocol="rdma" if rdma else "tcp",
        adapters=",".join(_nics(settings.ib_device)) if rdma else "",
        share_bytes=share,
        value_bytes=value_bytes,
        slots=max(1, min(_BATCH_PAGES, _BATCH_BYTES // value_bytes)),
    )


def _nics(ib_device: str | None) -> list[str]:
    """All RDMA NICs that `--ib-device` names, for whichever GPU, as the store's pages are in host memory."""
    present = sorted(nic.name for nic in _NICS.glob("*"))
    wanted = sorted({entry.rpartition("=")[2].strip() for entry in ib_device.split(",")}) if ib_device else present
    if not wanted or not set(wanted) <= set(present):
        raise StartupError(f"--mooncake-store lacks RDMA adapters: see --ib-device; this host has {present or 'none'}")
    return wanted


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host
