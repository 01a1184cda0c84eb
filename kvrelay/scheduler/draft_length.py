"""Adaptive draft length: how many draft tokens each sequence gets, from its measured acceptance and the node's load.

Each draft token is taken to be accepted with one probability, if all before it were. A sequence gets the length that
gives the most expected tokens for the step's time. Times are estimates for a GPU on which a decode step is bound by
reading the weights.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

# Suffix lookup; a draft model; a head that drafts token by token (MTP, EAGLE-3); one that drafts a block (DFlash).
ProposerKind = Literal["lookup", "model", "chain", "block"]

SEQUENCE_DECAY, NODE_DECAY = 0.85, 0.99  # of an estimate's counts, at each verification

# What a row adds to the time of reading the weights, and the time of its arithmetic. From the 8B shape on an H100.
_ROW_COST, _ROW_ARITHMETIC = 1 / 700, 1 / 200
_PRIOR_TRIALS = 2  # the weight of the node's estimate in that of a new sequence


class DraftCosts(NamedTuple):
    """What draft tokens add to a step, in units of the time to read the weights that one token uses."""

    step: float = 0.0  # of drafting at all
    token: float = 0.0  # of the proposer's pass for each token of the longest draft
    expert_share: float = 0.0  # of those weights, in routed experts
    expert_chance: float = 1.0  # that a token uses a given expert
    stalled_steps: int = 0  # that a pipeline would run beside this one, but its first stage waits for the proposer

    def slowdown(self, streams: int, draft_tokens: int, longest: int) -> float:
        """How many times as long a step of that many streams takes with that many draft tokens."""
        time = self._time(streams + draft_tokens) + self.step + self.token * longest
        return (1 + self.stalled_steps) * time / self._time(streams)

    def _time(self, rows: int) -> float:
        """Each row may need experts that no other row does."""
        experts = (1 - (1 - self.expert_chance) ** rows) / self.expert_chance
        return max(1 + self.expert_share * (experts - 1) + _ROW_COST * rows, _ROW_ARITHMETIC * rows)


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


def draft_lengths(rates: list[float], costs: DraftCosts, most: int) -> list[int]:
    """A length for each sequence of a step. All are 0 if drafting would not repay what it costs the whole step."""
    streams = len(rates)
    choices = [_best_length(round(rate, 2), costs, streams, most) for rate in rates]
    lengths = [length for length, _ in choices]
    slowdown = costs.slowdown(streams, sum(lengths), max(lengths))
    return lengths if sum(tokens for _, tokens in choices) > streams * slowdown else [0] * streams


def expected_tokens(rate: float, length: int) -> float:
    """The mean tokens of a step with that many draft tokens."""
    return sum(rate**accepted for accepted in range(length + 1))


@lru_cache(2**14)
def _best_length(rate: float, costs: DraftCosts, streams: int, most: int) -> tuple[int, float]:
    """The best length in a step that drafts, if all its streams were like this one, and its expected tokens."""
    best = max(range(most + 1), key=lambda n: expected_tokens(rate, n) / costs.slowdown(streams, streams * n, n))
    return best, expected_tokens(rate, best)
