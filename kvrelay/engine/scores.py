"""Logprobs, in the rows that `Wanted.row` describes."""

import numpy as np
import torch
from torch import Tensor

from kvrelay.engine.transit import download, upload
from kvrelay.protocol.extras import Wanted


class Scores:
    """Of a block of logits. Each row is worked out as wide as the widest that is wanted, and is cut on the host."""

    def __init__(self, logits: Tensor, wanted: list[Wanted]) -> None:
        """`wanted` has one entry for each row, or one for all."""
        self._logprobs = torch.log_softmax(logits, dim=1, dtype=torch.float32)
        self._top, chosen = max(each.top for each in wanted), max(len(each.ids) for each in wanted)
        self._ids = np.array([each.ids + [0] * (chosen - len(each.ids)) for each in wanted], np.int64)

    def take(self, tokens: Tensor) -> None:
        """The tokens that were picked from the rows. The logprobs of all others are let go."""
        logprobs = self._logprobs
        del self._logprobs
        top, top_ids = logprobs.topk(self._top)
        ids = upload(self._ids, logprobs.device).expand(len(logprobs), -1)
        own, chosen = logprobs.gather(1, tokens.long()[:, None]), logprobs.gather(1, ids)
        self._table = download(torch.cat([own, top, chosen, top_ids.int().view(torch.float32)], dim=1))

    def has_nan(self) -> bool:
        """Once the device is done. One logit of NaN or of infinity makes all logprobs of its row NaN."""
        return bool(np.isnan(self._table.numpy()[:, 0]).any())

    def rows(self, rows: slice, wanted: Wanted) -> bytes:
        """Once the device is done."""
        table, chosen, top_ids = self._table.numpy()[rows], 1 + self._top, 1 + self._top + self._ids.shape[1]
        parts = table[:, : 1 + wanted.top], table[:, chosen:][:, : len(wanted.ids)], table[:, top_ids:][:, : wanted.top]
        return np.hstack(parts).tobytes()
