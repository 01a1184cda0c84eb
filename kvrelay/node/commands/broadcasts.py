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
from kvrelay.protocol.errors import CommandError
from kvrelay.shipping import groups

T = TypeVar("T")

MAX_GROUPS = 16
_MIN_TIMEOUT_SECONDS = 0.1  # to torch, a timeout of 0 means none
# A weight copy between nodes blocks all other commands, so a stalled node times out long before the command would.
_INTERNAL_JOIN_SECONDS, _INTERNAL_TENSOR_SECONDS = 30.0, 120.0


class Broadcasts:
    """The `torch.distributed` groups that a rank has joined, to receive weights or to send its own."""

    def __init__(self, ranks: Group, device: torch.device, host: str) -> None:
        self._ranks, self._device, self._host = ranks, device, host
        self._groups: dict[str, groups.Group] = {}
        self._reserved_port = ExitStack()  # the latest from `FindPort`, kept for the group that is to meet there

    def __getitem__(self, name: str) -> groups.Group:
        if name not in self._groups:
            raise CommandError(f"it is in no group {name!r}; after a failure or a restart, make the group again")
        return self._groups[name]

    def carry_out(self, command: OfGroups) -> bytes:
        match command:
            case FindPort():
                self._reserved_port.close()
                return b"%d" % self._reserved_port.enter_context(held(self._host))
            case JoinGroup():
                self._ranks.together(lambda: self._join(command))
            case LeaveGroup(name):
                self.leave(name)
        return b""

    def leave(self, name: str) -> None:
        if group := self._groups.pop(name, None):
            group.close()

    def _join(self, command: JoinGroup) -> None:
        """Joins a group. It replaces any of the same name, as a trainer that restarts cannot destroy its old one."""
        self.leave(command.name)
        if len(self._groups) >= MAX_GROUPS:
            raise CommandError(f"it is in {MAX_GROUPS} groups, which is the limit")
        if command.rank or not self._ranks.shard.rank:
            place = command.address, command.port, command.rank + self._ranks.shard.rank, command.world_size
            self._groups[command.name] = groups.Group(
                *place,
                name=command.name,
                backend=command.backend,
                device=self._device,
                seconds=min(command.seconds, _INTERNAL_JOIN_SECONDS) if command.is_internal else command.seconds,
                is_confined=not command.is_internal,  # a node sends exactly what it has announced
                most_seconds=_INTERNAL_TENSOR_SECONDS if command.is_internal else math.inf,
            )


def within(seconds: float, group: groups.Group, tensors: Iterable[T]) -> Iterator[T]:
    """Yields the tensors, and sets the group's timeout before each to what is left of `seconds`."""
    deadline, group.seconds = time.monotonic() + seconds, max(seconds, _MIN_TIMEOUT_SECONDS)
    for tensor in tensors:
        yield tensor
        group.seconds = max(deadline - time.monotonic(), _MIN_TIMEOUT_SECONDS)
