"""The step executor for a GPU, which launches work on a stream of its own and never makes the step loop wait for it."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, TypeVar

import torch

from kvrelay.engine.cuda_graphs import CudaGraphRunner
from kvrelay.engine.kernels.gemm.gated import GATED_GEMM_MIN_ROWS
from kvrelay.engine.kernels.gemm.splitk import TILE_ROWS
from kvrelay.engine.metadata import GraphSize
from kvrelay.engine.model_forward import BandCallback, ModelForward
from kvrelay.engine.model_runner import ModelRunner
from kvrelay.scheduler.step import InterStepOps, StepPlan, StepResult

T = TypeVar("T")

_LAUNCH_SECONDS = 0.05  # the longest that the step loop waits for a step to be launched


class GpuExecutor:
    """Launches decode steps on the caller's thread, and all others on a launcher thread.

    CUDA blocks the launching thread once about 1,000 launches are pending, which for a deep model is less than two
    steps. So does model code that reads a tensor. The step loop must answer probes meanwhile. A decode step in a CUDA
    graph is only a few launches, so it skips the launcher thread and the 0.3 ms that the switch can take.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._launcher = ThreadPoolExecutor(
            1, "launch", _init_launcher_thread, (runner.sizes.device, torch.get_num_threads())
        )
        self._waiter = ThreadPoolExecutor(1, "step", torch.cuda.set_device, (runner.sizes.device,))
        # Transfer libraries copy on the default stream, where they would wait for whole steps.
        self._stream, self._default_stream = torch.cuda.Stream(), torch.cuda.default_stream()
        self._launcher.submit(self._prepare).result()  # cuBLAS and cuDNN keep their handles and plans by thread
        self._has_graphs = all(forward.model.supports_cuda_graph for forward in runner.forwards)
        self._on_launcher: Future[Any] | None = None  # the last work that needed the launcher thread
        self._last_launch: Future[None] | None = None  # on the launcher thread; no later launch may overtake it
        self._follows_other_work = False

    def launch(self, plan: StepPlan, on_bands: BandCallback | None = None) -> Future[StepResult]:
        step = partial(self._runner.run_step, plan, on_bands and partial(self._report_bands, on_bands))
        is_decode = all(len(span.tokens) == 1 and not span.media for span in plan)
        return self._start(step, may_block=not (is_decode and self._has_graphs))

    def launch_inter_step_ops(self, inter_step_ops: InterStepOps) -> Future[StepResult]:
        return self._start(partial(self._runner.run_inter_step_ops, inter_step_ops), may_block=False)

    def run_between_steps(self, launch: Callable[[], Callable[[], T]]) -> Future[T]:
        """The next step is launched on the same thread as this work, as a profiler records only its own thread."""
        done = self._start(launch, may_block=True)
        self._follows_other_work = True
        return done

    def _start(self, launch: Callable[[], Callable[[], T]], may_block: bool) -> Future[T]:
        done = Future[T]()
        if may_block or self._follows_other_work:
            self._on_launcher = done
        if any(each and not each.done() for each in (self._on_launcher, self._last_launch)):
            self._follows_other_work, self._last_launch = False, self._launcher.submit(self._launch, launch, done)
            # Two threads that run Python at once would both be slow, as each of torch's calls gives up the GIL.
            wait([self._last_launch], _LAUNCH_SECONDS)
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
        """Captures the CUDA graphs and warms up."""
        runner = self._runner
        self._stream.wait_stream(self._default_stream)
        with torch.cuda.stream(self._stream):
            for model in runner.forwards:
                if model.model.supports_cuda_graph:
                    model.replay_graph = CudaGraphRunner(model.forward, model.packer, runner.sizes).replay
                self._warm_up(model)
            if runner.encoding:
                runner.encoding.warm_up()
        torch.cuda.synchronize()

    def _report_bands(self, on_bands: BandCallback, bands: range) -> None:
        self._waiter.submit(_wait_then, self._record_event(), partial(on_bands, bands))

    def _record_event(self) -> torch.cuda.Event:
        """Waiting for the event sleeps. With speculative decoding it spins, as the GPU idles until the host wakes."""
        event = torch.cuda.Event(blocking=self._runner.sizes.spec_config is None)
        event.record()
        return event

    def _warm_up(self, model: ModelForward) -> None:
        """Allocates the activations' memory, and compiles and plans kernels for each size, before any request waits."""
        sizes, packer = self._runner.sizes, model.packer
        largest = (*TILE_ROWS, GATED_GEMM_MIN_ROWS - 1, sizes.step_tokens)  # the most rows of each GEMM kernel
        for rows in sorted({min(size, sizes.step_tokens) for size in largest}):
            for layout in packer.layouts(GraphSize(rows, min(rows, sizes.max_spans), 1)):
                batch = packer.upload(layout, None)
                batch.all_rows = True
                states = model.forward(batch)
            if model.model.config.head == "tokens":
                model.model.compute_logits(states[: TILE_ROWS[-1]])
        for metadata_builder in packer.metadata_builders:
            metadata_builder.warm_up(sizes.step_tokens)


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
