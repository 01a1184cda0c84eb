"""Keeps the desired state in a file, so that it outlasts a crash of every part of the cluster at once.

Each version is appended as a line of JSON, and the highest that can be read counts. So a write that is cut short
loses nothing, and the file is never renamed, which lets it be a memfd that `kvrelay up` holds.
"""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from hashlib import sha256
from pathlib import Path

import msgspec

from kvrelay.protocol.desired_state import DesiredState
from kvrelay.protocol.errors import StartupError

log = logging.getLogger(__name__)

NEW_CLUSTER = DesiredState(version=1)
_MAX_BYTES = 2**20  # beyond which the older lines are dropped
_LINE_START = b'\n{"version":'


class StateFile:
    def __init__(self, path: Path) -> None:
        """Raises `OSError` if the file cannot be written, has other contents, or is in use by another server."""
        self.path = path
        self._file = open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0)  # noqa: SIM115
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise OSError("another bootstrap server uses it") from None
        if not _LINE_START.startswith(self._file.read(len(_LINE_START))):
            self._file.close()
            raise OSError("it holds something else than a cluster's desired state")

    def read(self) -> DesiredState:
        self._file.seek(0)
        versions = [DesiredState()]
        for line in self._file.readall().split(b"\n"):
            with suppress(ValueError):
                versions.append(msgspec.json.decode(line, type=DesiredState))
        return max(versions, key=lambda each: each.version)

    def write(self, desired_state: DesiredState) -> None:
        line, end = b"\n" + msgspec.json.encode(desired_state), self._file.seek(0, os.SEEK_END)
        self._write_at(end, line)
        if end > max(_MAX_BYTES, len(line)):  # the copy at the end stays whole until the one at the start is
            self._write_at(0, line)
            self._file.truncate(len(line))

    def close(self) -> None:
        self._file.close()

    def _write_at(self, offset: int, line: bytes) -> None:
        if os.pwrite(self._file.fileno(), line, offset) < len(line):
            raise OSError("the disk is full")
        os.fdatasync(self._file.fileno())


def init_state_file(path: Path) -> None:
    """Writes the state of a new cluster. With no state at all, nodes would wait for a client to restore one."""
    with closing(StateFile(path)) as file:
        file.write(NEW_CLUSTER)


@contextmanager
def open_state_file(path: str | None, port: int, token: str) -> Iterator[StateFile | None]:
    """Opens `--state-file` or the default one. Only the default one is removed after an orderly stop."""
    if path is not None:
        try:
            file: StateFile | None = StateFile(Path(path).expanduser())
        except OSError as error:
            raise StartupError(f"cannot use --state-file {path}: {error}") from error
    else:
        file = _open_default(port, token)
    with closing(file) if file else nullcontext():
        yield file
        if file and path is None:
            file.path.unlink(missing_ok=True)


def _open_default(port: int, token: str) -> StateFile | None:
    """Opens the default file, which depends on the port and the secret. A server that cannot have one still runs."""
    try:
        folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "kvrelay"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        return StateFile(folder / f"bootstrap-{port}-{sha256(token.encode()).hexdigest()[:12]}.jsonl")
    except (OSError, RuntimeError) as error:  # the second is for a user without a home
        log.warning("the desired state will be lost if all parts crash at once; give --state-file: %s", error)
        return None
