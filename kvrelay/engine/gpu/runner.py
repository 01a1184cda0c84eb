"""Runs steps on a GPU without ever waiting for it."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, TypeVar

import torch

from kvrelay.engine.device_work import DeviceWork
from kvrelay.engine.gpu.graphs import Graphs
from kvrelay.engine.kernels.product import TILE_ROWS
from kvrelay.engine.kernels.tall_product import FEWEST_ROWS
from kvrelay.engine.passes import OnBands, Passes
from kvrelay.engine.planner import GraphSize
from kvrelay.scheduler.step import Chores, StepPlan, StepResult

T = TypeVar("T")

_LAUNCH_SECONDS = 0.05  # the longest that the step loop waits for a step to be launched


class GpuRunner:
    """Launches all but decode steps on a thread of its own.

    CUDA blocks the launching thread once about 1,000 launches are pending, which for a deep model is less than two
    steps. So does model code that reads a tensor. The step loop must answer probes meanwhile. A decode step in a CUDA
    graph is a few launches, and is spared the 0.3 ms that the way through that thread can take.
    """

    def __init__(self, work: DeviceWork) -> None:
        self._work = work
        self._launcher = ThreadPoolExecutor(1, "launch", _settle_in, (work.sizes.device, torch.get_num_threads()))
        self._waiter = ThreadPoolExecutor(1, "step", torch.cuda.set_device, (work.sizes.device,))
        # Transfer libraries copy on the default stream, where they would wait for whole steps.
        self._stream, self._default_stream = torch.cuda.Stream(), torch.cuda.default_stream()
        self._launcher.submit(self._prepare).result()  # cuBLAS and cuDNN keep their handles and plans by thread
        self._has_graphs = all(passes.model.can_be_captured for passes in work.passes)
        self._on_launcher: Future[Any] | None = None  # the last work that needed that thread
        self._last_launch: Future[None] | None = None  # on that thread, which no later launch may overtake
        self._follows_other_work = False

    def launch(self, plan: StepPlan, on_bands: OnBands | None = None) -> Future[StepResult]:
        step = partial(self._work.step, plan, on_bands and partial(self._report, on_bands))
        is_decode = all(len(span.tokens) == 1 and not span.media for span in plan)
        return self._start(step, may_block=not (is_decode and self._has_graphs))

    def do(self, chores: Chores) -> Future[StepResult]:
        return self._start(partial(self._work.do, chores), may_block=False)

    def between_steps(self, launch: Callable[[], Callable[[], T]]) -> Future[T]:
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
                later = launch()
                self._waiter.submit(_finish, self._mark(), later, done)
        except Exception as error:
            done.set_exception(error)

    @torch.inference_mode()
    def _prepare(self) -> None:
        work = self._work
        self._stream.wait_stream(self._default_stream)
        with torch.cuda.stream(self._stream):
            for passes in work.passes:
                if passes.model.can_be_captured:
                    passes.replay = Graphs(passes.forward, passes.staging, work.sizes).replay
                self._warm_up(passes)
            if work.encoding:
                work.encoding.warm_up()
        torch.cuda.synchronize()

    def _report(self, on_bands: OnBands, bands: range) -> None:
        self._waiter.submit(_after, self._mark(), partial(on_bands, bands))

    def _mark(self) -> torch.cuda.Event:
        """Waiting for it sleeps, unless the node guesses: then the device idles until we wake, so a core spins."""
        event = torch.cuda.Event(blocking=self._work.sizes.guessing is None)
        event.record()
        return event

    def _warm_up(self, passes: Passes) -> None:
        """Takes the memory that activations need, and compiles and plans for each size, before any request waits."""
        sizes, staging = self._work.sizes, passes.staging
        largest = (*TILE_ROWS, FEWEST_ROWS - 1, sizes.step_tokens)  # of the steps that each kind of product takes
        for rows in sorted({min(size, sizes.step_tokens) for size in largest}):
            for shape in staging.shapes(GraphSize(rows, min(rows, sizes.max_spans), 1)):
                batch = staging.send(shape, None)
                batch.all_rows = True
                states = passes.forward(batch)
            if passes.model.config.head == "tokens":
                passes.model.logits(states[: TILE_ROWS[-1]])
        for planner in staging.planners:
            planner.warm_up(sizes.step_tokens)


def _settle_in(device: torch.device, threads: int) -> None:
    torch.cuda.set_device(device)
    torch.set_num_threads(threads)


def _after(event: torch.cuda.Event, later: Callable[[], T]) -> T:
    event.synchronize()
    return later()


def _finish(event: torch.cuda.Event, later: Callable[[], T], done: Future[T]) -> None:
    try:
        done.set_result(_after(event, later))
    except Exception as error:
        done.set_exception(error)
