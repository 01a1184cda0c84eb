"""The model families. A config's `code` names a module here, whose `build(factory)` returns a `Model`."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.engine.batch import Batch
from kvrelay.engine.layers.ops import Ops
from kvrelay.engine.layers.parallel import TensorGroup
from kvrelay.engine.planner import Planner


class Model(Protocol):
    config: ModelConfig
    ops: Ops
    ranks: TensorGroup
    planners: list[Planner]
    can_be_captured: bool
    classes: Tensor  # of the classification head, if there is one

    def states(self, tokens: Tensor, batch: Batch, caches: list[Tensor], on_stored: Callable[[int], None]) -> Tensor:
        """Returns the final hidden states of each span's last token, or of all rows if the batch asks for them.

        `on_stored` is called with each layer's index as soon as the layer has written its cache.
        """
        ...

    def logits(self, hidden_states: Tensor) -> Tensor: ...
