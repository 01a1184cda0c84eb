"""What a node has learned about the cost of grammars, and the cost classes that keep slow ones from quick ones."""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from kvrelay.node.grammars.fair_queue import Usage

MAX_SECONDS = 3


class CostClass(NamedTuple):
    """A class of grammar workers, with limits in CPU seconds. Slower work moves up a class, or fails in the last."""

    trial_seconds: float  # to compile a new grammar, and again for its first mask
    mask_seconds: float
    mean_mask_seconds: float
    niceness: int


COST_CLASSES = (
    CostClass(0.025, 0.05, 0.005, niceness=0),
    CostClass(0.25, 0.5, 0.05, niceness=5),
    CostClass(MAX_SECONDS, MAX_SECONDS, inf, niceness=5),
)


@dataclass(slots=True)
class GrammarCost:
    """The cost class of a grammar. All its sequences share this, so that only one of them has to exceed a limit."""

    cost_class: int = 0
    has_passed_trial: bool = False


@dataclass(eq=False, slots=True)
class RequestCost(Usage):
    """The cost class of a request, shared by its sequences. Their masks may get slower as their answers grow."""

    cost_class: int = 0
    _mean_mask_seconds: float = 0.0

    def note_mask(self, seconds: float) -> None:
        self._mean_mask_seconds += (seconds - self._mean_mask_seconds) / 8
        if self._mean_mask_seconds > COST_CLASSES[self.cost_class].mean_mask_seconds:
            self.cost_class += 1
