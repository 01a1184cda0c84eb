"""The model families. A config's `code` names a module here, whose `build(factory)` returns a `Model`."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.engine.batch import ForwardBatch, MetadataBuilder
from kvrelay.engine.layers.ops import Ops
from kvrelay.engine.layers.parallel import TensorParallelGroup


class Model(Protocol):
    ops: Ops
    tp_group: TensorParallelGroup
    metadata_builders: list[MetadataBuilder]
    supports_cuda_graph: bool
    classifier_weight: Tensor  # of the classification head, if there is one

    @property
    def config(self) -> ModelConfig: ...

    def forward(
        self, tokens: Tensor, batch: ForwardBatch, caches: list[Tensor], on_stored: Callable[[int], None]
    ) -> Tensor:
        """Returns the final hidden states of each span's last token, or of all rows if the batch asks for them.

        `on_stored` is called with each layer's index as soon as the layer has written its cache.
        """
        ...

    def compute_logits(self, hidden_states: Tensor) -> Tensor: ...
