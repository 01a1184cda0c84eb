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
    """The parent's end. The command calls `confine`, and then `serve`."""

    def __init__(self, command: list[str], **options: Any) -> None:
        self._line, theirs = Pipe()
        with theirs:
            super().__init__(command, stdin=theirs.fileno(), **options)

    def ask(self, message: bytes, seconds: float, descriptor: int | None = None) -> bytes | None:
        """None if it has ended, as `returncode` then tells. One that is silent for `seconds` is killed.

        A file `descriptor` is passed to it after the message.
        """
        try:
            self._line.send_bytes(message)
            if descriptor is not None:
                send_handle(self._line, descriptor, self.pid)
            if not self._line.poll(seconds):
                self.kill()
            return self._line.recv_bytes()
        except (EOFError, OSError):
            self._line.close()
            self.wait()
            return None


def confine(memory_gib: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # sent to a whole group, they must leave the parent time to drain
    resource.setrlimit(resource.RLIMIT_DATA, (memory_gib << 30,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def serve(answer: Callable[[bytes], bytes]) -> None:
    """Until the parent hangs up."""
    with suppress(EOFError, ConnectionError), Connection(0) as line:
        while True:
            line.send_bytes(answer(line.recv_bytes()))
