"""What one replica of a data-parallel node knows of the others. It does no I/O; `node/replica_links.py` does that.

Each replica has a step loop and a reconciler of its own, but its answers depend on the experts of all. So while any is
being updated, none admits work, and none overwrites a weight until all the others have said that they have no work.
"""

from msgspec import Struct
from msgspec.structs import replace

from kvrelay.protocol.commands import RankCommand
from kvrelay.protocol.desired_state import MemoryTag


class ReplicaStatus(Struct, frozen=True, array_like=True, tag="Status"):
    digest: str | None  # of its weights
    update: int = 0  # the number of the update that it wants or is in, or 0
    idle_for: tuple[int, ...] = ()  # by replica: the update until whose end it will have no work, or 0
    released: frozenset[MemoryTag] = frozenset()  # the memory that it is meant to have released
    memory_changes: int = 0  # the releases and resumes that it has begun
    changes_memory_to: frozenset[MemoryTag] = frozenset()  # what the last of those leaves released
    is_draining: bool = False
    has_drained: bool = False
    is_responsive: bool = True  # all of its ranks


class Replicas:
    """The latest status of each replica. By default there is only one, and nothing to wait for."""

    def __init__(self, rank: int = 0, count: int = 1, digest: str | None = None) -> None:
        self.rank, self.own = rank, ReplicaStatus(digest)
        self.others = {each: self.own for each in range(count) if each != rank}
        self.relayed: list[RankCommand] = []  # for the others to execute with us
        self._updates = 0

    @property
    def are_updating(self) -> bool:
        return any(each.update for each in self.others.values())

    @property
    def have_our_weights(self) -> bool:
        return all(each.digest == self.own.digest for each in self.others.values())

    @property
    def let_us_update(self) -> bool:
        """Whether the others have no work, and will take none before our present update ends."""
        update = self.own.update
        return not update or all(each.idle_for and each.idle_for[self.rank] == update for each in self.others.values())

    @property
    def memory_change_to_join(self) -> frozenset[MemoryTag] | None:
        """A release or resume that another replica has begun. It waits for us, whatever the desired state is by now."""
        ahead = (each for each in self.others.values() if each.memory_changes > self.own.memory_changes)
        return next((each.changes_memory_to for each in ahead), None)

    @property
    def agree_on_memory(self) -> bool:
        """Memory is released and resumed by all together, as they capture their CUDA graphs together."""
        is_begun = self.memory_change_to_join is not None
        return is_begun or all(each.released == self.own.released for each in self.others.values())

    def note_memory_change(self, released: frozenset[MemoryTag]) -> None:
        self.own = replace(self.own, memory_changes=self.own.memory_changes + 1, changes_memory_to=released)

    def note_state(self, digest: str | None, is_updating: bool, released: frozenset[MemoryTag]) -> None:
        if is_updating and not self.own.update:
            self._updates += 1
        self.own = replace(self.own, digest=digest, update=self._updates if is_updating else 0, released=released)

    def note_idle(self) -> None:
        """To be called while this replica has no work. An update that it has heard of keeps it from getting any."""
        statuses = sorted((self.others | {self.rank: self.own}).items())
        self.own = replace(self.own, idle_for=tuple(status.update for _, status in statuses))
