"""Runs the multimodal encoder on a step's new media, and returns the embeddings for its placeholder tokens."""

from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from kvrelay.checkpoint.layer_configs import MediaEncoderConfig
from kvrelay.checkpoint.saved_model import Checkpoint
from kvrelay.engine.batch import HostBatch
from kvrelay.engine.devices import upload
from kvrelay.engine.layers.parallel import TensorParallelGroup
from kvrelay.engine.media.towers import build_tower
from kvrelay.engine.sizing import EngineSizes
from kvrelay.engine.weights.loader import open_weight_loader
from kvrelay.engine.weights.registry import WeightRegistry
from kvrelay.protocol.sampling_params import MediaPiece


class MediaEncoderRunner:
    """The encoder and its output cache, whose entries the scheduler's `EncoderCache` assigns. It never synchronizes."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        encoder: MediaEncoderConfig,
        sizes: EngineSizes,
        tp_group: TensorParallelGroup,
        registry: WeightRegistry,
    ) -> None:
        self._device, self._tp_group = sizes.device, tp_group
        self._width, self._batch_size = encoder.output_size, encoder.pieces_per_batch(sizes.step_tokens)
        with open_weight_loader(checkpoint, sizes, registry, encoder.parameters) as weights:
            self.tower = build_tower(weights, encoder)
        shape = encoder.cache_entries, encoder.max_rows, self._width
        self._cache = torch.empty(shape, dtype=sizes.precision.dtype, device=self._device)
        registry.buffers.append(self._cache)

    def warm_up(self) -> None:
        """Runs the largest batch, to reserve its memory and load its kernels."""
        self.tower(self._upload([memoryview(bytes(self.tower.max_input_bytes))] * self._batch_size))

    def embeddings(self, host_batch: HostBatch) -> tuple[Tensor, Tensor] | None:
        """The step's placeholder rows and their embeddings, as in `ForwardBatch.input_embeds`."""
        spans = zip(host_batch.first_rows.tolist(), host_batch.spans, strict=True)
        if not (slices := [(first + each.row, each) for first, span in spans for each in span.media]):
            return None
        fresh = iter(self._encode([each.piece for _, each in slices if each.piece]))
        rows = np.concatenate([np.arange(row, row + each.count) for row, each in slices])
        values = self._cache.new_empty(len(rows), self._width)
        for (_, each), part in zip(slices, values.split([each.count for _, each in slices]), strict=True):
            if each.piece:  # in order, as a step may reuse a cache entry
                self._cache[each.place, : each.piece.rows] = next(fresh)
            part.copy_(self._cache[each.place, each.first : each.first + each.count])
        return upload(rows, self._device), values

    def _encode(self, pieces: list[MediaPiece]) -> list[Tensor]:
        """Encodes data-parallel: each rank takes some pieces, and an all-reduce gives every rank all outputs."""
        if not pieces:
            return []
        outputs, shard = self._cache.new_zeros(sum(piece.rows for piece in pieces), self._width), self._tp_group.shard
        parts = list(outputs.split([piece.rows for piece in pieces]))
        local = range(shard.rank, len(pieces), shard.tp_size)
        for (is_encoded, _), run in groupby(local, lambda n: (pieces[n].is_encoded, len(pieces[n].data))):
            alike = list(run)
            for start in range(0, len(alike), self._batch_size):
                batch = alike[start : start + self._batch_size]
                data = self._upload([pieces[n].data for n in batch])
                results = data.view(torch.float32).unflatten(1, (-1, self._width)) if is_encoded else self.tower(data)
                for n, result in zip(batch, results, strict=True):
                    parts[n].copy_(result)
        self._tp_group.all_reduce(outputs)
        return parts

    def _upload(self, data: list[memoryview]) -> Tensor:
        staged = torch.empty(len(data), len(data[0]), dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        np.stack([np.frombuffer(each, np.uint8) for each in data], out=staged.numpy())
        return staged.to(self._device, non_blocking=True)


def load_media_encoder(
    checkpoint: Checkpoint, sizes: EngineSizes, tp_group: TensorParallelGroup, registry: WeightRegistry | None = None
) -> MediaEncoderRunner | None:
    encoder = checkpoint.config.media_encoder
    return MediaEncoderRunner(checkpoint, encoder, sizes, tp_group, registry or WeightRegistry()) if encoder else None
