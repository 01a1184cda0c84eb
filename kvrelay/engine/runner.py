"""What the step loop asks of a device, and the runner that does it in plain torch on a CPU."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import torch
from torch import Tensor

from kvrelay.engine.batch import Batch, Layout
from kvrelay.engine.layers.attention import GatheredAttention
from kvrelay.engine.models.llama import Llama
from kvrelay.scheduler.step import StepPlan, StepResult


class Runner(Protocol):
    def launch(self, plan: StepPlan) -> Future[StepResult]:
        """Starts a step behind those launched before, without waiting. When it is done, its KV is in the pages."""
        ...


def next_tokens(model: Llama, batch: Batch, caches: list[Tensor], sampled: Tensor) -> Tensor:
    """One step. `sampled` carries tokens from each step to the next without a visit to the host."""
    tokens = torch.where(batch.tokens < 0, sampled.index_select(0, (~batch.tokens).clamp_(min=0)), batch.tokens)
    new_tokens = model.ops.sample(model.logits(tokens, batch, caches), batch.sampling)
    return sampled[: len(new_tokens)].copy_(new_tokens)


class CpuRunner:
    """Computes on a thread of its own, so that to the step loop a CPU is a device like any other."""

    def __init__(self, model: Llama, caches: list[Tensor], page_size: int, max_spans: int) -> None:
        self._model, self._caches, self._page_size = model, caches, page_size
        self._sampled = torch.zeros(max_spans, dtype=torch.int32)
        self._thread = ThreadPoolExecutor(1, "step", torch.set_num_threads, (torch.get_num_threads(),))

    def launch(self, plan: StepPlan) -> Future[StepResult]:
        return self._thread.submit(self._run, plan)

    @torch.inference_mode()
    def _run(self, plan: StepPlan) -> StepResult:
        batch = host_batch(Layout(plan, self._page_size))
        return next_tokens(self._model, batch, self._caches, self._sampled).tolist()


def host_batch(layout: Layout) -> Batch:
    return Batch(
        tokens=torch.from_numpy(layout.tokens),
        positions=torch.from_numpy(layout.positions),
        kv_rows=torch.from_numpy(layout.kv_rows).long(),
        last_rows=None if layout.only_single_tokens else torch.from_numpy(layout.last_rows),
        sampling=torch.from_numpy(layout.sampling),
        attend=GatheredAttention(layout, torch.device("cpu")),
    )
