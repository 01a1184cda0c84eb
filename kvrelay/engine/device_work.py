"""What a step and the chores between steps compute, on any device. Runners decide how that is launched."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kvrelay.engine.batch import Batch, Layout
from kvrelay.engine.drawing import Drawer
from kvrelay.engine.kv_memory import KvMemory
from kvrelay.engine.models.llama import Llama
from kvrelay.engine.readings import Read
from kvrelay.engine.sizing import Sizes
from kvrelay.engine.transit import download, upload
from kvrelay.scheduler.step import Chores, StepPlan, StepResult

OnBands = Callable[[range], None]
Later = Callable[[], StepResult]  # to be called once the device is done


class DeviceWork:
    def __init__(self, model: Llama, memory: KvMemory, sizes: Sizes) -> None:
        self.model, self.sizes, self.caches, self._pages = model, sizes, memory.layers, memory.pages
        # It carries tokens to the next step without a visit to the host: by span, and then by slot.
        self._sampled = torch.zeros(2 * sizes.max_spans, dtype=torch.int32, device=sizes.device)
        # float16 holds a bfloat16 logit exactly, with three more bits for a penalty, and samples as quickly.
        dtype = torch.float16 if sizes.precision.dtype.itemsize == 2 else torch.float32
        self._kept = torch.empty(sizes.max_spans, model.config.vocab_size, dtype=dtype, device=sizes.device)
        self._drawer = Drawer(self._kept, self._sampled[sizes.max_spans :], model.ops.sample)

    def step(self, batch: Batch, on_bands: OnBands | None = None) -> Tensor:
        """Samples after each span, and returns the final hidden states. A CUDA graph can capture it."""
        model, band_layers = self.model, self.sizes.band_layers

        def on_stored(layers: int) -> None:
            if on_bands and layers % band_layers == 0:
                on_bands(range(layers // band_layers - 1, layers // band_layers))

        pending = self._sampled.index_select(0, (~batch.tokens).clamp_(min=0))
        states = model.states(torch.where(batch.tokens < 0, pending, batch.tokens), batch, self.caches, on_stored)
        if model.config.head == "tokens":
            last = states.index_select(0, batch.last_rows) if batch.all_rows and batch.last_rows is not None else states
            tokens = model.ops.sample(model.logits(last), batch.sampling, self._kept)
            self._sampled[: len(tokens)].copy_(tokens)
        return states

    def furnish(self, batch: Batch, layout: Layout) -> Batch:
        """Adds what no CUDA graph has room for."""
        batch.all_rows = layout.reads_all_rows
        if layout.embeds:
            values = np.frombuffer(bytearray().join(layout.embeds.values()), np.float32)
            width = self.model.config.hidden_size
            rows = np.concatenate([np.arange(len(each) // (4 * width)) + row for row, each in layout.embeds.items()])
            batch.embeds = upload(rows, self.sizes.device), upload(values.reshape(-1, width), self.sizes.device)
            batch.tokens.index_fill_(0, batch.embeds[0], 0)  # their ids are beyond the vocabulary
        return batch

    def collect(self, plan: StepPlan, layout: Layout, states: Tensor) -> Later:
        tokens, reads = download(self._sampled[: len(plan)]), {}
        for index, reading in layout.readings.items():
            first = int(layout.first_rows[index]) if layout.reads_all_rows else index
            reads[index] = Read(self.model, states[first : first + len(plan[index].tokens)], reading)
        return lambda: StepResult(tokens.tolist(), {index: read.details() for index, read in reads.items()})

    def do(self, chores: Chores) -> Later:
        for source, destination in chores.copies:
            self._pages[:, :, destination] = self._pages[:, :, source]
        if chores.copies:  # the first rank lets those pages go once it is done, so all must be
            self.model.ranks.sum(torch.zeros(1, device=self.sizes.device))
        return self._drawer.draw(chores.draws)
