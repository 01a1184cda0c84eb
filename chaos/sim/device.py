"""What a node's device does with its launches: it proposes, computes, samples and accepts, without asking the host."""

from itertools import product, takewhile
from random import Random

import numpy as np

from chaos.sim.memory import PAGE, CheckedPool
from kvrelay.protocol.pages import Pages
from kvrelay.scheduler.step import (
    DEFERRED_BASE,
    DRAFT_BASE,
    VERIFIED_BASE,
    InterStepOps,
    StepPlan,
    StepResult,
    is_proposed_ahead,
    settled,
)


def pages_written_by(plan: StepPlan) -> Pages:
    """The pages that a step may write, however far it is moved."""
    ends = (span.start + len(span.tokens) + (span.unverified.tokens if span.unverified else 0) for span in plan)
    return np.concatenate([s.pages[s.start // PAGE : -(-end // PAGE)] for s, end in zip(plan, ends, strict=True)])


class Device:
    def __init__(self, memory: CheckedPool, rng: Random) -> None:
        self._memory, self._rng = memory, rng
        self._tokens: dict[int, int] = {}  # by their place; see `Span`
        self._accepted: dict[int, int] = {}  # draft tokens, by the place of the token after them

    def run_step(self, plan: StepPlan) -> StepResult:
        plan, result = settled(plan, self._accepted.__getitem__), StepResult([])
        if not is_proposed_ahead(plan):
            self._propose(plan)
        inputs = [self._read(span.tokens) for span in plan]
        for span, tokens in zip(plan, inputs, strict=True):
            self._memory.compute(span, tokens, result)
        self._tokens |= enumerate(result.tokens)
        for index in range(len(plan)):
            following = takewhile(lambda later: plan[later].draft_round, range(index + 1, len(plan)))
            self._accept(VERIFIED_BASE + index, [inputs[later][0] for later in following], result.tokens[index:])
        result.draft_tokens = self._proposed(plan)
        return result

    def run_ops(self, ops: InterStepOps) -> StepResult:
        self._propose(settled(ops.proposal, self._accepted.__getitem__))
        result = StepResult([], draft_tokens=self._proposed(ops.proposal))
        for (group, source, destination), copies in product(ops.copies, self._memory.copies.values()):
            copies[group][destination] = copies[group][source]
        for draw in ops.samples:
            first = len(result.tokens)
            self._memory.draw(draw, result)
            self._accept(DEFERRED_BASE + draw.slot, [each.token for each in draw.drafts], result.tokens[first:])
        return result

    def _propose(self, plan: StepPlan) -> None:
        """A proposer is often right, and otherwise gives 0."""
        for index, span in enumerate(plan):
            if span.is_proposed:
                before = plan[index - span.draft_round : index]
                likeliest = self._memory.predict(before[0], self._read([each.tokens[0] for each in before]))
                self._tokens[DRAFT_BASE + index] = likeliest if self._rng.random() < 0.7 else 0

    def _proposed(self, plan: StepPlan) -> list[int]:
        is_proposed = any(span.is_proposed for span in plan)
        return [self._tokens.get(DRAFT_BASE + index, 0) for index in range(len(plan) * is_proposed)]

    def _read(self, tokens: list[int]) -> list[int]:
        return [token if token >= 0 else self._tokens[~token] for token in tokens]

    def _accept(self, place: int, drafts: list[int], sampled: list[int]) -> None:
        accepted = next((n for n, token in enumerate(drafts) if token != sampled[n]), len(drafts))
        self._accepted[place], self._tokens[place] = accepted, sampled[accepted]
