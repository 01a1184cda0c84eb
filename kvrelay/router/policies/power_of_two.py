"""Picks the less loaded of two random nodes."""

from kvrelay.router.policies import Policy
from kvrelay.router.routing.costs import Costs, Fits
from kvrelay.router.routing.ranking import Ranking
from kvrelay.router.routing.roster import NodeView


class PowerOfTwo(Policy):
    def pick(self, ranking: Ranking[NodeView], fits: Fits, costs: Costs) -> list[NodeView]:
        return sorted(self.dice.sample(ranking.members, min(2, len(ranking))), key=lambda node: node.load)


POLICY = PowerOfTwo
