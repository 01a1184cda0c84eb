"""Cache-aware routing: picks the node with the lowest expected TTFT, counting what the work costs other requests."""

from kvrelay.router.policies import Policy
from kvrelay.router.routing.costs import Costs, Fits
from kvrelay.router.routing.ranking import Ranking
from kvrelay.router.routing.roster import NodeView


class Cheapest(Policy):
    reads_caches = True

    def pick(self, ranking: Ranking[NodeView], fits: Fits, costs: Costs) -> list[NodeView]:
        if costs.decode and ranking.members[0].role == "prefill":
            return costs.best_prefills(costs.decode)
        return costs.best_decodes(ranking, fits)


POLICY = Cheapest
