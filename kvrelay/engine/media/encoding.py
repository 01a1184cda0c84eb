"""Runs the multimodal encoder on a step's new media, and returns the embeddings for its placeholder tokens."""

from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from kvrelay.checkpoint.encoders import MediaEncoder
from kvrelay.checkpoint.saved import Saved
from kvrelay.engine.batch import Layout
from kvrelay.engine.layers.parallel import TensorGroup
from kvrelay.engine.media.towers import tower_of
from kvrelay.engine.places import Places
from kvrelay.engine.sizing import Sizes
from kvrelay.engine.transit import upload
from kvrelay.engine.weights import open_weights
from kvrelay.protocol.media import Piece


class Encoding:
    """The encoder and its output cache, whose entries the scheduler's `EncoderCache` assigns. It never synchronizes."""

    def __init__(
        self, saved: Saved, encoder: MediaEncoder, sizes: Sizes, tp_group: TensorGroup, registry: Places
    ) -> None:
        self._device, self._tp_group = sizes.device, tp_group
        self._width, self._batch_size = encoder.output_size, encoder.pass_pieces(sizes.step_tokens)
        with open_weights(saved, sizes, registry, encoder.parameters) as weights:
            self.tower = tower_of(weights, encoder)
        shape = encoder.places, encoder.most_rows, self._width
        self._cache = torch.empty(shape, dtype=sizes.precision.dtype, device=self._device)
        registry.others.append(self._cache)

    def warm_up(self) -> None:
        """Runs the largest batch, to reserve its memory and load its kernels."""
        self.tower(self._upload([memoryview(bytes(self.tower.longest))] * self._batch_size))

    def rows(self, layout: Layout) -> tuple[Tensor, Tensor] | None:
        """The step's placeholder rows and their embeddings, as in `ForwardBatch.input_embeds`."""
        spans = zip(layout.first_rows.tolist(), layout.spans, strict=True)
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

    def _encode(self, pieces: list[Piece]) -> list[Tensor]:
        """Encodes data-parallel: each rank takes some pieces, and an all-reduce gives every rank all outputs."""
        if not pieces:
            return []
        outputs, shard = self._cache.new_zeros(sum(piece.rows for piece in pieces), self._width), self._tp_group.shard
        parts = list(outputs.split([piece.rows for piece in pieces]))
        local = range(shard.rank, len(pieces), shard.ranks)
        for (is_encoded, _), run in groupby(local, lambda n: (pieces[n].is_encoded, len(pieces[n].data))):
            alike = list(run)
            for start in range(0, len(alike), self._batch_size):
                batch = alike[start : start + self._batch_size]
                data = self._upload([pieces[n].data for n in batch])
                results = data.view(torch.float32).unflatten(1, (-1, self._width)) if is_encoded else self.tower(data)
                for n, result in zip(batch, results, strict=True):
                    parts[n].copy_(result)
        self._tp_group.sum(outputs)
        return parts

    def _upload(self, data: list[memoryview]) -> Tensor:
        staged = torch.empty(len(data), len(data[0]), dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        np.stack([np.frombuffer(each, np.uint8) for each in data], out=staged.numpy())
        return staged.to(self._device, non_blocking=True)


def load_encoding(saved: Saved, sizes: Sizes, tp_group: TensorGroup, registry: Places | None = None) -> Encoding | None:
    encoder = saved.config.media_encoder
    return Encoding(saved, encoder, sizes, tp_group, registry or Places()) if encoder else None
