"""Runs steps on a GPU without ever waiting for it."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch

from kvrelay.engine.batch import Layout
from kvrelay.engine.device_work import DeviceWork, Later, OnBands
from kvrelay.engine.gpu.graphs import Graphs
from kvrelay.engine.gpu.staging import Shape, Staging
from kvrelay.engine.kernels.dense_attention import SHORTEST, STRIDE
from kvrelay.engine.kernels.product import TILE_ROWS
from kvrelay.scheduler.step import Chores, StepPlan, StepResult


class GpuRunner:
    @torch.inference_mode()
    def __init__(self, work: DeviceWork) -> None:
        model, sizes = work.model, work.sizes
        self._work, self._sizes, self._bands = work, sizes, range(len(work.caches) // sizes.band_layers)
        self._staging = Staging(model.ranks.shard.of(model.config), sizes)
        self._waiter = ThreadPoolExecutor(1, "step", torch.cuda.set_device, (sizes.device,))
        # Transfer libraries copy on the default stream, where they would wait for whole steps.
        self._stream, self._default_stream = torch.cuda.Stream(), torch.cuda.default_stream()
        self._stream.wait_stream(self._default_stream)
        with torch.cuda.stream(self._stream):
            self._graphs = Graphs(work.step, self._staging, sizes, capture=model.ranks.can_be_captured)
            self._warm_up(sizes.step_tokens)

    @torch.inference_mode()
    def launch(self, plan: StepPlan, on_bands: OnBands | None = None) -> Future[StepResult]:
        self._stream.wait_stream(self._default_stream)  # a copy from the host can return just before it has landed
        with torch.cuda.stream(self._stream):
            return self._await(self._launch(plan, on_bands))

    @torch.inference_mode()
    def do(self, chores: Chores) -> Future[StepResult]:
        self._stream.wait_stream(self._default_stream)
        with torch.cuda.stream(self._stream):
            return self._await(self._work.do(chores))

    def _launch(self, plan: StepPlan, on_bands: OnBands | None) -> Later:
        def report(bands: range) -> None:
            if on_bands:
                self._waiter.submit(_tell, _mark(), on_bands, bands)

        layout = Layout(plan, self._sizes.page_size, self._sizes.page_rows)
        staged = self._staging.divide(layout)
        states = None if layout.reads_all_rows or layout.embeds else self._graphs.replay(staged)
        if states is None:
            self._staging.upload(staged.shape, staged)
            states = self._work.step(
                self._work.furnish(self._staging.batch(staged.shape, staged.dense), layout), report
            )
        else:
            report(self._bands)  # a step this small has little to send
        return self._work.collect(plan, layout, states)

    def _await(self, later: Later) -> Future[StepResult]:
        return self._waiter.submit(_wait, _mark(), later)

    def _warm_up(self, most_rows: int) -> None:
        """Takes the memory that activations need, and compiles and plans for each size, before any request waits."""
        for rows in sorted({min(size, most_rows) for size in (*TILE_ROWS, most_rows)}):
            lengths = range(SHORTEST, rows + 1, STRIDE) if self._staging.uses_cudnn else ()
            shape = Shape(rows, min(rows, self._sizes.max_spans), 1, 1)
            self._staging.upload(shape, None)
            batch = self._staging.batch(shape, [slice(0, length) for length in lengths])
            batch.all_rows = True
            states = self._work.step(batch)
            if self._work.model.config.head == "tokens":
                self._work.model.logits(states[: TILE_ROWS[-1]])
        torch.cuda.synchronize()


def _mark() -> torch.cuda.Event:
    event = torch.cuda.Event(blocking=True)  # waiting for it sleeps, and does not spin
    event.record()
    return event


def _tell(stored: torch.cuda.Event, on_bands: OnBands, bands: range) -> None:
    stored.synchronize()
    on_bands(bands)


def _wait(done: torch.cuda.Event, later: Later) -> StepResult:
    done.synchronize()
    return later()
