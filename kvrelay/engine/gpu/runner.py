"""Runs steps on a GPU without ever waiting for it."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from kvrelay.engine.batch import Layout
from kvrelay.engine.gpu.graphs import Graphs
from kvrelay.engine.gpu.staging import Shape, Staging
from kvrelay.engine.kernels.dense_attention import SHORTEST, STRIDE
from kvrelay.engine.models.llama import Llama
from kvrelay.engine.runner import next_tokens
from kvrelay.engine.sizing import Sizes
from kvrelay.scheduler.step import StepPlan, StepResult


class GpuRunner:
    @torch.inference_mode()
    def __init__(self, model: Llama, caches: list[Tensor], sizes: Sizes) -> None:
        self._page_size = sizes.page_size
        self._sampled = torch.zeros(sizes.max_spans, dtype=torch.int32, device=sizes.device)
        self._run = partial(next_tokens, model, caches=caches, sampled=self._sampled)
        self._staging = Staging(model.config, sizes)
        self._graphs = Graphs(self._run, self._staging, sizes)
        self._waiter = ThreadPoolExecutor(1, "step")
        self._run_largest_step(sizes.step_tokens)

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> Future[StepResult]:
        work = self._staging.divide(Layout(plan, self._page_size))
        if not self._graphs.replay(work):
            self._staging.upload(work.shape, work)
            self._run(self._staging.batch(work.shape, work.dense))
        tokens = self._sampled[: len(plan)].to("cpu", non_blocking=True)
        done = torch.cuda.Event(blocking=True)
        done.record()
        return self._waiter.submit(_wait, done, tokens)

    def _run_largest_step(self, rows: int) -> None:
        """Takes the memory that activations need, and has cuDNN plan each length, before any request waits for it."""
        lengths = range(SHORTEST, rows + 1, STRIDE) if self._staging.uses_cudnn else ()
        shape = Shape(rows, 1, 0, 1)
        self._staging.upload(shape, None)
        self._run(self._staging.batch(shape, [slice(0, length) for length in lengths]))
        torch.cuda.synchronize()


def _wait(done: torch.cuda.Event, tokens: Tensor) -> StepResult:
    done.synchronize()
    return tokens.tolist()
