"""Picks the nodes in turn. One that is full or late loses its turn."""

from random import Random
from weakref import WeakKeyDictionary

from kvrelay.router.policies import Policy
from kvrelay.router.routing.costs import Costs, Fits
from kvrelay.router.routing.ranking import Ranking
from kvrelay.router.routing.roster import NodeView


class RoundRobin(Policy):
    def __init__(self, dice: Random) -> None:
        super().__init__(dice)
        self._turns = WeakKeyDictionary[Ranking[NodeView], int]()  # a ranking goes with its last node

    def pick(self, ranking: Ranking[NodeView], fits: Fits, costs: Costs) -> list[NodeView]:
        turn = self._turns[ranking] = self._turns.get(ranking, -1) + 1
        return [ranking.members[turn % len(ranking)]]


POLICY = RoundRobin
