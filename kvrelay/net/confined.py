"""A child process for work that may crash, or take all time or memory. It answers messages over a pipe."""

import resource
import signal
import subprocess
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from typing import Any


class Confined(subprocess.Popen[bytes]):
    """A child process that answers messages over a pipe. Its command calls `confine`, and then `serve_parent`."""

    def __init__(self, command: list[str], **options: Any) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            super().__init__(command, stdin=theirs.fileno(), **options)

    def ask(self, message: bytes, seconds: float, descriptor: int | None = None) -> bytes | None:
        """Returns the child's reply, or None if it has ended, with `returncode` set. It is killed after `seconds`.

        A file `descriptor` is passed to it after the message.
        """
        try:
            self._pipe.send_bytes(message)
            if descriptor is not None:
                send_handle(self._pipe, descriptor, self.pid)
            if not self._pipe.poll(seconds):
                self.kill()
            return self._pipe.recv_bytes()
        except (EOFError, OSError):
            self._pipe.close()
            self.wait()
            return None


def confine(memory_gib: int) -> None:
    """In the child: limits its memory, turns core dumps off, and ignores the signals that start a drain."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # sent to a whole group, they must leave the parent time to drain
    resource.setrlimit(resource.RLIMIT_DATA, (memory_gib << 30,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def serve(handle: Callable[[bytes], bytes]) -> None:
    """In the child: answers messages until the parent closes the pipe."""
    with suppress(EOFError, ConnectionError), Connection(0) as pipe:
        while True:
            pipe.send_bytes(handle(pipe.recv_bytes()))
