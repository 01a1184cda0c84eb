"""In-process nodes with pipeline stages. Each stage is a thread, and queues stand in for `torch.distributed`."""

from concurrent.futures import Future
from contextlib import contextmanager
from queue import SimpleQueue
from threading import Barrier, Thread
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from kvrelay.checkpoint.parallel_config import ParallelConfig
from kvrelay.engine.layers.parallel import ParallelGroups
from kvrelay.node.rank import RankWorker
from kvrelay.node.rank_group import RankGroup

_SECONDS = 600  # only turns a hang into a failure


class _Meeting:
    def __init__(self, size):
        self._values, self._barrier = [None] * size, Barrier(size, timeout=_SECONDS)

    def gather(self, rank, value):
        self._values[rank] = value
        self._barrier.wait()
        values = list(self._values)
        self._barrier.wait()
        return values


class _QueueLinks:
    is_nccl = False

    def __init__(self, rank, node):
        self.rank, self._node = lambda: rank, node

    def receive(self, into):
        sent = self._node.activations[self.rank()].get(timeout=_SECONDS)
        assert sent.shape == into.shape
        into.copy_(sent)

    def send(self, x):
        self._node.activations[self.rank() - 1].put(x.clone())

    def broadcast_from_last(self, x):
        x.copy_(self._node.steps.gather(self.rank(), x.clone())[0])


class _ThreadGroup(RankGroup):
    def __init__(self, parallel, node):
        self.parallel, self._node = parallel, node

    def new_model_groups(self, *_):
        return ParallelGroups(pipeline=_QueueLinks(self.rank, self._node), gather_from_stages=self.all_gather)

    def exchange_at_startup(self, _name, value):
        return self.all_gather(value)

    def all_gather(self, data):
        return self._node.commands.gather(self.rank, data)

    def all_reduce_min(self, table):
        return np.min(self._node.loop.gather(self.rank, table), axis=0)

    def send_order(self, order):
        for orders in self._node.orders[1:]:
            orders.put(order)


@contextmanager
def with_stages(prefill, decode):
    """Within it, each `InProcessNodes` has these numbers of stages. A node's `rank.others` are its earlier stages."""
    nodes = []

    def start(settings, _group, *rest):
        size = (prefill, decode)[len(nodes) % 2]
        meetings = {name: _Meeting(size) for name in ("steps", "commands", "loop")}
        queues = {name: [SimpleQueue() for _ in range(size)] for name in ("orders", "activations")}
        nodes.append(node := SimpleNamespace(**meetings, **queues))
        if size == 1:
            return RankWorker(settings, RankGroup(), *rest)
        first, *groups = (_ThreadGroup(ParallelConfig(pp=size, rank=rank), node) for rank in range(size))
        others = [Future() for _ in groups]

        def follow(group, started):
            started.set_result(rank := RankWorker(settings, group, *rest))
            for order in iter(node.orders[group.rank].get, None):
                rank.run_order(order, print)

        for arguments in zip(groups, others, strict=True):
            Thread(target=follow, args=arguments, daemon=True).start()
        rank = RankWorker(settings, first, *rest)
        rank.others = [each.result(_SECONDS) for each in others]
        return rank

    with (
        patch("tests.support.in_process_nodes.RankWorker", start),
        patch("kvrelay.engine.pipeline.StageLinks", lambda links, _device: links),
    ):
        yield
    for orders in (each for node in nodes for each in node.orders):
        orders.put(None)
