"""What the step loop asks of a device, and the runner that does it in plain torch on a CPU."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Protocol, TypeVar

import torch

from kvrelay.engine.device_work import DeviceWork
from kvrelay.engine.passes import OnBands
from kvrelay.scheduler.step import Chores, StepPlan, StepResult

T = TypeVar("T")


class Runner(Protocol):
    def launch(self, plan: StepPlan, on_bands: OnBands | None = None) -> Future[StepResult]:
        """Starts a step behind all that was launched before, without waiting.

        As each band of layers has its KV in the pages, `on_bands` hears of it: once, on another thread, and before
        the step is done.
        """
        ...

    def do(self, chores: Chores) -> Future[StepResult]: ...

    def between_steps(self, launch: Callable[[], Callable[[], T]]) -> Future[T]:
        """Any other work for the device, in its turn. What `launch` returns is called once that is done."""
        ...


class CpuRunner:
    """Computes on a thread of its own, so that to the step loop a CPU is a device like any other."""

    def __init__(self, work: DeviceWork) -> None:
        self._work = work
        self._thread = ThreadPoolExecutor(1, "step", torch.set_num_threads, (torch.get_num_threads(),))

    def launch(self, plan: StepPlan, on_bands: OnBands | None = None) -> Future[StepResult]:
        return self.between_steps(partial(self._work.step, plan, on_bands))

    def do(self, chores: Chores) -> Future[StepResult]:
        return self.between_steps(partial(self._work.do, chores))

    def between_steps(self, launch: Callable[[], Callable[[], T]]) -> Future[T]:
        return self._thread.submit(torch.inference_mode()(lambda: launch()()))
