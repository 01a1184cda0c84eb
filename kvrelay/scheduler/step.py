"""All that the scheduler and the engine share."""

from dataclasses import dataclass

from kvrelay.protocol.events import Pages
from kvrelay.protocol.messages import Sampling


@dataclass(slots=True)
class Span:
    """The consecutive tokens of one sequence that a step computes.

    A token that the step before is still sampling stands as `~i`, where `i` is the index of that step's span.
    The device fills it in, so the host can plan one step ahead.
    """

    tokens: list[int]
    start: int  # the position of tokens[0]
    pages: Pages
    sampling: Sampling


StepPlan = list[Span]
StepResult = list[int]  # the token sampled after each span
