"""How tenants divide a node's prefill: whose prompt a step computes first, and how much of the step it may take.

A tenant's *usage* is the prompt tokens that the node has computed for it lately, divided by its weight. The tenant with
the least goes first, so tenants that always have prompts waiting get tokens in proportion to their weights.

A new prompt still has to wait for the steps in flight. So while one tenant uses far more than another, its steps are
kept short.
"""

from dataclasses import dataclass

from kvrelay.scheduler.sequence import Sequence

HALF_LIFE_SECONDS = 10.0
ACTIVE_SECONDS = 30.0  # since its last prompt, for which a tenant is expected to send another
# A tenant floods the node if its usage is this many times an active tenant's, and amounts to this many whole steps.
FLOOD_RATIO, FLOOD_STEPS = 2, 4
FLOOD_STEP_SHARE = 1 / 8  # of a step's token budget


def tenant_of(sequence: Sequence) -> str:
    return sequence.options.tenant if sequence.options else ""


def weight_of(sequence: Sequence) -> float:
    return sequence.options.weight if sequence.options else 1.0


@dataclass(slots=True)
class _Usage:
    tokens: float
    priority: int  # of its last prompt
    used_at: float


class PrefillShare:
    def __init__(self) -> None:
        self._usages: dict[str, _Usage] = {}  # of the active tenants
        self._now = 0.0

    def turn(self, sequence: Sequence) -> tuple[int, float]:
        """The sort key for a step's token budget."""
        usage = self._usages.get(tenant_of(sequence))
        return -sequence.priority, usage.tokens if usage else 0.0

    def budget_for(self, sequence: Sequence, left: int, step_tokens: int) -> int:
        """What is `left` of a step's budget, less what stays unused if this sequence's tenant floods the node."""
        _, own = self.turn(sequence)
        others = (each for each in self._usages.values() if each.priority >= sequence.priority)
        floods = own * weight_of(sequence) > FLOOD_STEPS * step_tokens and any(
            own > FLOOD_RATIO * each.tokens for each in others
        )
        return min(left, max(1, int(step_tokens * FLOOD_STEP_SHARE))) if floods else left

    def count(self, sequence: Sequence, tokens: int) -> None:
        _, before = self.turn(sequence)
        usage = _Usage(before + tokens / weight_of(sequence), sequence.priority, self._now)
        self._usages[tenant_of(sequence)] = usage

    def decay(self, now: float) -> None:
        factor, self._now = 0.5 ** ((now - self._now) / HALF_LIFE_SECONDS), now
        self._usages = {name: each for name, each in self._usages.items() if now < each.used_at + ACTIVE_SECONDS}
        for usage in self._usages.values():
            usage.tokens *= factor
