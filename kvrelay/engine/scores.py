"""Logprobs, in the rows that `Wanted.row` describes."""

import numpy as np
import torch
from torch import Tensor

from kvrelay.engine.transit import download, upload
from kvrelay.protocol.extras import Wanted


class Scores:
    """The logprobs of a block of logits, encoded as the rows that `OutputOptions` describes.

    Every row is computed as wide as the widest that is asked for, and is cut on the host. After `gather`, the other
    methods may be called once the device is done.
    """

    def __init__(self, logits: Tensor, wanted: list[Wanted]) -> None:
        """`wanted` has one entry for each row, or one for all."""
        self._logprobs = torch.log_softmax(logits, dim=1, dtype=torch.float32)
        self._top, chosen = max(each.top for each in wanted), max(len(each.ids) for each in wanted)
        self._ids = np.array([each.ids + [0] * (chosen - len(each.ids)) for each in wanted], np.int64)

    def take(self, tokens: Tensor) -> None:
        """Keeps the logprobs of each row's token, of its top tokens and of the requested ids, and frees the rest."""
        logprobs = self._logprobs
        del self._logprobs
        top, top_ids = logprobs.topk(self._top)
        ids = upload(self._ids, logprobs.device).expand(len(logprobs), -1)
        own, chosen = logprobs.gather(1, tokens.long()[:, None]), logprobs.gather(1, ids)
        self._table = download(torch.cat([own, top, chosen, top_ids.int().view(torch.float32)], dim=1))

    def has_nan(self) -> bool:
        """One logit that is NaN or infinite makes all logprobs of its row NaN."""
        return bool(np.isnan(self._table.numpy()[:, 0]).any())

    def rows(self, rows: slice, wanted: Wanted) -> bytes:
        table, chosen, top_ids = self._table.numpy()[rows], 1 + self._top, 1 + self._top + self._ids.shape[1]
        parts = table[:, : 1 + wanted.top], table[:, chosen:][:, : len(wanted.ids)], table[:, top_ids:][:, : wanted.top]
        return np.hstack(parts).tobytes()
