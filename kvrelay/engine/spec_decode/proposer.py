"""The proposer, which is what a model runner knows of a draft model or a draft head, and that of a draft model."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from kvrelay.engine.batch import HostBatch
from kvrelay.engine.devices import upload
from kvrelay.engine.kv_memory import CacheStore
from kvrelay.engine.model_forward import BandCallback, ModelForward
from kvrelay.engine.models import Model
from kvrelay.engine.sizing import EngineSizes
from kvrelay.engine.spec_decode.verification import VerifyingForward
from kvrelay.scheduler.step import DRAFT_BASE, Span, StepPlan


class Proposer(ModelForward, ABC):
    """Runs a drafting model, which is replicated on every rank and has its KV in the target's pages.

    It computes the KV of every token, so a page always has that of both models, whichever node has filled it. It
    samples with the parameters and the seed that the target will use.
    """

    def __init__(
        self, draft: Model, stores: list[CacheStore], device_tokens: Tensor, target: Model, sizes: EngineSizes
    ) -> None:
        unused_logits = torch.empty(1, draft.config.vocab_size, dtype=sizes.precision.dtype, device=sizes.device)
        super().__init__(draft, stores, device_tokens, device_tokens.new_zeros(sizes.max_spans), unused_logits)
        self._target, self._page_size, self.draft_tokens = target, sizes.page_size, sizes.draft_tokens
        # The two vocabularies may be padded differently, and the ids of input embeddings are beyond both.
        self.max_token = draft.config.vocab_size - 1

    @abstractmethod
    def propose(self, plan: StepPlan, on_bands: BandCallback | None) -> None:
        """Fills in the plan's draft tokens, just before the target's pass. Each pass replays a CUDA graph."""

    def report_bands(self, on_bands: BandCallback | None) -> None:
        """Tells a step's `on_bands` what `propose` would have, if that was launched ahead of the step."""

    def target_forward(self, stores: list[CacheStore], saved_logits: Tensor) -> ModelForward:
        """The target's pass. A proposer that reads the target's hidden states adds its own work to that."""
        return VerifyingForward(self._target, stores, self._device_tokens, saved_logits, self.draft_tokens)

    def _rounds(self, plan: StepPlan) -> list[tuple[list[int], Tensor]]:
        """For each `draft_round` from 0 on: the indexes of its spans, and the places of their tokens on the device."""
        rounds = np.array([span.draft_round for span in plan])
        order, counts = np.argsort(rounds, kind="stable"), np.bincount(rounds)
        places = upload(order + DRAFT_BASE, self.sampled.device).split(counts.tolist())
        return list(zip((each.tolist() for each in np.split(order, counts.cumsum()[:-1])), places, strict=True))

    def _publish(self, tokens: Tensor, places: Tensor) -> None:
        """Gives every rank the draft tokens of rank 0, in case two GPUs round differently."""
        tp_group, tokens = self._target.tp_group, tokens.clamp(0, self._target.config.vocab_size - 1)
        self._device_tokens.index_copy_(
            0, places, tp_group.all_reduce(tokens.zero_() if tp_group.shard.rank else tokens)
        )


class DraftModelProposer(Proposer):
    """A whole model. One pass computes the known tokens, and each further one a draft token of each sequence."""

    def propose(self, plan: StepPlan, on_bands: BandCallback | None) -> None:
        for draft_round, (indexes, places) in enumerate(rounds := self._rounds(plan)):
            spans = [
                Span(
                    s.tokens,
                    s.start,
                    s.pages,
                    s.sampling,
                    window_pages=s.window_pages,
                    states=s.states,
                    unverified=s.unverified,
                )
                for s in map(plan.__getitem__, indexes)
            ]
            self.run(HostBatch(spans, self._page_size), None if draft_round else on_bands)
            if draft_round + 1 < len(rounds):  # each sample goes to the span after its own
                self._publish(self.sampled[: len(spans)], places + 1)

    def report_bands(self, on_bands: BandCallback | None) -> None:
        if on_bands:
            on_bands(self.bands)
