"""Runs steps on a GPU without ever waiting for it."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from kvrelay.engine.batch import Layout
from kvrelay.engine.gpu.graphs import Graphs
from kvrelay.engine.gpu.staging import Shape, Staging
from kvrelay.engine.kernels.dense_attention import SHORTEST, STRIDE
from kvrelay.engine.kernels.product import TILE_ROWS
from kvrelay.engine.models.llama import Llama
from kvrelay.engine.runner import OnBands, next_tokens
from kvrelay.engine.sizing import Sizes
from kvrelay.scheduler.step import StepPlan, StepResult


class GpuRunner:
    @torch.inference_mode()
    def __init__(self, model: Llama, caches: list[Tensor], sizes: Sizes) -> None:
        self._sizes, self._bands = sizes, range(len(caches) // sizes.band_layers)
        self._sampled = torch.zeros(sizes.max_spans, dtype=torch.int32, device=sizes.device)
        self._run = partial(next_tokens, model, caches, sizes.band_layers, self._sampled)
        self._staging = Staging(model.ranks.shard.of(model.config), sizes)
        self._waiter = ThreadPoolExecutor(1, "step", torch.cuda.set_device, (sizes.device,))
        # Transfer libraries copy on the default stream, where they would wait for whole steps.
        self._stream, self._default_stream = torch.cuda.Stream(), torch.cuda.default_stream()
        self._stream.wait_stream(self._default_stream)
        with torch.cuda.stream(self._stream):
            self._graphs = Graphs(self._run, self._staging, sizes, capture=model.ranks.can_be_captured)
            self._warm_up(sizes.step_tokens)

    @torch.inference_mode()
    def launch(self, plan: StepPlan, on_bands: OnBands | None = None) -> Future[StepResult]:
        self._stream.wait_stream(self._default_stream)  # a copy from the host can return just before it has landed
        with torch.cuda.stream(self._stream):
            return self._launch(plan, on_bands)

    def _launch(self, plan: StepPlan, on_bands: OnBands | None) -> Future[StepResult]:
        def report(bands: range) -> None:
            if on_bands:
                self._waiter.submit(_tell, _mark(), on_bands, bands)

        work = self._staging.divide(Layout(plan, self._sizes.page_size, self._sizes.page_rows))
        if self._graphs.replay(work):
            report(self._bands)  # a step this small has little to send
        else:
            self._staging.upload(work.shape, work)
            self._run(self._staging.batch(work.shape, work.dense), report)
        tokens = self._sampled[: len(plan)].to("cpu", non_blocking=True)
        return self._waiter.submit(_wait, _mark(), tokens)

    def _warm_up(self, most_rows: int) -> None:
        """Takes the memory that activations need, and compiles and plans for each size, before any request waits."""
        for rows in sorted({min(size, most_rows) for size in (*TILE_ROWS, most_rows)}):
            lengths = range(SHORTEST, rows + 1, STRIDE) if self._staging.uses_cudnn else ()
            shape = Shape(rows, min(rows, self._sizes.max_spans), 1, 1)
            self._staging.upload(shape, None)
            self._run(self._staging.batch(shape, [slice(0, length) for length in lengths]))
        torch.cuda.synchronize()


def _mark() -> torch.cuda.Event:
    event = torch.cuda.Event(blocking=True)  # waiting for it sleeps, and does not spin
    event.record()
    return event


def _tell(stored: torch.cuda.Event, on_bands: OnBands, bands: range) -> None:
    stored.synchronize()
    on_bands(bands)


def _wait(done: torch.cuda.Event, tokens: Tensor) -> StepResult:
    done.synchronize()
    return tokens.tolist()
