"""One model's forward pass over a step's batch: replayed from a CUDA graph if one fits, or else launched eagerly."""

from collections.abc import Callable

import torch
from torch import Tensor

from kvrelay.engine.batch import ForwardBatch, HostBatch, MetadataPacker, StagedStep
from kvrelay.engine.devices import upload
from kvrelay.engine.kv_memory import CacheStore
from kvrelay.engine.models import Model

BandCallback = Callable[[range], None]  # is told which bands have had their KV stored


class ModelForward:
    def __init__(
        self, model: Model, stores: list[CacheStore], device_tokens: Tensor, sampled: Tensor, saved_logits: Tensor
    ) -> None:
        """A placeholder token `~i` is read from `device_tokens[i]`.

        Each span's next token goes to `sampled`. If its sampling is deferred, its logits go to `saved_logits`.
        """
        self.model, self.packer = model, MetadataPacker(model.metadata_builders, device_tokens.device)
        self.replay_graph: Callable[[StagedStep], Tensor | None] = lambda _: None
        self.sampled, self._device_tokens, self._saved_logits = sampled, device_tokens, saved_logits
        caches = {layer: cache for store in stores for layer, cache in store.layers.items()}
        self._caches = [caches[layer] for layer in sorted(caches)]
        self._band_ends = {
            layer: band for store in stores for band, layer in zip(store.bands, store.last_layers, strict=True)
        }
        self._bands = range(stores[0].bands.start, stores[-1].bands.stop)

    def run(self, host_batch: HostBatch, on_bands: BandCallback | None = None) -> Tensor:
        """Builds and uploads the metadata, and launches the pass. Returns the final hidden states."""
        staged = self.packer.stage(host_batch)
        must_run_eagerly = host_batch.needs_all_rows or host_batch.embeds or host_batch.media
        states = None if must_run_eagerly else self.replay_graph(staged)
        if states is None:
            batch = self.packer.upload(staged.layout, staged)
            return self.forward(self._with_eager_inputs(batch, host_batch), on_bands)
        if on_bands:
            on_bands(self._bands)  # all at once: a step that fits a CUDA graph has little to send
        return states

    def forward(self, batch: ForwardBatch, on_bands: BandCallback | None = None) -> Tensor:
        """The forward pass and the sampling. This is what a CUDA graph captures."""

        def on_stored(layer: int) -> None:
            if on_bands and (band := self._band_ends.get(layer)) is not None:
                on_bands(range(band, band + 1))

        model, pending = self.model, self._device_tokens.index_select(0, (~batch.tokens).clamp_(min=0))
        # A sequence that has sampled `NO_TOKEN` may be in the next step before the host knows.
        tokens = torch.where(batch.tokens < 0, pending, batch.tokens).clamp_(min=0)
        states = model.forward(self.clamp_to_vocab(tokens), batch, self._caches, on_stored)
        if model.config.head == "tokens":
            last = states.index_select(0, batch.last_rows) if batch.all_rows and batch.last_rows is not None else states
            tokens = model.ops.sample(model.compute_logits(last), batch.sampling, self._saved_logits)
            self.sampled[: len(tokens)].copy_(tokens)
        return states

    def clamp_to_vocab(self, tokens: Tensor) -> Tensor:
        """Maps tokens to ids that this model has. Only a draft model can be given others."""
        return tokens

    def _with_eager_inputs(self, batch: ForwardBatch, host_batch: HostBatch) -> ForwardBatch:
        """Adds what no CUDA graph takes: input embeddings, encoded media, and the need for every row's hidden state."""
        batch.all_rows, batch.media = host_batch.needs_all_rows, host_batch.media
        if host_batch.embeds:
            rows, values = host_batch.input_embeds_table(self.model.config.hidden_size)
            batch.input_embeds = upload(rows, batch.tokens.device), upload(values, batch.tokens.device)
            batch.tokens.index_fill_(0, batch.input_embeds[0], 0)  # their ids are beyond the vocabulary
        return batch
