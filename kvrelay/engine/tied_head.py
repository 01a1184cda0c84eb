"""Compares an output head that an update has sent with the embedding that the model uses in its place."""

import torch
from torch import Tensor

from kvrelay.engine.layers.fp8 import values_of
from kvrelay.engine.places import Place, Places
from kvrelay.protocol.errors import CheckpointError

_ROWS_AT_ONCE = 16_384


class SentHead:
    """Compares an LM head that an update has sent with the tied embedding that the model uses in its place.

    Only a checksum of each row is kept, as the embedding may come in a later call of the update.
    """

    @torch.inference_mode()
    def __init__(self, name: str, head: Tensor, registry: Places) -> None:
        self._name = name
        candidates = [
            entries[0] for each, entries in registry.held.items() if entries and registry.shapes[each] == head.shape
        ]
        self._checksums = [
            (entry, _row_checksums(head[entry.part], entry)) for entry in candidates if not entry.form.fp8
        ]

    @torch.inference_mode()
    def check(self) -> None:
        """To be called once all tensors of the update are written. Each rank compares its own rows."""
        for entry, sent in self._checksums:
            if _row_checksums(values_of(entry.home.get()), entry).cpu().equal(sent.cpu()):
                return
        raise CheckpointError(
            f"the model has `tie_word_embeddings`, but {self._name} differs from its embedding; "
            "send the same values for both in one update, or send only the embedding"
        )


def _row_checksums(rows: Tensor, entry: Place) -> Tensor:
    """Sums the bits of each row in bfloat16, the type that a checkpoint's head is compared in.

    Integer sums are the same on every device.
    """
    blocks = (block.to(entry.form.dtype).bfloat16().view(torch.int16) for block in rows.split(_ROWS_AT_ONCE))
    return torch.cat([block.sum(1, dtype=torch.int16) for block in blocks])
