"""Hands media to the processes that decode them, and remembers the last results: a chat repeats its images."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from http import HTTPStatus
from queue import LifoQueue

from msgspec.msgpack import decode, encode

from kvrelay import host
from kvrelay.net.confined import Confined
from kvrelay.protocol.errors import RequestError
from kvrelay.router.media.jobs import JOB_SECONDS, Decoded, Job

REMEMBERED_BYTES = 256 * 2**20

_MAX_PROCESSES = 8
_ENTRY_BYTES = 2**14  # the overhead of a cache entry
_WORKER_COMMAND = [sys.executable, "-P", "-m", "kvrelay.router.media.worker"]


class Decoders:
    """The worker processes that decode media, with an LRU cache of their results: a chat repeats its images.

    A process starts only when all others are busy.
    """

    def __init__(self) -> None:
        self.count = min(_MAX_PROCESSES, max(2, host.cores() // 2))
        self._threads, self._idle = ThreadPoolExecutor(self.count, "media"), LifoQueue[_WorkerProcess]()
        self.processes = [_WorkerProcess() for _ in range(self.count)]
        for process in self.processes:
            self._idle.put(process)
        self._cache: OrderedDict[bytes, Decoded] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    async def decode(self, job: Job) -> Decoded:
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._decode, job)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self.processes:
            process.end()

    def _decode(self, job: Job) -> Decoded:
        key = sha256(message := encode(job)).digest()
        if not (decoded := self._cache.get(key)):
            process = self._idle.get()
            try:
                decoded = process.answer(message)
            finally:
                self._idle.put(process)
        if not decoded.error:
            self._store(key, decoded)
        return decoded

    def _store(self, key: bytes, decoded: Decoded) -> None:
        with self._lock:
            if self._cache.pop(key, None) is None:
                self._bytes += decoded.size + _ENTRY_BYTES
            self._cache[key] = decoded
            while self._bytes > REMEMBERED_BYTES:
                self._bytes -= self._cache.popitem(last=False)[1].size + _ENTRY_BYTES


class _WorkerProcess:
    child: Confined | None = None

    def answer(self, message: bytes) -> Decoded:
        child = self.child if self.child and self.child.poll() is None else self._start()
        if reply := child.ask(message, 2 * JOB_SECONDS):  # its own alarm fires first, unless it is frozen
            return decode(reply, type=Decoded)
        is_late = child.returncode == -signal.SIGALRM
        return Decoded(error=f"takes over {JOB_SECONDS} s to decode" if is_late else "has crashed its decoder")

    def end(self) -> None:
        if self.child:
            self.child.kill()
            self.child.wait()

    def _start(self) -> Confined:
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # each thread's buffers count against its memory
        try:  # codecs print a lot about a damaged file, which does not belong in our log
            self.child = Confined(_WORKER_COMMAND, stderr=subprocess.DEVNULL, env=environment)
        except OSError as error:
            raise RequestError(
                f"no process can be started to decode media: {error}", HTTPStatus.SERVICE_UNAVAILABLE
            ) from error
        return self.child
