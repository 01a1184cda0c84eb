"""Runs one part as several forked processes, which start, stop and fail together."""

import fcntl
import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import TextIO

from kvrelay.launch.child import die_with
from kvrelay.protocol.errors import OperatorError, StartupError

_SIGNALS = signal.SIGINT, signal.SIGTERM


class _InTurns:
    """A log stream that the workers share under a lock. A pipe would interleave their writes of over 4 KiB."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._lock = os.memfd_create("log-lock")  # unlike a semaphore, a lock on a file ends with its process

    def write(self, text: str) -> None:
        fcntl.lockf(self._lock, fcntl.LOCK_EX)
        try:
            self._stream.write(text)
            self._stream.flush()
        finally:
            fcntl.lockf(self._lock, fcntl.LOCK_UN)


def run_workers(count: int, work: Callable[[int], None], once_forked: Callable[[], None]) -> None:
    """Forks `count` workers that start, stop and fail together, and calls `work` in each with its index.

    SIGINT or SIGTERM sends SIGTERM to all of them. After that, Ctrl-C kills them.
    """
    forking, parent = multiprocessing.get_context("fork"), os.getpid()
    errors = forking.SimpleQueue()
    for handler in logging.root.handlers:
        if isinstance(handler, logging.StreamHandler):
            handler.setStream(_InTurns(handler.stream))

    def main(index: int) -> None:
        die_with(parent)
        os.setsid()  # so that Ctrl-C reaches only the parent
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        try:
            work(index)
        except OperatorError as error:
            errors.put(str(error))
            sys.exit(1)

    def stop(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        for worker in running:
            worker.terminate()

    running: list[BaseProcess] = [forking.Process(target=main, args=[n], name=f"worker {n}") for n in range(count)]
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    for worker in running:
        worker.start()
    once_forked()
    for number in _SIGNALS:
        signal.signal(number, stop)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)

    while running:
        ready = wait([worker.sentinel for worker in running])
        ended = next(worker for worker in running if worker.sentinel in ready)
        ended.join()
        running.remove(ended)
        if (code := ended.exitcode or 0) not in (0, -signal.SIGTERM):  # that signal ends one that is still starting
            for worker in running:
                worker.kill()
                worker.join()
            cause = f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
            raise StartupError(f"{ended.name} {cause}" if errors.empty() else errors.get())
        stop()
