"""What the step loop asks of a device, and the runner that does it in plain torch on a CPU."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import torch

from kvrelay.engine.batch import Batch, Layout
from kvrelay.engine.device_work import DeviceWork, OnBands
from kvrelay.engine.layers.attention import GatheredAttention
from kvrelay.scheduler.step import Chores, StepPlan, StepResult


class Runner(Protocol):
    def launch(self, plan: StepPlan, on_bands: OnBands | None = None) -> Future[StepResult]:
        """Starts a step behind all that was launched before, without waiting.

        As each band of layers has its KV in the pages, `on_bands` hears of it: in order, on another thread, and
        before the step is done.
        """
        ...

    def do(self, chores: Chores) -> Future[StepResult]: ...


class CpuRunner:
    """Computes on a thread of its own, so that to the step loop a CPU is a device like any other."""

    def __init__(self, work: DeviceWork) -> None:
        self._work, self._sizes = work, work.sizes
        self._thread = ThreadPoolExecutor(1, "step", torch.set_num_threads, (torch.get_num_threads(),))

    def launch(self, plan: StepPlan, on_bands: OnBands | None = None) -> Future[StepResult]:
        return self._thread.submit(self._run, plan, on_bands)

    def do(self, chores: Chores) -> Future[StepResult]:
        return self._thread.submit(torch.inference_mode()(lambda: self._work.do(chores)()))

    @torch.inference_mode()
    def _run(self, plan: StepPlan, on_bands: OnBands | None) -> StepResult:
        work, layout = self._work, Layout(plan, self._sizes.page_size, self._sizes.page_rows)
        batch = Batch(
            tokens=torch.from_numpy(layout.tokens),
            positions=torch.from_numpy(layout.positions),
            kv_rows=torch.from_numpy(layout.kv_rows).long(),
            last_rows=None if layout.only_single_tokens else torch.from_numpy(layout.last_rows),
            sampling=torch.from_numpy(layout.sampling),
            attend=GatheredAttention(layout, work.caches[0]),
        )
        return work.collect(plan, layout, work.step(work.furnish(batch, layout), on_bands))()
