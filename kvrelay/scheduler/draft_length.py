"""Adaptive draft length: how many draft tokens each sequence gets, from its measured acceptance and the node's load.

Each draft token is taken to be accepted with one probability, if all before it were. A sequence gets the length that
gives the most expected tokens for the step's time. Times are in units of a plain decode step, and are estimates for a
GPU on which that step is bound by reading the weights.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

# Suffix lookup; a draft model; a head that drafts token by token (MTP, EAGLE-3); one that drafts a block (DFlash).
ProposerKind = Literal["lookup", "model", "chain", "block"]

SEQUENCE_DECAY, NODE_DECAY = 0.85, 0.99  # of an estimate's counts, at each verification

_ROW_COST = 1 / 256  # of one more row in a step
_PRIOR_TRIALS = 2  # the weight of the node's estimate in that of a new sequence


class _Cost(NamedTuple):
    step: float  # of drafting at all, which includes the device's wait for the host
    token: float  # of each further pass of the proposer


_COSTS: dict[ProposerKind, _Cost] = {
    "lookup": _Cost(0.05, 0),
    "model": _Cost(0.05, 0.12),
    "chain": _Cost(0.05, 0.06),
    "block": _Cost(0.25, 0),
}


@dataclass(slots=True)
class AcceptanceEstimate:
    """The probability that a draft token is accepted, from counts in which recent steps weigh most."""

    accepted: float = _PRIOR_TRIALS
    trials: float = _PRIOR_TRIALS

    @property
    def rate(self) -> float:
        return self.accepted / self.trials

    def note(self, accepted: int, was_rejected: bool, decay: float) -> None:
        """Counts one verification. The draft tokens after a rejected one were never tried."""
        self.accepted = self.accepted * decay + accepted
        self.trials = self.trials * decay + accepted + was_rejected

    def as_prior(self) -> "AcceptanceEstimate":
        return AcceptanceEstimate(self.rate * _PRIOR_TRIALS)


def draft_lengths(rates: list[float], kind: ProposerKind, most: int) -> list[int]:
    """A length for each sequence of a step. All are 0 if drafting would not repay what it costs the whole step."""
    cost, streams = _COSTS[kind], len(rates)
    choices = [_best_length(round(rate, 2), kind, streams, most) for rate in rates]
    lengths = [length for length, _ in choices]
    time = 1 + cost.step + cost.token * max(lengths) + _ROW_COST * sum(lengths)
    return lengths if sum(tokens for _, tokens in choices) > streams * time else [0] * streams


def expected_tokens(rate: float, length: int) -> float:
    """The mean tokens of a step with that many draft tokens."""
    return sum(rate**accepted for accepted in range(length + 1))


@lru_cache(16)
def rate_that_gives(tokens: float, length: int) -> float:
    """The inverse of `expected_tokens`, by bisection."""
    rate = 0.0
    for bit in range(1, 31):
        if expected_tokens(rate + 2.0**-bit, length) <= tokens:
            rate += 2.0**-bit
    return rate


@lru_cache(2**14)
def _best_length(rate: float, kind: ProposerKind, streams: int, most: int) -> tuple[int, float]:
    """The best length in a step that drafts, if all its streams were like this one, and its expected tokens."""
    fixed, each = 1 + _COSTS[kind].step, _COSTS[kind].token + streams * _ROW_COST
    best = max(range(most + 1), key=lambda length: expected_tokens(rate, length) / (fixed + each * length))
    return best, expected_tokens(rate, best)
