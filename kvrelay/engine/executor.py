"""The step executors for a CPU and a GPU: the threads and streams that keep the step loop from waiting for a device."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeVar

import torch

from kvrelay.engine.model_forward import BandCallback
from kvrelay.engine.model_runner import ModelRunner
from kvrelay.scheduler.step import InterStepOps, StepPlan, StepResult

T = TypeVar("T")

_LAUNCH_SECONDS = 0.05  # the longest that the step loop waits for a step to be launched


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


class GpuExecutor:
    """Launches decode steps on the caller's thread, and all others on a launcher thread.

    CUDA blocks the launching thread once about 1,000 launches are pending, which for a deep model is less than two
    steps. So does model code that reads a tensor. The step loop must answer probes meanwhile. A decode step in a CUDA
    graph is only a few launches, so it skips the launcher thread and the 0.3 ms that the switch can take.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        device, threads = runner.sizes.device, torch.get_num_threads()
        self._launcher = ThreadPoolExecutor(1, "launch", _init_launcher_thread, (device, threads))
        self._waiter = ThreadPoolExecutor(1, "step", torch.cuda.set_device, (device,))
        # Transfer libraries copy on the default stream, where they would wait for whole steps.
        self._stream, self._default_stream = torch.cuda.Stream(), torch.cuda.default_stream()
        self._launcher.submit(self._prepare).result()  # cuBLAS and cuDNN keep their handles and plans by thread
        self._has_graphs = runner.decodes_without_blocking
        self._on_launcher: Future[Any] | None = None  # the last work that needed the launcher thread
        self._last_launch: Future[None] | None = None  # on the launcher thread; no later launch may overtake it
        self._last_work: Future[Any] | None = None  # the result of the last work that was started, on either thread
        self._follows_other_work = False
        self._last_step_end = self._record_event()

    def launch(self, plan: StepPlan, on_bands: BandCallback | None = None) -> Future[StepResult]:
        step = partial(self._run_timed_step, plan, on_bands and partial(self._report_bands, on_bands))
        return self._start(step, self._may_block(plan))

    def launch_inter_step_ops(self, inter_step_ops: InterStepOps) -> Future[StepResult]:
        may_block = bool(inter_step_ops.proposal) and self._may_block(inter_step_ops.proposal)
        return self._start(partial(self._runner.run_inter_step_ops, inter_step_ops), may_block)

    def run_between_steps(self, launch: Callable[[], Callable[[], T]]) -> Future[T]:
        """The next step is launched on the same thread as this work, as a profiler records only its own thread."""
        done = self._start(launch, may_block=True)
        self._follows_other_work = True
        return done

    def _run_timed_step(self, plan: StepPlan, on_bands: BandCallback | None) -> Callable[[], StepResult]:
        get_result = self._runner.run_step(plan, on_bands)
        before, end = self._last_step_end, self._record_event()
        self._last_step_end = end
        return lambda: replace(get_result(), interval=before.elapsed_time(end) / 1000)

    def _may_block(self, plan: StepPlan) -> bool:
        if self._runner.lockstep:  # it waits for the other replicas
            return True
        is_decode = all(len(span.tokens) == 1 and not span.media for span in plan)
        return not (is_decode and self._has_graphs) or self._runner.waits_for_acceptance(plan)

    def _start(self, launch: Callable[[], Callable[[], T]], may_block: bool) -> Future[T]:
        earlier = [self._last_work] if self._last_work and not self._last_work.done() else []
        done = self._last_work = Future[T]()
        if may_block or self._follows_other_work:
            self._on_launcher = done
        if any(each and not each.done() for each in (self._on_launcher, self._last_launch)):
            self._follows_other_work, self._last_launch = False, self._launcher.submit(self._launch, launch, done)
            # Two threads that run Python at once would both be slow, as each of torch's calls gives up the GIL.
            # But the tokens of the step before do not wait for this launch.
            wait([self._last_launch, *earlier], _LAUNCH_SECONDS, FIRST_COMPLETED)
        else:
            self._launch(launch, done)
        return done

    @torch.inference_mode()
    def _launch(self, launch: Callable[[], Callable[[], T]], done: Future[T]) -> None:
        try:
            self._stream.wait_stream(self._default_stream)  # a copy from the host can return just before it has landed
            with torch.cuda.stream(self._stream):
                get_result = launch()
                self._waiter.submit(_finish, self._record_event(), get_result, done)
        except Exception as error:
            done.set_exception(error)

    @torch.inference_mode()
    def _prepare(self) -> None:
        from kvrelay.engine.cuda_graphs import capture_and_warm_up  # needs Triton, which is slow to import

        runner = self._runner
        self._stream.wait_stream(self._default_stream)
        with torch.cuda.stream(self._stream):
            for model_forward in runner.forwards:
                capture_and_warm_up(model_forward, runner.sizes)
            if runner.media_encoder:
                runner.media_encoder.warm_up()
        torch.cuda.synchronize()

    def _report_bands(self, on_bands: BandCallback, bands: range) -> None:
        self._waiter.submit(_wait_then, self._record_event(), partial(on_bands, bands))

    def _record_event(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True, blocking=True)  # blocking, so that waiting for it sleeps
        event.record()
        return event


def make_executor(runner: ModelRunner) -> StepExecutor:
    return CpuExecutor(runner) if runner.sizes.device.type == "cpu" else GpuExecutor(runner)


def _init_launcher_thread(device: torch.device, threads: int) -> None:
    torch.cuda.set_device(device)
    torch.set_num_threads(threads)


def _wait_then(event: torch.cuda.Event, get_result: Callable[[], T]) -> T:
    event.synchronize()
    return get_result()


def _finish(event: torch.cuda.Event, get_result: Callable[[], T], done: Future[T]) -> None:
    try:
        done.set_result(_wait_then(event, get_result))
    except Exception as error:
        done.set_exception(error)
