"""Storage in a folder: a file for each page, which appears under its name only once it is written."""

import errno
import os
import secrets
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path

from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.events import Tier
from kvrelay.storage.base import Page
from kvrelay.storage.labels import LABEL_BYTES, Labels
from kvrelay.storage.owners import families_of_other_models, record_owner
from kvrelay.storage.quota import OURS, Quota, on_disk, our_files, private
from kvrelay.storage.troubles import Troubles

_READERS, _WRITERS = 8, 2
_THREAD_BYTES = 2**20  # less is not worth another thread
_BATCH_PAGES = 64  # for which space is reserved at once


class Folder:
    """`--disk-cache`: a file for each page, which appears under its name only once it is written."""

    tier: Tier = "DISK"

    def __init__(self, folder: str, limit: int, model: str, identity: bytes, page_bytes: int) -> None:
        self._model = model
        self.path = Path(os.path.expanduser(folder)).absolute() / "kvrelay-pages"
        self._headers, self._file_bytes = Labels(identity, page_bytes), LABEL_BYTES + page_bytes
        if limit < on_disk(self._file_bytes):
            raise StartupError(f"--disk-cache-gib has no room for one page of {on_disk(self._file_bytes)} bytes")
        self._quota, self._errors = Quota(self.path, limit, self._note_evicted), Troubles(f"--disk-cache {folder}")
        self._threads = ThreadPoolExecutor(_READERS + _WRITERS, "disk-cache")
        try:
            self._prepare()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self.path.is_dir():  # our own pages may fill it
                raise StartupError(f"cannot write to --disk-cache {folder}: {error.strerror}") from error

    def count(self, digests: list[bytes]) -> int:
        return sum(1 for _ in takewhile(os.path.isfile, map(self._file, digests)))

    def get(self, digests: list[bytes], into: list[Page]) -> int:
        now = time.time_ns()
        return self._count_successes(len(digests), _READERS, lambda at: self._read(digests[at], into[at], now - at))

    def put(self, digests: list[bytes], pages: list[Page]) -> int:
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
            protected = families_of_other_models(self.path, self._model)
            for entry in our_files(self.path):
                if entry.name[:16] not in protected:
                    Path(entry).unlink(missing_ok=True)
        except FileNotFoundError:  # the folder has vanished, and its pages with it
            return True
        except OSError as error:
            self._errors.warn("cannot be cleared", error)
            return False
        with suppress(OSError), self._quota.locked():  # the next scan corrects a ledger that stays too high
            self._quota.survey()
        return True

    def rename(self, identity: bytes) -> None:
        self._headers = Labels(identity, self._file_bytes - LABEL_BYTES)

    def take_evicted(self) -> list[bytes]:
        return self._errors.take_lost()

    def _prepare(self) -> None:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)
        with tempfile.TemporaryFile(dir=self.path) as probe:
            if os.fstat(probe.fileno()).st_uid != self.path.lstat().st_uid:
                raise PermissionError(errno.EACCES, f"{self.path.name} in it belongs to another user")
        self.path.chmod(0o700)

    def _read(self, digest: bytes, page: Page, used_at: int) -> bool:
        header, path = bytearray(LABEL_BYTES), self._file(digest)
        try:
            descriptor = private(path, os.O_RDONLY)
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
            self._errors.lose(digest)
            return False
        except OSError as error:
            self._errors.warn("cannot be read", error)
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):  # no fault of the file's
                return False
        self._errors.lose(digest)
        with suppress(OSError):
            os.unlink(path)  # so that it is written again
        return False

    def _store_or_evict(self, batch: list[tuple[bytes, Page, int]], protected: set[str]) -> bool:
        """Stores a batch. If the disk is full, it evicts as much as the batch needs and tries once more."""
        try:
            return self._store(batch, protected)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self._errors.warn("is on a full disk", error)
        batch = [(digest, page, used_at) for digest, page, used_at in batch if not self._touch(digest, used_at)]
        with self._quota.locked():
            self._quota.shed(len(batch) * on_disk(self._file_bytes), protected)
        return self._store(batch, protected)

    def _store(self, batch: list[tuple[bytes, Page, int]], protected: set[str]) -> bool:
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
                for digest, _, _ in batch[: self._quota.grant(len(batch), self._file_bytes, protected)]:
                    parts.append(f"{self._file(digest)}.{secrets.token_hex(8)}.part")
                    with open(parts[-1], "xb", buffering=0, opener=private) as part:
                        part.truncate(self._file_bytes)
                record_owner(self.path, self._headers.family, self._model)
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

    def _write(self, part: str, digest: bytes, page: Page, used_at: int) -> None:
        with open(part, "r+b", opener=private) as file:  # not synced: after a loss of power, the checksum decides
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
        if name.startswith(self._headers.family) and name.endswith(".kvpage") and (parts := OURS.fullmatch(name)):
            self._errors.lose(bytes.fromhex(parts["digest"]))

    def _name(self, digest: bytes) -> str:
        return f"{self._headers.family}-{digest.hex()}.kvpage"

    def _file(self, digest: bytes) -> str:
        return f"{self.path}/{self._name(digest)}"
