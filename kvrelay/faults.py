"""Fault injection for tests. Each stage of a hand-off asks `Faults` whether it should fail or be delayed."""

import math
import re
from functools import lru_cache
from random import Random
from typing import Literal, NamedTuple

from kvrelay.protocol.directory import RoleName
from kvrelay.protocol.errors import StartupError

FailurePoint = Literal["fail_job", "fail_write", "fail_slot", "fail_check", "corrupt", "lose_message"]
DelayPoint = Literal["write_delay", "step_delay"]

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
_ALSO_IN_FETCHES = ("write_delay", "fail_write", "fail_slot", "corrupt", "fail_check")  # on the other role
_RANK_ZERO_ONLY = ("fail_job", "move_after", "lose_message")
_MAX_VALUES = {"write_delay": 3600, "step_delay": 3600, "move_after": 10**6}  # the others are probabilities


class Fault(NamedTuple):
    value: float  # a probability, seconds, or tokens
    rank: int | None  # None is a random rank for a probability, and all of them for a delay


def parse_faults(spec: str | None) -> dict[str, Fault]:
    """Parses `--faults`: comma-separated entries of NAME=VALUE[@RANK]."""
    faults = {}
    for entry in filter(None, re.sub(r"\s", "", spec or "").split(",")):
        match = re.fullmatch(r"(\w+)=(\d*\.?\d+(?:e-?\d+)?)(?:@(\d{1,4}))?", entry)
        if not match or match[1] not in _ROLES or match[1] in faults:
            raise StartupError(f"--faults takes NAME=NUMBER[@RANK], not {entry!r}; each once of {', '.join(_ROLES)}")
        name, value, rank = match[1], float(match[2]), None if match[3] is None else int(match[3])
        if value > (max_value := _MAX_VALUES.get(name, 1)):
            raise StartupError(f"--faults: {name} must be from 0 to {max_value}, not {match[2]}")
        if name in _RANK_ZERO_ONLY and rank:
            raise StartupError(f"--faults: {name} can only happen on rank 0")
        faults[name] = Fault(value, rank)
    return faults


class Faults:
    """One rank's injected faults. All ranks share the seed and ask in the same order, so they agree on which fails."""

    def __init__(
        self, spec: str | None, failure_prob: float, seed: str, role: RoleName, rank: int = 0, ranks: int = 1
    ) -> None:
        self._faults = {name: fault for name, fault in parse_faults(spec).items() if fault.value}
        for name, fault in self._faults.items():
            if role in _ROLES[name] and (fault.rank or 0) >= ranks:
                raise StartupError(f"--faults: {name} is for rank {fault.rank}, but the {role} node has {ranks}")
        self._failure_prob, self._rank, self._ranks = failure_prob, rank, ranks
        self._rngs = {name: Random(f"{seed} {name}") for name in (*self._faults, "fate")}
        self._failure_stage = lru_cache(maxsize=8192)(self._draw_failure_stage)  # each stage of a hand-off asks again

    def inactive_on(self, role: RoleName) -> list[str]:
        return [name for name in self._faults if role not in _ROLES[name] and name not in _ALSO_IN_FETCHES]

    def active_on(self, role: RoleName) -> str:
        """The faults that apply to this role, as text. Empty if there are none."""
        ours = {name: fault for name, fault in self._faults.items() if name not in self.inactive_on(role)}
        named = [f"{name}={value:g}{'' if rank is None else f'@{rank}'}" for name, (value, rank) in ours.items()]
        return ",".join([f"failure_prob={self._failure_prob:g}"] * bool(self._failure_prob) + named)

    def should_fail(self, name: FailurePoint, room: int | None = None) -> bool:
        """Whether this stage fails on this rank. A stage that serves exactly one hand-off passes its room."""
        stage = self._failure_stage(room) if self._failure_prob and room else None
        fails = stage == "early" or (stage == "late" and name != "fail_write")
        if fault := self._faults.get(name):
            rng = self._rngs[name]
            victim = rng.randrange(1 if name in _RANK_ZERO_ONLY else self._ranks)
            fails |= rng.random() < fault.value and self._rank == (victim if fault.rank is None else fault.rank)
        return fails

    def delay_seconds(self, name: DelayPoint) -> float:
        fault = self._faults.get(name)
        return fault.value if fault and fault.rank in (None, self._rank) else 0.0

    def tokens_before_move(self) -> float:
        return self._faults["move_after"].value if "move_after" in self._faults else math.inf

    def _draw_failure_stage(self, _room: int) -> str | None:
        """Decides whether a hand-off fails "early", "late" or not at all on this rank.

        It must survive both nodes, so each lets it pass with the square root of the overall probability.
        """
        rng = self._rngs["fate"]
        spared, victim, when = rng.random(), rng.randrange(self._ranks), rng.choice(["early", "late"])
        return when if spared >= math.sqrt(1 - self._failure_prob) and victim == self._rank else None


NO_FAULTS = Faults(None, 0, "", "decode")
