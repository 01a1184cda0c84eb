"""A draft model, which fills in a step's guesses just before the model itself checks them.

It also computes every other token of every step, so a page always holds the KV of both models, whoever has filled it.
"""

import numpy as np
import torch
from torch import Tensor

from kvrelay.engine.batch import Layout
from kvrelay.engine.kv_memory import Store
from kvrelay.engine.models import Model
from kvrelay.engine.passes import OnBands, Passes
from kvrelay.engine.sizing import Sizes
from kvrelay.engine.transit import upload
from kvrelay.scheduler.step import DRAFTED, Span, StepPlan


class Drafter(Passes):
    """Every rank has all of it."""

    def __init__(self, draft: Model, stores: list[Store], carried: Tensor, target: Model, sizes: Sizes) -> None:
        kept = torch.empty(1, draft.config.vocab_size, dtype=sizes.precision.dtype, device=sizes.device)
        super().__init__(draft, stores, carried, carried.new_zeros(sizes.max_spans), kept)
        self._target, self._page_size = target, sizes.page_size

    def guess(self, plan: StepPlan, on_bands: OnBands | None) -> None:
        """One pass for the spans that are known, and one for each further guess. All sample as the model will."""
        rounds = np.array([span.round for span in plan])
        followers = upload(np.argsort(rounds, kind="stable") + 1 + DRAFTED, self.sampled.device)
        for number, places in enumerate(followers.split(np.bincount(rounds).tolist())):
            spans = [Span(s.tokens, s.start, s.pages, s.sampling) for s in plan if s.round == number]
            self.run(Layout(spans, self._page_size), None if number else on_bands)
            if number < rounds.max():
                self._carried.index_copy_(0, places, self._agreed(self.sampled[: len(spans)]))

    def known(self, tokens: Tensor) -> Tensor:
        """Vocabularies may be padded differently, and the ids of embeddings are beyond both."""
        return tokens.clamp_(max=self.model.config.vocab_size - 1)

    def _agreed(self, tokens: Tensor) -> Tensor:
        """The first rank's, in case two GPUs round differently."""
        ranks, tokens = self._target.ranks, tokens.clamp(max=self._target.config.vocab_size - 1)
        return ranks.sum(tokens.zero_() if ranks.shard.rank else tokens)
