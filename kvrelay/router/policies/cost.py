"""Cache-aware routing: picks the node with the lowest expected TTFT, counting what the work costs other requests."""

from kvrelay.router.policies import Policy
from kvrelay.router.routing.costs import Costs, Fits
from kvrelay.router.routing.ranking import Ranking
from kvrelay.router.routing.roster import NodeView


class Cheapest(Policy):
    reads_caches = True

    def pick(self, ranking: Ranking[NodeView], fits: Fits, costs: Costs) -> list[NodeView]:
        return costs.cheapest(ranking, fits)


POLICY = Cheapest
