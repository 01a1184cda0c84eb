"""Keeps the tasks under way, and has the ranks agree on each, so that all end a room in the same step."""

from collections.abc import Callable

import numpy as np

from kvrelay.protocol.events import Outcome, Task
from kvrelay.transfer.status import Progress, Status


class Agreement:
    """The tasks under way on one rank, and the all-reduce by which all ranks learn their outcomes in the same step.

    Every rank adds the same tasks in the same order, so their rows line up. Each column is reduced with MIN.
    """

    def __init__(self, rank: int, minimum: Callable[[np.ndarray], np.ndarray]) -> None:
        self._rank, self._minimum = rank, minimum
        self._tasks: list[tuple[Task, Progress]] = []

    def __bool__(self) -> bool:
        return bool(self._tasks)

    @property
    def waits_for_others(self) -> bool:
        """Whether this rank has finished a task. Nothing wakes it when the other ranks finish, so it must poll."""
        return any(progress.over for _, progress in self._tasks)

    def add(self, task: Task, progress: Progress) -> None:
        self._tasks.append((task, progress))

    def rows(self) -> np.ndarray:
        """[tasks, 5]: status, is over, no write may still land, the rank if it has failed, and pages done."""
        return np.array([self._row(progress) for _, progress in self._tasks], np.int32)

    def reach(self) -> list[Outcome]:
        """A collective. Returns the tasks that have succeeded on all ranks or failed on any."""
        rows = self._minimum(self.rows()).tolist()
        outcomes = []
        for (task, progress), (status, over, all_landed, failed_rank, pages) in zip(self._tasks, rows, strict=True):
            if status == Status.FAILED:
                error = progress.error or f"it failed on rank {failed_rank}, whose log says why"
                outcomes.append(Outcome(task, error, bool(over), may_still_land=not all_landed))
            elif status == Status.SUCCESS:
                outcomes.append(Outcome(task, pages=pages, dropped=progress.dropped, result=progress.result))
        self._tasks = [entry for entry, (_, over, *_) in zip(self._tasks, rows, strict=True) if not over]
        return outcomes

    def _row(self, progress: Progress) -> tuple[int, ...]:
        over = progress.over  # read first, as it is written last
        failed = progress.error is not None
        status = Status.FAILED if failed else Status.SUCCESS if over else Status.TRANSFERRING
        return status, over, not progress.may_still_land, self._rank if failed else 2**31 - 1, progress.pages
