"""One model's forward pass over a step's batch: replayed from a CUDA graph if one fits, or else launched eagerly."""

from collections.abc import Callable, Iterable
from functools import partial

from torch import Tensor

from kvrelay.engine.batch import ForwardBatch, HostBatch, MetadataBuilder, MetadataPacker, StagedStep
from kvrelay.engine.devices import upload
from kvrelay.engine.expert_parallel.lockstep import Lockstep
from kvrelay.engine.kv_memory import CacheStore
from kvrelay.engine.models import Model
from kvrelay.engine.spec_decode.acceptance import accepted_counts

BandCallback = Callable[[range], None]  # is told which bands have had their KV stored


class ModelForward:
    decode_rows: range | None = None  # the rows that a pass can have, if none has a span of several tokens
    lockstep: Lockstep | None = None  # with the other replicas of a data-parallel node
    max_token = 2**31 - 1  # that this model is given. Only a draft could be given ids that it does not have.

    def __init__(
        self,
        model: Model,
        stores: list[CacheStore],
        device_tokens: Tensor,
        sampled: Tensor,
        saved_logits: Tensor,
        more_builders: Iterable[MetadataBuilder] = (),
    ) -> None:
        """A placeholder token `~i` is read from `device_tokens[i]`.

        Each span's next token goes to `sampled`. If its sampling is deferred, its logits go to `saved_logits`.
        """
        self.model, builders = model, [*model.metadata_builders, *more_builders]
        apply_patches = partial(model.ops.apply_patches, accepted_counts(device_tokens))
        self.packer = MetadataPacker(builders, device_tokens.device, apply_patches)
        self.samples = model.config.head == "tokens"
        self.replay_graph: Callable[[StagedStep], Tensor | None] = lambda _: None
        self.sampled, self._device_tokens, self._saved_logits = sampled, device_tokens, saved_logits
        caches = {layer: cache for store in stores for layer, cache in store.layers.items()}
        self.caches = [caches[layer] for layer in sorted(caches)]
        self._band_ends = {
            layer: band for store in stores for band, layer in zip(store.bands, store.last_layers, strict=True)
        }
        self.bands = range(stores[0].bands.start, stores[-1].bands.stop)

    def run(self, host_batch: HostBatch, on_bands: BandCallback | None = None) -> Tensor:
        """Builds and uploads the metadata, and launches the pass. Returns the final hidden states."""
        staged = self.packer.stage(host_batch)
        must_run_eagerly = host_batch.needs_all_rows or host_batch.embeds or host_batch.media
        if self.lockstep:
            states = self.lockstep.begin(staged, len(host_batch.tokens), bool(must_run_eagerly))
        else:
            states = None if must_run_eagerly else self.replay_graph(staged)
        if states is None:
            batch = self.packer.upload(staged.layout, staged)
            return self.forward(self._with_eager_inputs(batch, host_batch), on_bands)
        if on_bands:
            on_bands(self.bands)  # all at once: a step that fits a CUDA graph has little to send
        return states

    def forward(self, batch: ForwardBatch, on_bands: BandCallback | None = None) -> Tensor:
        """The forward pass and the sampling. This is what a CUDA graph captures."""

        def on_stored(layer: int) -> None:
            if on_bands and (band := self._band_ends.get(layer)) is not None:
                on_bands(range(band, band + 1))

        batch.tokens = self.read_tokens(batch.tokens)
        states = self.model.forward(batch.tokens, batch, self.caches, on_stored)
        if self.samples:
            tokens = self.sample(batch.of_last_rows(states) if batch.all_rows else states, batch)
            self.sampled[: len(tokens)].copy_(tokens)
        return states

    def read_tokens(self, tokens: Tensor) -> Tensor:
        """Replaces the placeholders among these tokens."""
        return self.model.ops.read_tokens(tokens, self._device_tokens, self.max_token)

    def sample(self, states: Tensor, batch: ForwardBatch) -> Tensor:
        return self.model.ops.sample(self.model.compute_logits(states), batch.sampling, self._saved_logits)

    def _with_eager_inputs(self, batch: ForwardBatch, host_batch: HostBatch) -> ForwardBatch:
        """Adds what no CUDA graph takes: input embeddings, encoded media, and the need for every row's hidden state."""
        batch.all_rows, batch.media = host_batch.needs_all_rows, host_batch.media
        if host_batch.embeds:
            rows, values = host_batch.input_embeds_table(self.model.config.hidden_size)
            batch.input_embeds = upload(rows, batch.tokens.device), upload(values, batch.tokens.device)
            batch.tokens.index_fill_(0, batch.input_embeds[0], 0)  # their ids are beyond the vocabulary
        return batch
