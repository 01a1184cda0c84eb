"""The step executor: the step loop's interface to a device, and its implementation for a CPU."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Protocol, TypeVar

import torch

from kvrelay.engine.model_forward import BandCallback
from kvrelay.engine.model_runner import ModelRunner
from kvrelay.scheduler.step import InterStepOps, StepPlan, StepResult

T = TypeVar("T")


class StepExecutor(Protocol):
    """Runs a `ModelRunner`'s work in the order of the calls, without making the caller wait for the device."""

    def launch(self, plan: StepPlan, on_bands: BandCallback | None = None) -> Future[StepResult]:
        """Starts a step.

        `on_bands` is called as each band of layers has its KV in the pages: once for each band, on another thread, and
        before the step is done.
        """
        ...

    def launch_inter_step_ops(self, inter_step_ops: InterStepOps) -> Future[StepResult]: ...

    def run_between_steps(self, launch: Callable[[], Callable[[], T]]) -> Future[T]:
        """Starts any other work on the device. The function that `launch` returns is called once that is done."""
        ...


class CpuExecutor:
    """Computes on a thread of its own, so that the step loop can treat a CPU like any other device."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._thread = ThreadPoolExecutor(1, "step", torch.set_num_threads, (torch.get_num_threads(),))

    def launch(self, plan: StepPlan, on_bands: BandCallback | None = None) -> Future[StepResult]:
        return self.run_between_steps(partial(self._runner.run_step, plan, on_bands))

    def launch_inter_step_ops(self, inter_step_ops: InterStepOps) -> Future[StepResult]:
        return self.run_between_steps(partial(self._runner.run_inter_step_ops, inter_step_ops))

    def run_between_steps(self, launch: Callable[[], Callable[[], T]]) -> Future[T]:
        return self._thread.submit(torch.inference_mode()(lambda: launch()()))


def make_executor(runner: ModelRunner) -> StepExecutor:
    """Triton is slow to import, so only a node with a GPU imports the GPU's executor."""
    if runner.sizes.device.type == "cpu":
        return CpuExecutor(runner)
    from kvrelay.engine.gpu_executor import GpuExecutor

    return GpuExecutor(runner)
