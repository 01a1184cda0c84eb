"""Compares an output head that an update has sent with the embedding that the model uses in its place."""

import torch
from torch import Tensor

from kvrelay.engine.layers.fp8 import values_of
from kvrelay.engine.places import Place, Places
from kvrelay.protocol.errors import StartupError

_ROWS_AT_ONCE = 16_384


class SentHead:
    """It keeps a checksum of each row, as the embedding may come in a later call of the update."""

    @torch.inference_mode()
    def __init__(self, name: str, head: Tensor, places: Places) -> None:
        self._name = name
        alike = [held[0] for each, held in places.held.items() if held and places.shapes[each] == head.shape]
        self._checksums = [(place, _row_checksums(head[place.part], place)) for place in alike if not place.form.fp8]

    @torch.inference_mode()
    def check(self) -> None:
        """Call it once all tensors of the update are written. Each rank compares its own rows."""
        for place, sent in self._checksums:
            if _row_checksums(values_of(place.home.get()), place).cpu().equal(sent.cpu()):
                return
        raise StartupError(
            f"the model has `tie_word_embeddings`, but {self._name} differs from its embedding; "
            "send the same values for both in one update, or send only the embedding"
        )


def _row_checksums(rows: Tensor, place: Place) -> Tensor:
    """Of the values in bfloat16, like the check of a checkpoint. Integer sums are the same on every device."""
    blocks = (block.to(place.form.dtype).bfloat16().view(torch.int16) for block in rows.split(_ROWS_AT_ONCE))
    return torch.cat([block.sum(1, dtype=torch.int16) for block in blocks])
