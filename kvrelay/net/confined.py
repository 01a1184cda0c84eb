"""Confined child processes, for work that may crash or take unbounded time or memory. They answer over a pipe."""

import os
import resource
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

_POLL_MILLISECONDS = 100


class ConfinedProcess(subprocess.Popen[bytes]):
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


def serve_parent(handle: Callable[[bytes], bytes]) -> None:
    """In the child: answers messages until the parent closes the pipe."""
    with suppress(EOFError, ConnectionError), Connection(0) as pipe:
        while True:
            pipe.send_bytes(handle(pipe.recv_bytes()))


class ForkServer:
    """A confined process that loads something once, and forks workers that share it, in milliseconds each.

    This is the parent's end, for any thread. The command calls `confine`, and then `serve_forks`.
    """

    def __init__(self, command: list[str], silence_seconds: float) -> None:
        """The server starts with the first worker. A server or a worker that is silent for too long is killed."""
        self._command, self.silence_seconds = command, silence_seconds
        self._lock = threading.Lock()
        self._server: ConfinedProcess | None = None

    def fork(self, niceness: int) -> "ForkedWorker":
        ours, theirs = Pipe()
        with self._lock, theirs:
            for _ in range(2):
                self._server = server = self._server or ConfinedProcess(self._command)
                if pid := server.ask(b"fork %d" % niceness, self.silence_seconds, theirs.fileno()):
                    return ForkedWorker(self, server, int(pid), ours)
                self._server = None
        raise ChildProcessError(f"the fork server has ended with status {server.returncode}")

    def wait(self, server: ConfinedProcess, pid: int) -> int | None:
        """A worker's return code, or None if the server that forked it is gone."""
        with self._lock:
            reply = server.ask(b"wait %d" % pid, self.silence_seconds)
        return int(reply) if reply else None


class ForkedWorker:
    def __init__(self, owner: ForkServer, server: ConfinedProcess, pid: int, pipe: Connection) -> None:
        self.returncode: int | None = None
        self._owner, self._server, self._pid, self._pipe = owner, server, pid, pipe
        self._replies = select.poll()  # `Connection.poll` would build a selector for each message
        self._replies.register(pipe, select.POLLIN)

    def ask(self, message: bytes, is_wanted: Callable[[], bool]) -> bytes | None:
        """Returns the worker's reply, or None if it has ended. It is killed once a slow reply is no longer wanted."""
        deadline = time.monotonic() + self._owner.silence_seconds
        with suppress(EOFError, OSError):
            self._pipe.send_bytes(message)
            while not self._replies.poll(_POLL_MILLISECONDS):
                if time.monotonic() > deadline or not is_wanted():
                    os.kill(self._pid, signal.SIGKILL)
                    break
            else:
                return self._pipe.recv_bytes()
        self._pipe.close()
        self.returncode = self._owner.wait(self._server, self._pid)
        return None


def serve_forks(handle: Callable[[bytes], bytes]) -> None:
    """In the fork server: forks and reaps workers until the parent closes the pipe. They answer with `handle`."""
    with suppress(EOFError, ConnectionError), Connection(0) as pipe:
        while True:
            verb, number = pipe.recv_bytes().split()
            if verb == b"fork":
                pipe.send_bytes(b"%d" % _fork(recv_handle(pipe), int(number), handle))
            else:
                pipe.send_bytes(b"%d" % os.waitstatus_to_exitcode(os.waitpid(int(number), 0)[1]))


def _fork(descriptor: int, niceness: int, handle: Callable[[bytes], bytes]) -> int:
    if pid := os.fork():
        os.close(descriptor)
        return pid
    try:
        os.dup2(descriptor, 0)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # the message of a crash could quote a client's input
        os.nice(niceness)
        serve_parent(handle)
    finally:
        os._exit(1)
