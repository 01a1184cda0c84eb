"""The bootstrap server's store of leases and the desired state: the interface, and the one in memory with its file."""

import asyncio
import fcntl
import hashlib
import logging
import os
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from hashlib import sha256
from pathlib import Path

import msgspec

from kvrelay.protocol.desired_state import DesiredState
from kvrelay.protocol.directory import UNNAMED, LeaseHolder, LeaseHolders, NodeRecord
from kvrelay.protocol.errors import StartupError

log = logging.getLogger(__name__)

LEASE_SECONDS = 5.0
MAX_NODES = 10_000
MAX_MODELS = 256  # named ones that have nodes

MAX_DEPARTURES = 256

_TICK_SECONDS = 0.5
_STOP_SECONDS = 0.2  # for the clients that are between two polls

NEW_CLUSTER = DesiredState(version=1)
_MAX_BYTES = 2**20  # beyond which the older lines are dropped
_LINE_START = b'\n{"version":'


class StoreUnavailableError(Exception):
    """The store cannot be reached or cannot do what was asked. The message says why."""


class MembershipHistory:
    """The decode nodes in the directory, and those that left lately.

    A node that has left may be the only one that saw a session close.
    """

    def __init__(self, now: float) -> None:
        self.complete_since = now  # a store that may have missed a change resets it
        self._members: dict[str, LeaseHolder] = {}
        self._departed = deque[tuple[LeaseHolder, float]]()

    def note(self, records: dict[str, NodeRecord], now: float) -> None:
        """Takes the whole directory, after each change."""
        self._departed += [(self._members.pop(name), now) for name in self._members.keys() - records.keys()]
        for name in records.keys() - self._members.keys():
            if (record := records[name]).role == "decode":
                self._members[name] = LeaseHolder(name, "decode", record.fingerprint, record.model_name)
        while len(self._departed) > MAX_DEPARTURES:
            self.complete_since = max(self.complete_since, self._departed.popleft()[1])

    def members(self, complete: bool, now: float, model: str = UNNAMED) -> LeaseHolders:
        listed = [member for member in self._members.values() if member.model_name == model]
        departed = [(member, now - time) for member, time in self._departed if member.model_name == model]
        return LeaseHolders(listed, complete, departed, now - self.complete_since)


class LeaseStore(ABC):
    """Where a bootstrap server keeps the nodes' leases and each model's desired state."""

    def __init__(self) -> None:
        self.records: dict[str, NodeRecord] = {}  # by incarnation
        self.desired_states: dict[str, DesiredState] = {}  # by the model's name
        self.history = MembershipHistory(time.monotonic())
        self.has_stopped = False  # as `Directory.is_last`
        self._changed = asyncio.Event()
        self._note_change()

    @property
    @abstractmethod
    def ready(self) -> bool:
        """Whether `records` is current, and leases can be taken."""

    @property
    @abstractmethod
    def complete(self) -> bool:
        """Whether every live node has had a whole lease in which to renew."""

    @abstractmethod
    async def run(self) -> None:
        """Keeps `records` current until it is cancelled."""

    @abstractmethod
    async def put(self, record: NodeRecord) -> None:
        """Starts or renews a lease."""

    @abstractmethod
    async def remove(self, incarnation: str) -> None:
        """Ends a lease, if there is one."""

    @abstractmethod
    async def replace_desired_state(self, desired_state: DesiredState, model: str = UNNAMED) -> bool:
        """Stores the desired state, unless another replica has changed it meanwhile. Returns whether it was stored."""

    def desired_state(self, model: str = UNNAMED) -> DesiredState:
        return self.desired_states.get(model, DesiredState())

    async def stop(self) -> None:  # noqa: B027
        """Called before the server's orderly exit, while it still answers."""

    async def is_current(self) -> bool:
        """Whether `records` has every node that had a lease when this call began."""
        return True

    @property
    def version(self) -> str:
        """The directory's version. It depends only on the contents, so replicas and restarts agree on it."""
        states = sum(each.version for each in self.desired_states.values())
        return f"{self._digest}{self.ready:d}{self.complete:d}{states}"

    async def wait_for_change(self, version: str | None) -> None:
        while self.version == version:
            await self._changed.wait()

    def _note_change(self) -> None:
        self._digest = hashlib.blake2b("".join(sorted(self.records)).encode(), digest_size=8).hexdigest()
        self.cards = tuple(dict.fromkeys(record.card for record in self.records.values() if record.card))
        self.history.note(self.records, time.monotonic())
        self._changed.set()
        self._changed.clear()


class _StateLine(DesiredState, frozen=True):
    """A line of a `StateFile`: the unnamed model's desired state, and within it those of the named ones."""

    named: dict[str, DesiredState] = {}


class StateFile:
    """The desired states in a file, so that they outlast a crash of every process of the cluster at once.

    Each change appends a line of JSON, and the highest versions that can be read count. So a write that is cut short
    loses nothing, and the file is never renamed, which lets it be a memfd that `kvrelay up` holds.
    """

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

    def read(self) -> dict[str, DesiredState]:
        self._file.seek(0)
        found: list[tuple[str, DesiredState]] = []
        for line in self._file.readall().split(b"\n"):
            with suppress(ValueError):
                found += msgspec.json.decode(line, type=_StateLine).named.items()
                found.append((UNNAMED, msgspec.json.decode(line, type=DesiredState)))
        return dict(sorted(found, key=lambda each: each[1].version))

    def write(self, states: dict[str, DesiredState]) -> None:
        named = dict(states)
        unnamed = msgspec.structs.asdict(named.pop(UNNAMED, DesiredState()))
        line, end = b"\n" + msgspec.json.encode(_StateLine(**unnamed, named=named)), self._file.seek(0, os.SEEK_END)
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


class MemoryStore(LeaseStore):
    """Keeps leases in memory, and the desired state also in a file."""

    def __init__(self, file: StateFile | None = None) -> None:
        super().__init__()
        self._file = file
        if file:
            self.desired_states = file.read()
            if any(each.version > NEW_CLUSTER.version for each in self.desired_states.values()):
                log.info("goes on with the desired state in %s", file.path)
        self._now = 0.0
        self._expiries: dict[str, float] = {}

    @property
    def ready(self) -> bool:
        return True

    @property
    def complete(self) -> bool:
        return self._now >= LEASE_SECONDS and not self.has_stopped

    async def run(self) -> None:
        """Expires leases by ticks and not by the clock, so that none ends while this process is stopped."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            await self.tick(_TICK_SECONDS)

    async def tick(self, seconds: float) -> None:
        was_complete, self._now = self.complete, self._now + seconds
        if self.complete != was_complete:
            self._note_change()
        for incarnation in [incarnation for incarnation, expiry in self._expiries.items() if expiry <= self._now]:
            await self.remove(incarnation)

    async def stop(self) -> None:
        """Tells routers that the server has really stopped, and is not just unreachable."""
        if self.complete:
            self.has_stopped = True
            self._note_change()
            await asyncio.sleep(_STOP_SECONDS)

    async def put(self, record: NodeRecord) -> None:
        self._expiries[record.incarnation] = self._now + LEASE_SECONDS
        if record.incarnation not in self.records:
            self.records[record.incarnation] = record
            self._note_change()

    async def replace_desired_state(self, desired_state: DesiredState, model: str = UNNAMED) -> bool:
        states = self.desired_states | {model: desired_state}
        if self._file:
            try:
                self._file.write(states)
            except OSError as error:
                raise StoreUnavailableError(f"cannot write {self._file.path}: {error}") from error
        self.desired_states = states
        self._note_change()
        return True

    async def remove(self, incarnation: str) -> None:
        if self.records.pop(incarnation, None):
            del self._expiries[incarnation]
            self._note_change()


def init_state_file(path: Path) -> None:
    """Writes the state of a new cluster. With no state at all, nodes would wait for a client to restore one."""
    with closing(StateFile(path)) as file:
        file.write({UNNAMED: NEW_CLUSTER})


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
