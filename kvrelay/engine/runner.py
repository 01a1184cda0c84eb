"""What the step loop asks of a device, and the runner that does it in plain torch on a CPU."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import torch
from torch import Tensor

from kvrelay.engine.batch import Batch, Layout
from kvrelay.engine.layers.attention import GatheredAttention
from kvrelay.engine.models.llama import Llama
from kvrelay.engine.sizing import Sizes
from kvrelay.scheduler.step import StepPlan, StepResult

OnBands = Callable[[range], None]


class Runner(Protocol):
    def launch(self, plan: StepPlan, on_bands: OnBands | None = None) -> Future[StepResult]:
        """Starts a step behind those launched before, without waiting.

        As each band of layers has its KV in the pages, `on_bands` hears of it: in order, on another thread, and
        before the step is done.
        """
        ...


def next_tokens(
    model: Llama, caches: list[Tensor], band_layers: int, sampled: Tensor, batch: Batch, on_bands: OnBands | None = None
) -> Tensor:
    """One step. `sampled` carries tokens from each step to the next without a visit to the host."""

    def on_stored(layers: int) -> None:
        if on_bands and layers % band_layers == 0:
            on_bands(range(layers // band_layers - 1, layers // band_layers))

    tokens = torch.where(batch.tokens < 0, sampled.index_select(0, (~batch.tokens).clamp_(min=0)), batch.tokens)
    new_tokens = model.ops.sample(model.logits(tokens, batch, caches, on_stored), batch.sampling)
    return sampled[: len(new_tokens)].copy_(new_tokens)


class CpuRunner:
    """Computes on a thread of its own, so that to the step loop a CPU is a device like any other."""

    def __init__(self, model: Llama, caches: list[Tensor], sizes: Sizes) -> None:
        self._model, self._caches, self._sizes = model, caches, sizes
        self._sampled = torch.zeros(sizes.max_spans, dtype=torch.int32)
        self._thread = ThreadPoolExecutor(1, "step", torch.set_num_threads, (torch.get_num_threads(),))

    def launch(self, plan: StepPlan, on_bands: OnBands | None = None) -> Future[StepResult]:
        return self._thread.submit(self._run, plan, on_bands)

    @torch.inference_mode()
    def _run(self, plan: StepPlan, on_bands: OnBands | None) -> StepResult:
        layout = Layout(plan, self._sizes.page_size, self._sizes.page_rows)
        batch = Batch(
            tokens=torch.from_numpy(layout.tokens),
            positions=torch.from_numpy(layout.positions),
            kv_rows=torch.from_numpy(layout.kv_rows).long(),
            last_rows=None if layout.only_single_tokens else torch.from_numpy(layout.last_rows),
            sampling=torch.from_numpy(layout.sampling),
            attend=GatheredAttention(layout, self._caches[0]),
        )
        return next_tokens(self._model, self._caches, self._sizes.band_layers, self._sampled, batch, on_bands).tolist()
