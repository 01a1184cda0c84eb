"""What a step and the chores between steps compute, on any device. Runners decide how that is launched."""

from collections.abc import Callable

import numpy as np
import torch

from kvrelay.engine.batch import Layout
from kvrelay.engine.drafting import Drafter
from kvrelay.engine.drawing import Drawer
from kvrelay.engine.kv_memory import KvMemory
from kvrelay.engine.media.encoding import Encoding
from kvrelay.engine.models import Model
from kvrelay.engine.passes import OnBands, Passes
from kvrelay.engine.readings import Read
from kvrelay.engine.sizing import Sizes
from kvrelay.engine.transit import download
from kvrelay.scheduler.step import DRAFTED, DRAWN, NO_TOKEN, NON_FINITE, Chores, StepPlan, StepResult

Later = Callable[[], StepResult]  # to be called once the device is done


class DeviceWork:
    def __init__(
        self, model: Model, draft: Model | None, memory: KvMemory, sizes: Sizes, encoding: Encoding | None = None
    ) -> None:
        self.sizes, self._model, self._memory, self.encoding = sizes, model, memory, encoding
        # It carries tokens to a later pass without a visit to the host; see `Span`.
        self._carried = carried = torch.zeros(DRAFTED + sizes.max_spans + 1, dtype=torch.int32, device=sizes.device)
        # float16 holds a bfloat16 logit exactly, with three more bits for a penalty, and samples as quickly.
        dtype = torch.float16 if sizes.precision.dtype.itemsize == 2 else torch.float32
        kept = torch.empty(sizes.kept_rows, model.config.vocab_size, dtype=dtype, device=sizes.device)
        self._drawer = Drawer(kept, carried[DRAWN:], model.ops.sample)
        self._own = Passes(model, memory.own, carried, carried, kept)
        self._drafter = Drafter(draft, memory.drafts, carried, model, sizes) if draft else None
        self.passes: list[Passes] = [self._own, *filter(None, [self._drafter])]

    def step(self, plan: StepPlan, on_bands: OnBands | None) -> Later:
        if self._drafter:
            self._drafter.guess(plan, on_bands)
        layout = Layout(plan, self.sizes.page_size)
        layout.media = self.encoding.rows(layout) if self.encoding else None
        states = self._own.run(layout, on_bands)
        tokens, reads = download(self._carried[: len(plan)]), {}
        drafted = download(self._carried[DRAFTED:][: len(plan)]) if self._drafter else torch.zeros(0)
        for index, reading in layout.readings.items():
            first = int(layout.first_rows[index]) if layout.reads_all_rows else index
            reads[index] = Read(self._model, states[first : first + len(plan[index].tokens)], reading)

        def result() -> StepResult:
            failed = np.flatnonzero(tokens.numpy() == NO_TOKEN).tolist()
            failed += [index for index, read in reads.items() if not read.is_finite()]
            details = {index: read.details() for index, read in reads.items()}
            return StepResult(tokens.tolist(), details, dict.fromkeys(failed, NON_FINITE), drafted.tolist())

        return result

    def do(self, chores: Chores) -> Later:
        for store in self._memory.stores:
            for source, destination in chores.tail_copies if store.is_tail else chores.copies:
                store.pages[:, :, destination] = store.pages[:, :, source]
        if chores.copies or chores.tail_copies:  # the first rank lets those pages go once it is done, so all must be
            self._model.ranks.sum(torch.zeros(1, device=self.sizes.device))
        return self._drawer.draw(chores.draws)
