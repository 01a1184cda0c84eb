"""Lockstep: all replicas of a data-parallel node begin each step together, and in the same way."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from kvrelay.engine.batch import StagedStep
from kvrelay.engine.expert_parallel.agreement import ANY_GRAPH, StepShape
from kvrelay.engine.expert_parallel.layer import ExpertExchange
from kvrelay.engine.expert_parallel.rebalance import Rebalancer
from kvrelay.engine.sizing import EngineSizes


class Graphs(Protocol):
    def fitting(self, staged: StagedStep) -> int: ...
    def replay_first(self, graphs: int, staged: StagedStep | None) -> Tensor: ...


class Lockstep:
    """NCCL requires that all ranks replay the graph of one capture, or that none replays any.

    So the replicas take the first graph that all their steps fit. Otherwise each launches its own step eagerly.
    """

    def __init__(self, exchange: ExpertExchange, sizes: EngineSizes) -> None:
        self.graphs: Graphs | None = None  # set once they are captured
        self._exchange = exchange
        assert exchange.groups.agreement is not None
        self._agreement, exchange.most_rows = exchange.groups.agreement, None
        interval = sizes.expert_parallel.rebalance_steps
        self._rebalancer = Rebalancer(exchange, interval, sizes.parallel.rank == 0) if interval else None

    def begin(self, staged: StagedStep, rows: int, must_run_eagerly: bool) -> Tensor | None:
        """Returns the hidden states if the step has been replayed from a graph. If not, the caller launches it."""
        fitting = self.graphs.fitting(staged) if self.graphs and not must_run_eagerly else 0
        return self._begin(self._agreement.agree(StepShape(rows, fitting)), staged)

    def join(self) -> bool:
        """A step without tokens of our own, in which our experts serve the others. False if none had any either."""
        agreed = self._agreement.agree(StepShape(0, ANY_GRAPH))
        if agreed.rows and self._begin(agreed, None) is None:
            for layer in self._exchange.layers:
                layer.serve_others()
        return bool(agreed.rows)

    def join_until_all_are_idle(self) -> Callable[[], None]:
        """Ends the warm-up, which need not take the same number of steps on every replica. For `run_between_steps`."""
        while self.join():
            pass
        return lambda: None

    def _begin(self, agreed: StepShape, staged: StagedStep | None) -> Tensor | None:
        if self._rebalancer:
            self._rebalancer.before_step()
        self._exchange.most_rows = agreed.rows
        if not (self.graphs and agreed.graphs):
            return None
        return self.graphs.replay_first(agreed.graphs, staged)
