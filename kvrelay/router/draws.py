"""The pairing policies that look at no cache."""

from random import Random

from kvrelay.router.ranking import Ranking
from kvrelay.router.roster import NodeView
from kvrelay.settings import PairingPolicy


def draw(policy: PairingPolicy, ranking: Ranking, dice: Random) -> list[NodeView]:
    """The nodes to try first. One that is full or late loses its turn."""
    nodes = ranking.members
    if policy == "round_robin":
        drawn = [nodes[ranking.turns % len(nodes)]]
        ranking.turns += 1
    else:
        drawn = dice.sample(nodes, min(len(nodes), 2 if policy == "power_of_two" else 1))
    return sorted(filter(ranking.is_at_ease, drawn), key=lambda node: node.load)
