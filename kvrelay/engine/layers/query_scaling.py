"""The scaling of queries by their position, with which Mistral keeps attention sharp in long contexts."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvrelay.checkpoint.families.mistral3 import QueryScaling
from kvrelay.engine.batch import GraphSize, HostBatch, Ints, MetadataBuilder, Patch, StepMetadata, TableCapacity
from kvrelay.engine.layers.factory import LayerFactory


class QueryScaler(MetadataBuilder):
    """Computes each row's factor on the host, once for all layers."""

    is_movable = True

    def __init__(self, scaling: QueryScaling) -> None:
        self._scaling = scaling

    def capacities(self, size: GraphSize) -> list[TableCapacity]:
        return [{"factors": size.rows}]

    def build(self, host_batch: HostBatch) -> StepMetadata:
        return StepMetadata({"factors": self._factor_bits(host_batch.positions)})

    def patches(self, host_batch: HostBatch, tables: dict[str, Ints]) -> dict[str, Patch]:
        return {"factors": host_batch.row_patch(self._factor_bits(host_batch.moved(host_batch.ends - 1)))}

    def bind(self, tables: dict[str, Tensor], pages: Tensor, eager_data: Any) -> None:
        self._factors = tables["factors"].view(torch.float32)[:, None, None]

    def scale(self, queries: Tensor) -> None:
        """Scales [rows, heads, head_dim] in place."""
        queries.mul_(self._factors)

    def _factor_bits(self, positions: Ints) -> Ints:
        factors = 1 + self._scaling.beta * np.log1p(positions // self._scaling.period)
        return factors.astype(np.float32).view(np.int32)


def query_scaler(factory: LayerFactory, scaling: QueryScaling) -> QueryScaler | None:
    """The model's scaler, or None if every position that the engine can reach has a factor of 1."""
    if not scaling.beta or factory.sizes.max_tokens <= scaling.period:
        return None
    return factory.metadata_builder(QueryScaler, lambda: QueryScaler(scaling))
