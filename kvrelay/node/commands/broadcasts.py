"""The torch.distributed groups that a rank has joined, to be sent weights or to send its own."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import TypeVar

import torch

from kvrelay.net.ports import held
from kvrelay.node.ranks.group import Group
from kvrelay.protocol.commands import FindPort, JoinGroup, LeaveGroup, OfGroups
from kvrelay.protocol.errors import StartupError
from kvrelay.shipping import groups

T = TypeVar("T")

MAX_GROUPS = 16
_LEAST_SECONDS = 0.1  # torch takes a timeout of 0 for none
# A copy between nodes holds up all other commands, so a node that has stalled is given up on long before its end.
_INTERNAL_JOIN_SECONDS, _INTERNAL_TENSOR_SECONDS = 30.0, 120.0


class Broadcasts:
    def __init__(self, ranks: Group, device: torch.device, host: str) -> None:
        self._ranks, self._device, self._host = ranks, device, host
        self._groups: dict[str, groups.Group] = {}
        self._found_port = ExitStack()  # the latest, for the group that is to meet there

    def __getitem__(self, name: str) -> groups.Group:
        if name not in self._groups:
            raise StartupError(f"it is in no group {name!r}; after a failure or a restart, make the group again")
        return self._groups[name]

    def carry_out(self, deed: OfGroups) -> bytes:
        match deed:
            case FindPort():
                self._found_port.close()
                return b"%d" % self._found_port.enter_context(held(self._host))
            case JoinGroup():
                self._ranks.together(lambda: self._join(deed))
            case LeaveGroup(name):
                self.leave(name)
        return b""

    def leave(self, name: str) -> None:
        if group := self._groups.pop(name, None):
            group.close()

    def _join(self, deed: JoinGroup) -> None:
        """It takes the place of a group of that name, as a trainer that restarts cannot end its old one."""
        self.leave(deed.name)
        if len(self._groups) >= MAX_GROUPS:
            raise StartupError(f"it is in {MAX_GROUPS} groups, which is the limit")
        if deed.rank or not self._ranks.shard.rank:
            place = deed.address, deed.port, deed.rank + self._ranks.shard.rank, deed.world_size
            self._groups[deed.name] = groups.Group(
                *place,
                name=deed.name,
                backend=deed.backend,
                device=self._device,
                seconds=min(deed.seconds, _INTERNAL_JOIN_SECONDS) if deed.is_internal else deed.seconds,
                is_confined=not deed.is_internal,  # a node sends exactly what it has announced
                most_seconds=_INTERNAL_TENSOR_SECONDS if deed.is_internal else math.inf,
            )


def within(seconds: float, group: groups.Group, tensors: Iterable[T]) -> Iterator[T]:
    """Each of the group's waits gets what is left of the command's time."""
    deadline, group.seconds = time.monotonic() + seconds, max(seconds, _LEAST_SECONDS)
    for tensor in tensors:
        yield tensor
        group.seconds = max(deadline - time.monotonic(), _LEAST_SECONDS)
