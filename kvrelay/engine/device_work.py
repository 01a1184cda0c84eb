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
    """The model runner: computes steps, and the operations between them, on any device.

    No method waits for the device. A `StepExecutor` chooses the thread and the stream that they run on.
    """

    def __init__(
        self, model: Model, draft: Model | None, memory: KvMemory, sizes: Sizes, encoding: Encoding | None = None
    ) -> None:
        self.sizes, self._model, self._memory, self.encoding = sizes, model, memory, encoding
        # Sampled tokens stay here for the next forward pass, so that they need no round trip to the host; see `Span`.
        self._device_tokens = device_tokens = torch.zeros(
            DRAFTED + sizes.max_spans + 1, dtype=torch.int32, device=sizes.device
        )
        # float16 holds a bfloat16 logit exactly, with three more bits for a penalty, and samples as quickly.
        dtype = torch.float16 if sizes.precision.dtype.itemsize == 2 else torch.float32
        saved_logits = torch.empty(sizes.kept_rows, model.config.vocab_size, dtype=dtype, device=sizes.device)
        self._deferred_sampler = Drawer(saved_logits, device_tokens[DRAWN:], model.ops.sample)
        self._target = Passes(model, memory.own, device_tokens, device_tokens, saved_logits)
        self._proposer = Drafter(draft, memory.drafts, device_tokens, model, sizes) if draft else None
        self.passes: list[Passes] = [self._target, *filter(None, [self._proposer])]

    def step(self, plan: StepPlan, on_bands: OnBands | None) -> Later:
        """Proposes any draft tokens, runs the forward pass and samples."""
        if self._proposer:
            self._proposer.guess(plan, on_bands)
        host_batch = Layout(plan, self.sizes.page_size)
        host_batch.media = self.encoding.rows(host_batch) if self.encoding else None
        states = self._target.run(host_batch, on_bands)
        tokens, readers = download(self._device_tokens[: len(plan)]), {}
        drafted = download(self._device_tokens[DRAFTED:][: len(plan)]) if self._proposer else torch.zeros(0)
        for index, reading in host_batch.readings.items():
            first = int(host_batch.first_rows[index]) if host_batch.reads_all_rows else index
            readers[index] = Read(self._model, states[first : first + len(plan[index].tokens)], reading)

        def result() -> StepResult:
            failed = np.flatnonzero(tokens.numpy() == NO_TOKEN).tolist()
            failed += [index for index, reader in readers.items() if not reader.is_finite()]
            details = {index: reader.details() for index, reader in readers.items()}
            return StepResult(tokens.tolist(), details, dict.fromkeys(failed, NON_FINITE), drafted.tolist())

        return result

    def do(self, chores: Chores) -> Later:
        """Copies the pages of forked sequences, and then does the deferred sampling."""
        for store in self._memory.stores:
            for source, destination in chores.tail_copies if store.is_tail else chores.copies:
                store.pages[:, :, destination] = store.pages[:, :, source]
        # A barrier: rank 0 frees the source pages once it is done, so every rank must be done by then.
        if chores.copies or chores.tail_copies:
            self._model.ranks.sum(torch.zeros(1, device=self.sizes.device))
        return self._deferred_sampler.draw(chores.draws)
