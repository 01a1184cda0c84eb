"""Picks any node."""

from kvrelay.router.costs import Costs, Fits
from kvrelay.router.policies import Policy
from kvrelay.router.ranking import Ranking
from kvrelay.router.roster import NodeView


class AtRandom(Policy):
    def pick(self, ranking: Ranking, fits: Fits, costs: Costs) -> list[NodeView]:
        return [self.dice.choice(ranking.members)]


POLICY = AtRandom
