"""The proposers of draft heads. A head's KV for the known tokens is written within the target's own pass."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvrelay.engine.batch import (
    LOGITS_ROW,
    ForwardBatch,
    GraphSize,
    HostBatch,
    Ints,
    MetadataBuilder,
    PageLayout,
    Patch,
    StepMetadata,
    TableCapacity,
)
from kvrelay.engine.devices import upload
from kvrelay.engine.kv_memory import CacheStore
from kvrelay.engine.layers.draft_head import ChainBatch, ChainHead, DraftHead, SavedStates
from kvrelay.engine.layers.ops import TORCH_OPS
from kvrelay.engine.model_forward import BandCallback, ModelForward
from kvrelay.engine.models import Model
from kvrelay.engine.models.dflash import BlockBatch, DFlash
from kvrelay.engine.sizing import EngineSizes
from kvrelay.engine.spec_decode.proposer import Proposer
from kvrelay.engine.spec_decode.verification import VerifyingForward
from kvrelay.scheduler.step import DRAFT_BASE, NO_TOKEN, StepPlan


class HeadProposer(Proposer):
    """A head's passes only decode, and only for the sequences that get draft tokens."""

    model: DraftHead

    def __init__(
        self, head: DraftHead, stores: list[CacheStore], device_tokens: Tensor, target: Model, sizes: EngineSizes
    ) -> None:
        super().__init__(head, stores, device_tokens, target, sizes)
        assert sizes.spec_config is not None
        rows = max(1, sizes.spec_config.block)
        self.decode_rows = range(rows, rows * min(sizes.slots, sizes.spec_config.batch) + 1)
        self.page_layout = sizes.page_layout(head.config.caches["full"])

    def target_forward(self, stores: list[CacheStore], saved_logits: Tensor) -> ModelForward:
        return _ObservedForward(self._target, stores, self._device_tokens, saved_logits, self)


class ChainProposer(HeadProposer):
    """MTP and EAGLE-3. Each pass takes a token and the state at the position before it, and drafts the next token."""

    def propose(self, plan: StepPlan, on_bands: BandCallback | None) -> None:
        if not any(span.draft_round for span in plan):
            return
        for indexes, places in self._rounds(plan)[1:]:
            self.run(ChainBatch([plan[index - 1] for index in indexes], self._page_size))
            self._publish(self.sampled[: len(indexes)], places)


class BlockProposer(HeadProposer):
    """DFlash and DSpark. One pass drafts for all sequences, and `sampled` gets `draft_tokens` tokens for each."""

    model: DFlash

    def propose(self, plan: StepPlan, on_bands: BandCallback | None) -> None:
        drafts = [(index, span.draft_round) for index, span in enumerate(plan) if span.draft_round]
        if not drafts:
            return
        indexes, rounds = np.array(drafts).T
        self.run(BlockBatch([plan[index - 1] for index in indexes[rounds == 1]], self.model.config, self._page_size))
        sources = ((rounds == 1).cumsum() - 1) * self.draft_tokens + rounds - 1
        where = upload(np.stack([sources, indexes + DRAFT_BASE]), self.sampled.device)
        self._publish(self.sampled.index_select(0, where[0]), where[1])

    def sample(self, states: Tensor, batch: ForwardBatch) -> Tensor:
        head, size, first = self.model, self.model.config.block_size, int(not self.model.config.sample_from_anchor)

        def by_block(rows: Tensor) -> Tensor:
            """[blocks, size, ...]. A CUDA graph's rows may end in part of a block, which is padding."""
            return torch.unflatten(rows[: len(rows) // size * size], 0, (-1, size))

        states, sampling = (by_block(each)[:, first : first + self.draft_tokens] for each in (states, batch.sampling))
        logits = head.draft_logits(states.flatten(0, 1).contiguous())
        if not head.config.markov_rank:
            return head.ops.sample(
                head.in_target_vocab(logits), sampling.flatten(0, 1).contiguous(), self._saved_logits
            )
        tokens = [by_block(batch.tokens)[:, 0]]
        for own, table in zip(logits.view(*states.shape[:2], -1).unbind(1), sampling.unbind(1), strict=True):
            biased = head.in_target_vocab(head.markov_bias(tokens[-1]).add_(own))
            tokens.append(head.ops.sample(biased, table.contiguous(), self._saved_logits).clamp_(min=0))
        return torch.stack(tokens[1:], dim=1).flatten()


class _ContextTables(MetadataBuilder):
    """For the target's rows: their slots in the head's cache, and for a chain the next tokens and where states go."""

    padding, is_movable = {"slot_mapping": -1}, True

    def __init__(self, page_layout: PageLayout, saved: SavedStates | None) -> None:
        self._page_layout, self._saved = page_layout, saved

    def capacities(self, size: GraphSize) -> list[TableCapacity]:
        chain = {"next_tokens": size.rows, "saved_rows": size.spans} if self._saved else {}
        return [{"slot_mapping": size.rows} | chain]

    def build(self, host_batch: HostBatch) -> StepMetadata:
        tables = {"slot_mapping": host_batch.slot_mapping(self._page_layout)}
        if self._saved:
            next_tokens = np.roll(host_batch.tokens, -1)
            next_tokens[host_batch.last_rows] = [_next_token(host_batch.spans, n) for n in range(len(host_batch.spans))]
            tables |= {"next_tokens": next_tokens, "saved_rows": self._saved.target_rows(host_batch)}
        return StepMetadata(tables)

    def patches(self, host_batch: HostBatch, tables: dict[str, Ints]) -> dict[str, Patch]:
        chain = {"saved_rows": self._saved.target_patch(host_batch)} if self._saved else {}
        return {"slot_mapping": host_batch.slot_patch(self._page_layout)} | chain

    def bind(self, tables: dict[str, Tensor], pages: Tensor, eager_data: Any) -> None:
        self.tables = tables


def _next_token(plan: StepPlan, index: int) -> int:
    """The token after a span. If its sampling is deferred, a draft token is right whenever it is accepted."""
    span = plan[index]
    if span.logits_row is not None and index + 1 < len(plan) and plan[index + 1].draft_round:
        return plan[index + 1].tokens[0]
    return ~index if span.next_token is None else span.next_token


class _ObservedForward(VerifyingForward):
    """The target's pass, and then the head's KV for its rows. Both are in one CUDA graph."""

    def __init__(
        self, target: Model, stores: list[CacheStore], device_tokens: Tensor, saved_logits: Tensor, head: HeadProposer
    ) -> None:
        self._proposer, self._chain = head, head.model if isinstance(head.model, ChainHead) else None
        self._context = _ContextTables(head.page_layout, self._chain.saved if self._chain else None)
        super().__init__(target, stores, device_tokens, saved_logits, head.draft_tokens, [self._context])
        self.bands = range(self.bands.start, head.bands.stop)

    def forward(self, batch: ForwardBatch, on_bands: BandCallback | None = None) -> Tensor:
        config, returns_all_rows = self._proposer.model.config, batch.all_rows
        batch.layer_inputs = dict.fromkeys(config.target_layers)
        batch.all_rows |= not config.target_layers  # the head then reads every row's final hidden state
        states = read = super().forward(batch, on_bands)
        if config.target_layers:
            read = torch.cat([batch.layer_inputs[layer] for layer in config.target_layers], dim=1)
            batch.layer_inputs.clear()
        self._store_context(read, batch)
        if on_bands:
            on_bands(self._proposer.bands)
        return states if batch.all_rows == returns_all_rows else batch.of_last_rows(states)

    def sample(self, states: Tensor, batch: ForwardBatch) -> Tensor:
        """A chain needs a token now even where sampling is deferred, so it gets the likeliest."""
        logits = self.model.compute_logits(states)
        tokens = self.model.ops.sample(logits, batch.sampling, self._saved_logits)
        if not self._chain:
            return tokens
        return torch.where((batch.sampling[:, LOGITS_ROW] > 0) & (tokens != NO_TOKEN), logits.argmax(1).int(), tokens)

    def _store_context(self, states: Tensor, batch: ForwardBatch) -> None:
        proposer, tables = self._proposer, self._context.tables
        if self._chain:
            states, batch.tokens = self._chain.project(states), proposer.read_tokens(tables["next_tokens"])
            self._chain.saved.values.index_copy_(0, tables["saved_rows"].long(), batch.of_last_rows(states))
        slots = tables["slot_mapping"].long() if self.model.ops is TORCH_OPS else tables["slot_mapping"]
        proposer.model.store_context(states, batch, proposer.caches, slots)
