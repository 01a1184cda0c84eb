"""The target model's pass on a node that speculates, which ends by accepting draft tokens."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from kvrelay.engine.batch import ForwardBatch, GraphSize, HostBatch, MetadataBuilder, StepMetadata, TableCapacity
from kvrelay.engine.kv_memory import CacheStore
from kvrelay.engine.model_forward import BandCallback, ModelForward
from kvrelay.engine.models import Model
from kvrelay.engine.spec_decode.acceptance import acceptance_rules


class _AcceptanceRules(MetadataBuilder):
    is_movable = True

    def capacities(self, size: GraphSize) -> list[TableCapacity]:
        return [{"rules": size.spans}]

    def build(self, host_batch: HostBatch) -> StepMetadata:
        outcomes = [span.is_accepted if span.draft_round else False for span in host_batch.spans]
        return StepMetadata({"rules": acceptance_rules(outcomes)})

    def bind(self, tables: dict[str, Tensor], pages: Tensor, eager_data: Any) -> None:
        self.table = tables["rules"]


class VerifyingForward(ModelForward):
    """Leaves each span's count of accepted draft tokens, and the token after them, for the next step."""

    def __init__(
        self,
        target: Model,
        stores: list[CacheStore],
        device_tokens: Tensor,
        saved_logits: Tensor,
        draft_tokens: int,
        more_builders: Iterable[MetadataBuilder] = (),
    ) -> None:
        self._rules, self._draft_tokens = _AcceptanceRules(), draft_tokens
        super().__init__(target, stores, device_tokens, device_tokens, saved_logits, [self._rules, *more_builders])

    def forward(self, batch: ForwardBatch, on_bands: BandCallback | None = None) -> Tensor:
        states, rules = super().forward(batch, on_bands), self._rules.table
        if len(rules) > 1:  # or else it has no draft token
            inputs = batch.of_last_rows(batch.tokens)
            self.model.ops.keep_accepted(inputs, rules, self._device_tokens, self._draft_tokens)
        return states
