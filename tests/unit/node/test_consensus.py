import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from kvrelay.node.interfaces import TaskConsensus
from kvrelay.protocol.events import TaskOutcome, TaskProgress


class Ranks:
    """Three ranks with one task. Each runs the collective on a thread of its own."""

    def __init__(self):
        self.tables, self.barrier = [], threading.Barrier(3, timeout=60)
        self.by_rank, self.progress = (
            [TaskConsensus(n, self.minimum) for n in range(3)],
            [TaskProgress() for _ in range(3)],
        )
        for consensus, progress in zip(self.by_rank, self.progress, strict=True):
            consensus.add("task", progress)

    def minimum(self, table):
        self.tables.append(table)
        self.barrier.wait()
        return np.min(self.tables[-3:], axis=0)

    def agree(self):
        with ThreadPoolExecutor(3) as threads:
            return list(threads.map(TaskConsensus.agree, self.by_rank))


def test_a_task_succeeds_only_when_it_has_on_every_rank():
    ranks = Ranks()
    ranks.progress[0].over = ranks.progress[1].over = True
    assert (ranks.agree(), ranks.by_rank[0].waits_for_others) == ([[]] * 3, True)
    ranks.progress[2].over = True
    assert (ranks.agree(), any(ranks.by_rank)) == ([[TaskOutcome("task")]] * 3, False)


def test_a_failure_on_one_rank_is_known_to_all_at_once_but_is_over_only_when_all_have_stopped():
    ranks = Ranks()
    ranks.progress[2].error, ranks.progress[2].may_still_land, ranks.progress[2].over = "no route", True, True
    told = "it failed on rank 2, whose log says why"
    assert ranks.agree() == [[TaskOutcome("task", error, False, True)] for error in (told, told, "no route")]
    ranks.progress[0].over = ranks.progress[1].over = True
    assert (ranks.agree()[0], any(ranks.by_rank)) == ([TaskOutcome("task", told, True, True)], False)
