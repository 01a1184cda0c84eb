"""A part as a child process: the parent's handle on it, and what the child does to hold up its end."""

import ctypes
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, Literal, NoReturn

from kvrelay.settings import spelt

log = logging.getLogger(__name__)

_PARENT = "KVRELAY_PARENT_PID"
_LAST_WORDS = "kvrelay: "  # libraries print to the standard output too
_READY = "kvrelay serves at "
_PR_SET_PDEATHSIG = 1
_MAX_BACKOFF_SECONDS = 30.0


def follow_parent() -> None:
    """If a `ChildProcess` started this process, makes it die with its parent."""
    if _PARENT in os.environ:
        die_with(int(os.environ[_PARENT]))


def die_with(parent: int) -> None:
    """Asks the kernel to kill this process when its parent ends, however that happens."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it ended before we could ask
        sys.exit(1)


def process_pool(count: int, method: Literal["fork", "spawn"] = "spawn") -> ProcessPoolExecutor:
    """A pool whose workers die with this process. A plain pool's would wait for ever, and keep their memory."""
    return ProcessPoolExecutor(count, multiprocessing.get_context(method), die_with, (os.getpid(),))


def tell_ready(url: str) -> None:
    if _PARENT in os.environ:
        print(_READY + url, flush=True)


def exit_now(error: str | None = None) -> NoReturn:
    """Exits at once, from any thread. Other threads are not joined, as one may be stuck in a write or a collective."""
    if error is not None:
        line = " ".join(error.split())
        if _PARENT in os.environ:
            print(_LAST_WORDS + line)
        else:
            print(f"kvrelay: error: {line}", file=sys.stderr)
    sys.stdout.flush()
    os._exit(0 if error is None else 1)


class Child:
    """A `kvrelay` subcommand as a child process.

    The child prints its startup error to its standard output, so that the parent can report it once for all children.
    """

    def __init__(self, name: str, command: str, flags: dict[str, Any]) -> None:
        self.name = name
        self._arguments = [sys.executable, "-P", "-m", "kvrelay", command]
        self._environment = os.environ | {_PARENT: str(os.getpid())}
        for flag, value in flags.items():
            option, variable = spelt(flag), f"KVRELAY_{flag.upper()}"
            if flag.endswith(("_key", "_secret")):  # any user can read a command line
                self._environment[variable] = value or ""
            elif value is False or value == []:  # no option can say that, and an inherited variable would win
                self._environment.pop(variable, None)
            elif isinstance(value, list):
                self._arguments += [f"{option}={each}" for each in value]
            elif value is not None:
                self._arguments.append(option if value is True else f"{option}={value}")
        self._backoff = 0.0
        self._restart_at: float | None = None
        self._start()

    def url(self) -> str:
        """The child's URL. Empty until it has reported that it is ready."""
        return self._said(_READY)

    def obituary(self) -> str:
        """The error that the child printed, or else its exit status."""
        message, code = self._said(_LAST_WORDS), self.process.returncode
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
            log.warning("restarting %s in %.1f s: %s", self.name, self._backoff, self.obituary())
        if now >= self._restart_at:
            self._restart_at = None
            self._output.close()
            self._start()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self._output.close()

    def _said(self, mark: str) -> str:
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
