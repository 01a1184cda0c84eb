"""Child processes: the parent's handle on one, the child's side of that contract, and forked workers."""

import ctypes
import fcntl
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any, Literal, NoReturn, TextIO

from kvrelay.protocol.errors import OperatorError, StartupError
from kvrelay.settings import flag_name

log = logging.getLogger(__name__)

_PARENT_PID_VARIABLE = "KVRELAY_PARENT_PID"
_ERROR_PREFIX = "kvrelay: "  # libraries print to the standard output too
_READY_PREFIX = "kvrelay serves at "
_PR_SET_PDEATHSIG = 1
_MAX_BACKOFF_SECONDS = 30.0
_SIGNALS = signal.SIGINT, signal.SIGTERM


def die_with_parent() -> None:
    """If a `ChildProcess` started this process, makes it die with its parent."""
    if _PARENT_PID_VARIABLE in os.environ:
        die_with(int(os.environ[_PARENT_PID_VARIABLE]))


def die_with(parent: int) -> None:
    """Asks the kernel to kill this process when its parent ends, however that happens."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it ended before we could ask
        sys.exit(1)


def process_pool(count: int, method: Literal["fork", "spawn"] = "spawn") -> ProcessPoolExecutor:
    """A pool whose workers die with this process. A plain pool's would wait for ever, and keep their memory."""
    return ProcessPoolExecutor(count, multiprocessing.get_context(method), die_with, (os.getpid(),))


def report_ready(url: str) -> None:
    if _PARENT_PID_VARIABLE in os.environ:
        print(_READY_PREFIX + url, flush=True)


def exit_now(error: str | None = None) -> NoReturn:
    """Exits at once, from any thread. Other threads are not joined, as one may be stuck in a write or a collective."""
    if error is not None:
        line = " ".join(error.split())
        if _PARENT_PID_VARIABLE in os.environ:
            print(_ERROR_PREFIX + line)
        else:
            print(f"kvrelay: error: {line}", file=sys.stderr)
    sys.stdout.flush()
    os._exit(0 if error is None else 1)


class ChildProcess:
    """A `kvrelay` subcommand as a child process.

    The child prints its startup error to its standard output, so that the parent can report it once for all children.
    """

    def __init__(self, name: str, command: str, flags: dict[str, Any]) -> None:
        self.name = name
        self._arguments = [sys.executable, "-P", "-m", "kvrelay", command]
        self._environment = os.environ | {_PARENT_PID_VARIABLE: str(os.getpid())}
        for flag, value in flags.items():
            option, variable = flag_name(flag), f"KVRELAY_{flag.upper()}"
            if flag.endswith(("_key", "_secret")):  # any user can read a command line
                self._environment[variable] = value or ""
            elif value is None or value is False or value == []:  # no option says that, and a variable would win
                self._environment.pop(variable, None)
            elif isinstance(value, list):
                self._arguments += [f"{option}={each}" for each in value]
            else:
                self._arguments.append(option if value is True else f"{option}={value}")
        self._backoff = 0.0
        self._restart_at: float | None = None
        self._start()

    def url(self) -> str:
        """The child's URL. Empty until it has reported that it is ready."""
        return self._line_after(_READY_PREFIX)

    def exit_reason(self) -> str:
        """The error that the child printed, or else its exit status."""
        message, code = self._line_after(_ERROR_PREFIX), self.process.returncode
        return message or (
            f"{self.name} was killed by signal {-code}" if code < 0 else f"{self.name} exited with {code}"
        )

    def restart_when_due(self) -> None:
        """Restarts a child that has exited, with exponential backoff if it keeps failing soon after its start."""
        now = time.monotonic()
        if self._restart_at is None:
            failed_early = self.process.returncode != 0 and now - self._started < 2 * _MAX_BACKOFF_SECONDS
            self._backoff = min(2 * self._backoff or 0.5, _MAX_BACKOFF_SECONDS) if failed_early else 0.0
            self._restart_at = now + self._backoff
            log.warning("restarting %s in %.1f s: %s", self.name, self._backoff, self.exit_reason())
        if now >= self._restart_at:
            self._restart_at = None
            self._output.close()
            self._start()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self._output.close()

    def _line_after(self, mark: str) -> str:
        """The rest of the output line after `mark`. It does not seek, as the child shares the file's position."""
        output = os.pread(self._output.fileno(), os.fstat(self._output.fileno()).st_size, 0)
        line, is_whole, _ = output.decode(errors="replace").partition(mark)[2].partition("\n")
        return line if is_whole else ""

    def _start(self) -> None:
        self._started = time.monotonic()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        # In its own session, so that Ctrl-C reaches only the parent, which stops its children in order.
        self.process = subprocess.Popen(
            self._arguments,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            start_new_session=True,
        )


class _LockedStream:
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
            handler.setStream(_LockedStream(handler.stream))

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
