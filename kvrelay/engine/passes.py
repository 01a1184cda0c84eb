"""One model's pass over the spans of a step: in a CUDA graph if one holds it, or else kernel by kernel."""

from collections.abc import Callable

import torch
from torch import Tensor

from kvrelay.engine.batch import Batch, Layout
from kvrelay.engine.kv_memory import Store
from kvrelay.engine.models import Model
from kvrelay.engine.staging import Staged, Staging
from kvrelay.engine.transit import upload

OnBands = Callable[[range], None]  # they are numbered through all stores


class Passes:
    def __init__(self, model: Model, stores: list[Store], carried: Tensor, sampled: Tensor, kept: Tensor) -> None:
        """A token `~i` is `carried[i]`. Each span's next token goes to `sampled`, or else its logits to `kept`."""
        self.model, self.staging = model, Staging(model.planners, carried.device)
        self.replay: Callable[[Staged], Tensor | None] = lambda _: None
        self.sampled, self._carried, self._kept = sampled, carried, kept
        caches = {layer: cache for store in stores for layer, cache in store.layers.items()}
        self._caches = [caches[layer] for layer in sorted(caches)]
        self._band_ends = {
            layer: band for store in stores for band, layer in zip(store.bands, store.last_layers, strict=True)
        }
        self._bands = range(stores[0].bands.start, stores[-1].bands.stop)

    def run(self, layout: Layout, on_bands: OnBands | None = None) -> Tensor:
        """Returns the final hidden states."""
        staged = self.staging.stage(layout)
        states = None if layout.reads_all_rows or layout.embeds or layout.media else self.replay(staged)
        if states is None:
            return self.forward(self._furnished(self.staging.send(staged.shape, staged), layout), on_bands)
        if on_bands:
            on_bands(self._bands)  # a step this small has little to send
        return states

    def forward(self, batch: Batch, on_bands: OnBands | None = None) -> Tensor:
        def on_stored(layer: int) -> None:
            if on_bands and (band := self._band_ends.get(layer)) is not None:
                on_bands(range(band, band + 1))

        model, pending = self.model, self._carried.index_select(0, (~batch.tokens).clamp_(min=0))
        # A sequence that has sampled `NO_TOKEN` may be in the next step before the host knows.
        tokens = torch.where(batch.tokens < 0, pending, batch.tokens).clamp_(min=0)
        states = model.states(self.known(tokens), batch, self._caches, on_stored)
        if model.config.head == "tokens":
            last = states.index_select(0, batch.last_rows) if batch.all_rows and batch.last_rows is not None else states
            tokens = model.ops.sample(model.logits(last), batch.sampling, self._kept)
            self.sampled[: len(tokens)].copy_(tokens)
        return states

    def known(self, tokens: Tensor) -> Tensor:
        """As ids that the model has."""
        return tokens

    def _furnished(self, batch: Batch, layout: Layout) -> Batch:
        """With what no CUDA graph has room for."""
        batch.all_rows = layout.reads_all_rows
        if layout.embeds:
            rows, values = layout.embedded(self.model.config.hidden_size)
            batch.embeds = upload(rows, batch.tokens.device), upload(values, batch.tokens.device)
            batch.tokens.index_fill_(0, batch.embeds[0], 0)  # their ids are beyond the vocabulary
        if media := layout.media:
            given = batch.embeds
            batch.embeds = (torch.cat([given[0], media[0]]), torch.cat([given[1], media[1]])) if given else media
        return batch
