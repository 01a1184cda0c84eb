"""Speculative decoding with a draft model, which proposes draft tokens just before the target model checks them.

The draft model also computes every other token of every step, so a page always holds the KV of both models, whichever
node has filled it. The scheduler decides which draft tokens are accepted, and has the n-gram proposer.
"""

import numpy as np
import torch
from torch import Tensor

from kvrelay.engine.batch import HostBatch
from kvrelay.engine.devices import upload
from kvrelay.engine.kv_memory import CacheStore
from kvrelay.engine.model_forward import BandCallback, ModelForward
from kvrelay.engine.models import Model
from kvrelay.engine.sizing import EngineSizes
from kvrelay.scheduler.step import DRAFT_BASE, Span, StepPlan


class DraftModelProposer(ModelForward):
    """Runs the draft model, which is replicated on every rank."""

    def __init__(
        self, draft: Model, stores: list[CacheStore], device_tokens: Tensor, target: Model, sizes: EngineSizes
    ) -> None:
        unused_logits = torch.empty(1, draft.config.vocab_size, dtype=sizes.precision.dtype, device=sizes.device)
        super().__init__(draft, stores, device_tokens, device_tokens.new_zeros(sizes.max_spans), unused_logits)
        self._target, self._page_size = target, sizes.page_size

    def propose(self, plan: StepPlan, on_bands: BandCallback | None) -> None:
        """Fills in the plan's draft tokens, on the device.

        One pass computes the spans whose tokens are known, and each further pass one more draft token of each sequence.
        Every pass samples with the parameters and the seed that the target model will use.
        """
        rounds = np.array([span.draft_round for span in plan])
        destinations = upload(np.argsort(rounds, kind="stable") + 1 + DRAFT_BASE, self.sampled.device)
        for draft_round, indexes in enumerate(destinations.split(np.bincount(rounds).tolist())):
            spans = [
                Span(s.tokens, s.start, s.pages, s.sampling, window_pages=s.window_pages, states=s.states)
                for s in plan
                if s.draft_round == draft_round
            ]
            self.run(HostBatch(spans, self._page_size), None if draft_round else on_bands)
            if draft_round < rounds.max():
                self._device_tokens.index_copy_(0, indexes, self._from_rank_0(self.sampled[: len(spans)]))

    def clamp_to_vocab(self, tokens: Tensor) -> Tensor:
        """The two vocabularies may be padded differently, and the ids of input embeddings are beyond both."""
        return tokens.clamp_(max=self.model.config.vocab_size - 1)

    def _from_rank_0(self, tokens: Tensor) -> Tensor:
        """Gives every rank the tokens of rank 0, in case two GPUs round differently."""
        tp_group, tokens = self._target.tp_group, tokens.clamp(max=self._target.config.vocab_size - 1)
        return tp_group.all_reduce(tokens.zero_() if tp_group.shard.rank else tokens)
