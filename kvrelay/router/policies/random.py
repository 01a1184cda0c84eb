"""Picks any node."""

from kvrelay.router.policies import Policy
from kvrelay.router.routing.costs import Costs, Fits
from kvrelay.router.routing.ranking import Ranking
from kvrelay.router.routing.roster import NodeView


class AtRandom(Policy):
    def pick(self, ranking: Ranking[NodeView], fits: Fits, costs: Costs) -> list[NodeView]:
        return [self.dice.choice(ranking.members)]


POLICY = AtRandom
