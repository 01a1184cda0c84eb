"""Encodes the pieces that are new in a step, and gives the rows that stand in for its placeholders."""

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
    """Nothing here waits for the device. The scheduler's `Features` says what each place holds."""

    def __init__(self, saved: Saved, encoder: MediaEncoder, sizes: Sizes, ranks: TensorGroup, places: Places) -> None:
        self._device, self._ranks = sizes.device, ranks
        self._width, self._pass_pieces = encoder.output_size, encoder.pass_pieces(sizes.step_tokens)
        with open_weights(saved, sizes, places, encoder.parameters) as weights:
            self.tower = tower_of(weights, encoder)
        shape = encoder.places, encoder.most_rows, self._width
        self._places = torch.empty(shape, dtype=sizes.precision.dtype, device=self._device)
        places.others.append(self._places)

    def warm_up(self) -> None:
        """Takes the memory of the largest pass, and loads its kernels."""
        self.tower(self._uploaded([memoryview(bytes(self.tower.longest))] * self._pass_pieces))

    def rows(self, layout: Layout) -> tuple[Tensor, Tensor] | None:
        """As `Batch.embeds`."""
        spans = zip(layout.first_rows.tolist(), layout.spans, strict=True)
        if not (excerpts := [(first + each.row, each) for first, span in spans for each in span.media]):
            return None
        fresh = iter(self._encode([each.piece for _, each in excerpts if each.piece]))
        rows = np.concatenate([np.arange(row, row + each.count) for row, each in excerpts])
        values = self._places.new_empty(len(rows), self._width)
        for (_, each), part in zip(excerpts, values.split([each.count for _, each in excerpts]), strict=True):
            if each.piece:  # in turn, as a step may use one place several times
                self._places[each.place, : each.piece.rows] = next(fresh)
            part.copy_(self._places[each.place, each.first : each.first + each.count])
        return upload(rows, self._device), values

    def _encode(self, pieces: list[Piece]) -> list[Tensor]:
        """Ranks take the pieces in turn, and add their results up."""
        if not pieces:
            return []
        together, shard = self._places.new_zeros(sum(piece.rows for piece in pieces), self._width), self._ranks.shard
        parts = list(together.split([piece.rows for piece in pieces]))
        ours = range(shard.rank, len(pieces), shard.ranks)
        for (is_encoded, _), run in groupby(ours, lambda n: (pieces[n].is_encoded, len(pieces[n].data))):
            alike = list(run)
            for start in range(0, len(alike), self._pass_pieces):
                some = alike[start : start + self._pass_pieces]
                data = self._uploaded([pieces[n].data for n in some])
                results = data.view(torch.float32).unflatten(1, (-1, self._width)) if is_encoded else self.tower(data)
                for n, result in zip(some, results, strict=True):
                    parts[n].copy_(result)
        self._ranks.sum(together)
        return parts

    def _uploaded(self, data: list[memoryview]) -> Tensor:
        staged = torch.empty(len(data), len(data[0]), dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        np.stack([np.frombuffer(each, np.uint8) for each in data], out=staged.numpy())
        return staged.to(self._device, non_blocking=True)


def load_encoding(saved: Saved, sizes: Sizes, ranks: TensorGroup, places: Places | None = None) -> Encoding | None:
    encoder = saved.config.media_encoder
    return Encoding(saved, encoder, sizes, ranks, places or Places()) if encoder else None
