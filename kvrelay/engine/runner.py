"""The step executor: the step loop's interface to a device, and its implementation for a CPU."""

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
    """Runs a `ModelRunner`'s work in the order of the calls, without making the caller wait for the device."""

    def launch(self, plan: StepPlan, on_bands: OnBands | None = None) -> Future[StepResult]:
        """Starts a step.

        `on_bands` is called as each band of layers has its KV in the pages: once for each band, on another thread, and
        before the step is done.
        """
        ...

    def do(self, chores: Chores) -> Future[StepResult]: ...

    def between_steps(self, launch: Callable[[], Callable[[], T]]) -> Future[T]:
        """Starts any other work on the device. The function that `launch` returns is called once that is done."""
        ...


class CpuRunner:
    """Computes on a thread of its own, so that the step loop can treat a CPU like any other device."""

    def __init__(self, runner: DeviceWork) -> None:
        self._runner = runner
        self._thread = ThreadPoolExecutor(1, "step", torch.set_num_threads, (torch.get_num_threads(),))

    def launch(self, plan: StepPlan, on_bands: OnBands | None = None) -> Future[StepResult]:
        return self.between_steps(partial(self._runner.step, plan, on_bands))

    def do(self, chores: Chores) -> Future[StepResult]:
        return self.between_steps(partial(self._runner.do, chores))

    def between_steps(self, launch: Callable[[], Callable[[], T]]) -> Future[T]:
        return self._thread.submit(torch.inference_mode()(lambda: launch()()))
