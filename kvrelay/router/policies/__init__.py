"""Routing policies, for `--pairing`. Each module here is one, by the module's name, and its `POLICY` is the class."""

from abc import ABC, abstractmethod
from importlib import import_module
from random import Random

from kvrelay.router.routing.costs import Costs, Fits
from kvrelay.router.routing.ranking import Ranking
from kvrelay.router.routing.roster import NodeView


class Policy(ABC):
    """A router has one instance, which it asks for a sequence's decode node and then for its prefill node."""

    reads_caches = False  # if true, the router follows KV events and hashes prompts, so that `Costs` knows of prefixes

    def __init__(self, dice: Random) -> None:
        self.dice = dice  # seeded in a simulation

    @abstractmethod
    def pick(self, ranking: Ranking[NodeView], fits: Fits, costs: Costs) -> list[NodeView]:
        """The nodes to try first, the best in front. `ranking` has at least one, and all are of one role.

        The router passes over those that are full, late, or that `fits` refuses, and goes on with the rest by load.
        """


def load_policy(name: str, dice: Random) -> Policy:
    kind: type[Policy] = import_module(f"{__name__}.{name}").POLICY
    return kind(dice)
