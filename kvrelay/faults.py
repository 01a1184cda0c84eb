"""Fault injection. Each step of a hand-off asks this one object whether it is to go wrong."""

import math
import re
from functools import lru_cache
from random import Random
from typing import Literal, NamedTuple

from kvrelay.protocol.directory import RoleName
from kvrelay.protocol.errors import StartupError

Chance = Literal["fail_job", "fail_write", "fail_slot", "fail_check", "corrupt", "lose_message"]
Delay = Literal["write_delay", "step_delay"]

_ROLES: dict[str, tuple[RoleName, ...]] = {
    "fail_job": ("prefill",),
    "write_delay": ("prefill",),
    "fail_write": ("prefill",),
    "fail_slot": ("prefill",),
    "corrupt": ("decode",),
    "fail_check": ("decode",),
    "move_after": ("decode",),
    "lose_message": ("prefill", "decode"),
    "step_delay": ("prefill", "decode"),
}
_ON_THE_FIRST_RANK = ("fail_job", "move_after", "lose_message")
_MOST = {"write_delay": 3600, "step_delay": 3600, "move_after": 10**6}  # the others are probabilities


class Fault(NamedTuple):
    value: float  # a probability, seconds, or tokens
    rank: int | None  # None is a random rank for a probability, and all of them for a delay


def parse(typed: str | None) -> dict[str, Fault]:
    """From NAME=VALUE[@RANK], with commas."""
    faults = {}
    for entry in filter(None, re.sub(r"\s", "", typed or "").split(",")):
        match = re.fullmatch(r"(\w+)=(\d*\.?\d+(?:e-?\d+)?)(?:@(\d{1,4}))?", entry)
        if not match or match[1] not in _ROLES or match[1] in faults:
            raise StartupError(f"--faults takes NAME=NUMBER[@RANK], not {entry!r}; each once of {', '.join(_ROLES)}")
        name, value, rank = match[1], float(match[2]), None if match[3] is None else int(match[3])
        if value > (most := _MOST.get(name, 1)):
            raise StartupError(f"--faults: {name} must be from 0 to {most}, not {match[2]}")
        if name in _ON_THE_FIRST_RANK and rank:
            raise StartupError(f"--faults: {name} can only happen on rank 0")
        faults[name] = Fault(value, rank)
    return faults


class Faults:
    """A node's ranks share the seed and ask the same questions in turn, so they agree on which of them is struck."""

    def __init__(
        self, typed: str | None, failure_prob: float, seed: str, role: RoleName, rank: int = 0, ranks: int = 1
    ) -> None:
        self._faults = {name: fault for name, fault in parse(typed).items() if fault.value}
        for name, fault in self._faults.items():
            if role in _ROLES[name] and (fault.rank or 0) >= ranks:
                raise StartupError(f"--faults: {name} is for rank {fault.rank}, but the {role} node has {ranks}")
        self._failure_prob, self._rank, self._ranks = failure_prob, rank, ranks
        self._dice = {name: Random(f"{seed} {name}") for name in (*self._faults, "fate")}
        self._fate = lru_cache(maxsize=8192)(self._draw_fate)  # a room is asked about at each of its steps

    def idle_on(self, role: RoleName) -> list[str]:
        return [name for name in self._faults if role not in _ROLES[name]]

    def active_on(self, role: RoleName) -> str:
        """Empty if none is."""
        ours = {name: fault for name, fault in self._faults.items() if role in _ROLES[name]}
        named = [f"{name}={value:g}{'' if rank is None else f'@{rank}'}" for name, (value, rank) in ours.items()]
        return ",".join([f"failure_prob={self._failure_prob:g}"] * bool(self._failure_prob) + named)

    def strikes(self, name: Chance, room: int | None = None) -> bool:
        """Whether it goes wrong on this rank. A step that serves one hand-off alone gives its room."""
        fate = self._fate(room) if self._failure_prob and room else None
        doomed = fate == "early" or (fate == "late" and name != "fail_write")
        if fault := self._faults.get(name):
            dice = self._dice[name]
            victim = dice.randrange(1 if name in _ON_THE_FIRST_RANK else self._ranks)
            doomed |= dice.random() < fault.value and self._rank == (victim if fault.rank is None else fault.rank)
        return doomed

    def seconds(self, name: Delay) -> float:
        fault = self._faults.get(name)
        return fault.value if fault and fault.rank in (None, self._rank) else 0.0

    def tokens_before_a_move(self) -> float:
        return self._faults["move_after"].value if "move_after" in self._faults else math.inf

    def _draw_fate(self, _room: int) -> str | None:
        """A hand-off must survive both sides, so each spares the square root of what is to be spared."""
        dice = self._dice["fate"]
        spared, victim, when = dice.random(), dice.randrange(self._ranks), dice.choice(["early", "late"])
        return when if spared >= math.sqrt(1 - self._failure_prob) and victim == self._rank else None


NO_FAULTS = Faults(None, 0, "", "decode")
