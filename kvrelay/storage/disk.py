"""The disk cache: KV pages as files in a folder that several processes can share, within a quota."""

import errno
import fcntl
import heapq
import os
import re
import secrets
import struct
import tempfile
import time
from collections.abc import Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path

from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.pages import Tier
from kvrelay.storage.base import HEADER_BYTES, ErrorLog, PageBytes, PageHeaders

MAX_FILES = 2**20  # bounds the time of a scan
PAGE_FILE = re.compile(r"(?P<family>[0-9a-f]{16})-(?P<digest>[0-9a-f]{64})\.kvpage(\.[0-9a-f]{16}\.part)?")

_OWNER_RECORD_GLOB = "[0-9a-f]" * 16 + "-" + "[0-9a-f]" * 16

_TOTALS = struct.Struct("<QQQ")  # bytes, files, and a check of both
_CHECK = 0x6B7672656C617921
_BLOCK_BYTES = 4096
_MAX_EVICTION_CANDIDATES = 2**16  # remembered from a scan
_LOCK_SECONDS = 2.0

_READERS, _WRITERS = 8, 2
_THREAD_BYTES = 2**20  # less is not worth another thread
_BATCH_PAGES = 64  # for which space is reserved at once


class DiskQuota:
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
        self._ledger = open_private(str(self._folder / "ledger"), os.O_RDWR | os.O_CREAT)
        try:
            _lock(self._ledger)
            totals = os.pread(self._ledger, _TOTALS.size, 0).ljust(_TOTALS.size, b"\0")
            self._bytes, self._files, check = _TOTALS.unpack(totals)
            if not self._has_scanned or check != self._bytes ^ self._files ^ _CHECK:
                self.scan()
            yield
        finally:
            os.close(self._ledger)

    def reserve(self, files: int, size: int, protected: Container[str]) -> int:
        """Reserves space for new files, and returns for how many. They must have their size before the lock ends."""
        size = size_on_disk(size)

        def room() -> int:
            return min(files, (self._limit - self._bytes) // size, MAX_FILES - self._files)

        self._evict_until(lambda: room() == files, protected)
        granted = max(0, room())
        self._add_to_ledger(granted * size, granted)
        return granted

    def shed(self, size: int, protected: Container[str]) -> None:
        """Evicts `size` bytes, for a disk that fills up before the folder reaches its limit."""
        self.scan()
        goal = self._bytes - size
        self._evict_until(lambda: self._bytes <= goal, protected)

    def scan(self) -> None:
        """Recounts the folder into the ledger, and lists its least recently used files."""
        self._bytes = self._files = 0
        self._oldest = heapq.nsmallest(_MAX_EVICTION_CANDIDATES, self._count_files(namespaces := set[str]()))[::-1]
        forget_owners(self._folder, namespaces)
        self._add_to_ledger(0, 0)
        self._has_scanned = True

    def _count_files(self, namespaces: set[str]) -> Iterator[tuple[int, str]]:
        for entry in page_files(self._folder):
            namespaces.add(entry.name[:16])
            with suppress(FileNotFoundError):
                status = entry.stat(follow_symlinks=False)
                self._bytes, self._files = self._bytes + size_on_disk(status.st_size), self._files + 1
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
                self.scan()
                files_at_scan = self._files

    def _evict(self, name: str, used: int) -> None:
        with suppress(FileNotFoundError):
            status = os.lstat(path := f"{self._folder}/{name}")
            if status.st_mtime_ns == used:  # otherwise it has been used since the scan
                os.unlink(path)
                self._evicted(name)
                self._add_to_ledger(-size_on_disk(status.st_size), -1)

    def _add_to_ledger(self, size: int, files: int) -> None:
        self._bytes, self._files = max(0, self._bytes + size), max(0, self._files + files)
        os.pwrite(self._ledger, _TOTALS.pack(self._bytes, self._files, self._bytes ^ self._files ^ _CHECK), 0)


class DiskStorage:
    """`--disk-cache`: a file for each page, which appears under its name only once it is written."""

    tier: Tier = "DISK"

    def __init__(self, folder: str, limit: int, model: str, identity: bytes, page_bytes: int) -> None:
        self._model = model
        self.path = Path(os.path.expanduser(folder)).absolute() / "kvrelay-pages"
        self._headers, self._file_bytes = PageHeaders(identity, page_bytes), HEADER_BYTES + page_bytes
        if limit < size_on_disk(self._file_bytes):
            raise StartupError(f"--disk-cache-gib has no room for one page of {size_on_disk(self._file_bytes)} bytes")
        self._quota, self._errors = DiskQuota(self.path, limit, self._note_evicted), ErrorLog(f"--disk-cache {folder}")
        self._threads = ThreadPoolExecutor(_READERS + _WRITERS, "disk-cache")
        try:
            self._prepare()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self.path.is_dir():  # our own pages may fill it
                raise StartupError(f"cannot write to --disk-cache {folder}: {error.strerror}") from error

    def count(self, digests: list[bytes]) -> int:
        return sum(1 for _ in takewhile(os.path.isfile, map(self._file, digests)))

    def contains(self, digests: list[bytes]) -> list[bool]:
        return [os.path.isfile(self._file(digest)) for digest in digests]

    def get(self, digests: list[bytes], into: list[PageBytes]) -> int:
        now = time.time_ns()
        return self._count_successes(len(digests), _READERS, lambda at: self._read(digests[at], into[at], now - at))

    def put(self, digests: list[bytes], pages: list[PageBytes]) -> int:
        now = time.time_ns()  # each page counts as used a nanosecond before the one that it follows
        protected = {self._name(digest) for digest in digests}
        wanted = zip(digests, pages, count(now, -1), strict=False)
        missing = [(digest, page, used_at) for digest, page, used_at in wanted if not self._touch(digest, used_at)]
        try:
            for start in range(0, len(missing), _BATCH_PAGES):
                if not self._store_or_evict(missing[start : start + _BATCH_PAGES], protected):
                    break
        except OSError as error:
            self._errors.warn("cannot be written", error)
        return self.count(digests)

    def clear(self) -> bool:
        """Removes this model's pages, and those whose model is not recorded, as they may be ours."""
        try:
            protected = namespaces_of_other_models(self.path, self._model)
            for entry in page_files(self.path):
                if entry.name[:16] not in protected:
                    Path(entry).unlink(missing_ok=True)
        except FileNotFoundError:  # the folder has vanished, and its pages with it
            return True
        except OSError as error:
            self._errors.warn("cannot be cleared", error)
            return False
        with suppress(OSError), self._quota.locked():  # the next scan corrects a ledger that stays too high
            self._quota.scan()
        return True

    def set_identity(self, identity: bytes) -> None:
        self._headers = PageHeaders(identity, self._file_bytes - HEADER_BYTES)

    def take_evicted(self) -> list[bytes]:
        return self._errors.take_lost()

    def _prepare(self) -> None:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)
        with tempfile.TemporaryFile(dir=self.path) as probe:
            if os.fstat(probe.fileno()).st_uid != self.path.lstat().st_uid:
                raise PermissionError(errno.EACCES, f"{self.path.name} in it belongs to another user")
        self.path.chmod(0o700)

    def _read(self, digest: bytes, page: PageBytes, used_at: int) -> bool:
        header, path = bytearray(HEADER_BYTES), self._file(digest)
        try:
            descriptor = open_private(path, os.O_RDONLY)
            try:
                # One more byte reveals a file that is too long.
                size = os.readv(descriptor, [header, page.data, bytearray(1)])
            finally:
                os.close(descriptor)
            if size == self._file_bytes and header == self._headers.of(digest, page):
                self._touch(digest, used_at)
                return True
            self._errors.warn("has a damaged or foreign page", path)
        except FileNotFoundError:
            self._errors.note_lost(digest)
            return False
        except OSError as error:
            self._errors.warn("cannot be read", error)
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):  # no fault of the file's
                return False
        self._errors.note_lost(digest)
        with suppress(OSError):
            os.unlink(path)  # so that it is written again
        return False

    def _store_or_evict(self, batch: list[tuple[bytes, PageBytes, int]], protected: set[str]) -> bool:
        """Stores a batch. If the disk is full, it evicts as much as the batch needs and tries once more."""
        try:
            return self._store(batch, protected)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self._errors.warn("is on a full disk", error)
        batch = [(digest, page, used_at) for digest, page, used_at in batch if not self._touch(digest, used_at)]
        with self._quota.locked():
            self._quota.shed(len(batch) * size_on_disk(self._file_bytes), protected)
        return self._store(batch, protected)

    def _store(self, batch: list[tuple[bytes, PageBytes, int]], protected: set[str]) -> bool:
        """Reserves space, writes temporary files and renames them. Returns whether the whole batch was stored."""
        if not self.path.is_dir():
            self._errors.warn("has vanished", "it is made again")
            self._prepare()
        parts: list[str] = []
        errors: list[OSError] = []

        def write(at: int) -> bool:
            try:
                self._write(parts[at], *batch[at])
            except OSError as error:
                errors.append(error)
                return False
            return True

        try:
            with self._quota.locked():
                for digest, _, _ in batch[: self._quota.reserve(len(batch), self._file_bytes, protected)]:
                    parts.append(f"{self._file(digest)}.{secrets.token_hex(8)}.part")
                    with open(parts[-1], "xb", buffering=0, opener=open_private) as part:
                        part.truncate(self._file_bytes)
                record_owner(self.path, self._headers.namespace, self._model)
            written = self._count_successes(len(parts), _WRITERS, write)
            with self._quota.locked():  # a scan could miss a file that is renamed meanwhile
                for digest, _, _ in batch[:written]:
                    os.rename(parts[0], self._file(digest))
                    del parts[0]
        finally:
            for path in parts:
                Path(path).unlink(missing_ok=True)
        if errors:
            raise errors[0]
        return written == len(batch)

    def _write(self, part: str, digest: bytes, page: PageBytes, used_at: int) -> None:
        with open(part, "r+b", opener=open_private) as file:  # not synced: after a loss of power, the checksum decides
            file.write(self._headers.of(digest, page))
            file.write(page.data)
        os.utime(part, ns=(used_at, used_at))

    def _count_successes(self, pages: int, max_threads: int, work: Callable[[int], bool]) -> int:
        """Runs `work` on the pages in order, on several threads, until it fails. Returns how many came before that."""
        numbers, failed = count(), [pages]

        def run() -> None:
            while (number := next(numbers)) < min(failed):
                if not work(number):
                    failed.append(number)

        threads = min(max_threads, pages, pages * self._file_bytes // _THREAD_BYTES)
        helpers = [self._threads.submit(run) for _ in range(threads - 1)]
        run()
        for helper in helpers:
            helper.result()
        return min(failed)

    def _touch(self, digest: bytes, used_at: int) -> bool:
        with suppress(OSError):
            os.utime(self._file(digest), ns=(used_at, used_at), follow_symlinks=False)
            return True
        return False

    def _note_evicted(self, name: str) -> None:
        if (
            name.startswith(self._headers.namespace)
            and name.endswith(".kvpage")
            and (parts := PAGE_FILE.fullmatch(name))
        ):
            self._errors.note_lost(bytes.fromhex(parts["digest"]))

    def _name(self, digest: bytes) -> str:
        return f"{self._headers.namespace}-{digest.hex()}.kvpage"

    def _file(self, digest: bytes) -> str:
        return f"{self.path}/{self._name(digest)}"


def size_on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


def open_private(path: str, flags: int) -> int:
    """An opener that follows no symlink, does not block on a FIFO, and creates files that only their owner can read."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def page_files(folder: Path) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        yield from (
            entry for entry in entries if PAGE_FILE.fullmatch(entry.name) and entry.is_file(follow_symlinks=False)
        )


def record_owner(folder: Path, namespace: str, model: str) -> None:
    """Records which model a namespace of pages belongs to, so that a flush can spare other models' pages.

    A page's name is a hash that does not show its model. The record is an empty file, `models/NAMESPACE-MODEL`.
    """
    (folder / "models").mkdir(0o700, exist_ok=True)
    os.close(os.open(folder / "models" / f"{namespace}-{model}", os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600))


def namespaces_of_other_models(folder: Path, model: str) -> set[str]:
    return {record.name[:16] for record in (folder / "models").glob(_OWNER_RECORD_GLOB) if record.name[17:] != model}


def forget_owners(folder: Path, namespaces_in_use: Container[str]) -> None:
    """Removes the records of namespaces that have no page left, as each version of the weights makes a new one."""
    for record in (folder / "models").glob(_OWNER_RECORD_GLOB):
        if record.name[:16] not in namespaces_in_use:
            record.unlink(missing_ok=True)


def _lock(descriptor: int) -> None:
    deadline = time.monotonic() + _LOCK_SECONDS  # its holder may be frozen
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.002)
    raise TimeoutError("another process keeps its ledger locked")
