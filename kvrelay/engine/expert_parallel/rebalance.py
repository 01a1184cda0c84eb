"""Expert-parallel load balancing (EPLB) while serving: moves experts, and copies hot ones into the spare slots."""

import logging
from statistics import fmean
from typing import NamedTuple

import torch
from torch import distributed

from kvrelay.engine.expert_parallel.layer import ExpertExchange, ExpertParallelMoE
from kvrelay.engine.expert_parallel.placement import imbalance, rebalanced

log = logging.getLogger(__name__)

_MIN_GAIN = 1.05  # a smaller one may be noise, and is not worth the copies


class _LayerResult(NamedTuple):
    moves: int
    imbalance_before: float
    imbalance_after: float


class Rebalancer:
    """After every `interval` steps, it rebalances one layer before each of the next steps, so that no pause is long.

    All ranks count the same steps and sum the same loads, so they come to the same plan without a leader.
    """

    def __init__(self, exchange: ExpertExchange, interval: int, is_first_rank: bool) -> None:
        assert exchange.groups.experts is not None
        self._layers, self._group, self._lock = exchange.layers, exchange.groups.experts, exchange.placement_lock
        self._interval, self._logs, self._steps = interval, is_first_rank, 0
        self._counted = {layer: layer.loads.clone() for layer in self._layers}  # when each was last rebalanced
        self._round: list[_LayerResult] = []
        self._connect()

    def before_step(self) -> None:
        """A collective, in some steps."""
        turn = self._steps % (self._interval + len(self._layers)) - self._interval
        self._steps += 1
        if turn < 0:
            return
        is_free = self._lock.acquire(blocking=False)
        try:
            self._rebalance(self._layers[turn], is_free)
        finally:
            if is_free:
                self._lock.release()
        if turn == len(self._layers) - 1:
            self._end_round()

    def _connect(self) -> None:
        """NCCL connects ranks at their first collective of a kind, which would stall every stream for seconds."""
        sent = self._layers[0].loads.new_zeros(self._group.size())
        distributed.all_reduce(sent, group=self._group)
        distributed.all_to_all_single(torch.empty_like(sent), sent, group=self._group)

    def _rebalance(self, layer: ExpertParallelMoE, is_free: bool) -> None:
        """Nothing moves while an admin command on any rank, such as a save, reads the weights."""
        sums = torch.cat([layer.loads - self._counted[layer], layer.loads.new_full([1], not is_free)])
        distributed.all_reduce(sums, group=self._group)
        if (on_host := sums.cpu().numpy())[-1]:
            return
        self._counted[layer].copy_(layer.loads)
        loads, old = on_host[:-1], layer.slots.placement
        new = rebalanced(old, loads)
        before, after = imbalance(old, loads), imbalance(new, loads)
        if before < _MIN_GAIN * after:
            self._round.append(_LayerResult(0, before, before))
            return
        self._round.append(_LayerResult(layer.slots.move(new, self._group), before, after))
        if sums.is_cuda:
            torch.cuda.current_stream().synchronize()  # admin commands read the weights on another stream

    def _end_round(self) -> None:
        results, self._round = self._round, []
        if self._logs and (moves := sum(each.moves for each in results)):
            before = fmean(each.imbalance_before for each in results)
            after = fmean(each.imbalance_after for each in results)
            log.info(
                "moved %d experts: the busiest rank's load goes from %.2f to %.2f times the mean", moves, before, after
            )
