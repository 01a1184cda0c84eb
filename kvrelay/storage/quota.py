"""Keeps a folder of pages within its size, together with all other processes that use it.

A file's modification time is its last use. A ledger has the folder's totals, and is locked while files are given room
or evicted. It is charged before a file is made and credited after one is gone, so a crash only makes it too high, and
every survey sets it right.
"""

import fcntl
import heapq
import os
import re
import struct
import time
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvrelay.storage.owners import forget_owners

MOST_FILES = 2**20  # bounds the time of a scan
OURS = re.compile(r"(?P<family>[0-9a-f]{16})-(?P<digest>[0-9a-f]{64})\.kvpage(\.[0-9a-f]{16}\.part)?")

_TOTALS = struct.Struct("<QQQ")  # bytes, files, and a check of both
_CHECK = 0x6B7672656C617921
_BLOCK_BYTES = 4096
_MAX_EVICTION_CANDIDATES = 2**16  # remembered from a scan
_LOCK_SECONDS = 2.0


def on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


def private(path: str, flags: int) -> int:
    """An opener that follows no symlink, does not block on a FIFO, and creates files that only their owner can read."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def our_files(folder: Path) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        yield from (entry for entry in entries if OURS.fullmatch(entry.name) and entry.is_file(follow_symlinks=False))


class Quota:
    """Keeps a folder within its size by LRU eviction, together with all other processes that use it.

    A file's modification time is its last use. A ledger file has the folder's totals, and is locked while space is
    reserved or files are evicted. It is charged before a file is made and credited after one is gone, so a crash only
    makes it too high, and every scan corrects it.

    For one thread. All other methods are called inside `locked`.
    """

    def __init__(self, folder: Path, limit: int, evicted: Callable[[str], None]) -> None:
        self._folder, self._limit, self._evicted = folder, limit, evicted
        self._bytes = self._files = self._ledger = 0
        self._has_scanned = False  # after a loss of power, the ledger may be too low
        self._oldest: list[tuple[int, str]] = []  # last use and name; the next to go is last

    @contextmanager
    def locked(self) -> Iterator[None]:
        self._ledger = private(str(self._folder / "ledger"), os.O_RDWR | os.O_CREAT)
        try:
            _lock(self._ledger)
            totals = os.pread(self._ledger, _TOTALS.size, 0).ljust(_TOTALS.size, b"\0")
            self._bytes, self._files, check = _TOTALS.unpack(totals)
            if not self._has_scanned or check != self._bytes ^ self._files ^ _CHECK:
                self.survey()
            yield
        finally:
            os.close(self._ledger)

    def grant(self, files: int, size: int, protected: Container[str]) -> int:
        """Reserves space for new files, and returns for how many. They must have their size before the lock ends."""
        size = on_disk(size)

        def room() -> int:
            return min(files, (self._limit - self._bytes) // size, MOST_FILES - self._files)

        self._evict_until(lambda: room() == files, protected)
        granted = max(0, room())
        self._add_to_ledger(granted * size, granted)
        return granted

    def shed(self, size: int, protected: Container[str]) -> None:
        """Evicts `size` bytes, for a disk that fills up before the folder reaches its limit."""
        self.survey()
        goal = self._bytes - size
        self._evict_until(lambda: self._bytes <= goal, protected)

    def survey(self) -> None:
        """Recounts the folder into the ledger, and lists its least recently used files."""
        self._bytes = self._files = 0
        self._oldest = heapq.nsmallest(_MAX_EVICTION_CANDIDATES, self._count_files(namespaces := set[str]()))[::-1]
        forget_owners(self._folder, namespaces)
        self._add_to_ledger(0, 0)
        self._has_scanned = True

    def _count_files(self, namespaces: set[str]) -> Iterator[tuple[int, str]]:
        for entry in our_files(self._folder):
            namespaces.add(entry.name[:16])
            with suppress(FileNotFoundError):
                status = entry.stat(follow_symlinks=False)
                self._bytes, self._files = self._bytes + on_disk(status.st_size), self._files + 1
                yield status.st_mtime_ns, entry.name

    def _evict_until(self, enough: Callable[[], bool], protected: Container[str]) -> None:
        files_at_scan = None
        while not enough():
            if self._oldest:
                used, name = self._oldest.pop()
                if name not in protected:
                    self._evict(name, used)
            elif files_at_scan == self._files:
                return  # nothing that the last scan found could be evicted
            else:
                self.survey()
                files_at_scan = self._files

    def _evict(self, name: str, used: int) -> None:
        with suppress(FileNotFoundError):
            status = os.lstat(path := f"{self._folder}/{name}")
            if status.st_mtime_ns == used:  # otherwise it has been used since the scan
                os.unlink(path)
                self._evicted(name)
                self._add_to_ledger(-on_disk(status.st_size), -1)

    def _add_to_ledger(self, size: int, files: int) -> None:
        self._bytes, self._files = max(0, self._bytes + size), max(0, self._files + files)
        os.pwrite(self._ledger, _TOTALS.pack(self._bytes, self._files, self._bytes ^ self._files ^ _CHECK), 0)


def _lock(descriptor: int) -> None:
    deadline = time.monotonic() + _LOCK_SECONDS  # its holder may be frozen
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.002)
    raise TimeoutError("another process keeps its ledger locked")
