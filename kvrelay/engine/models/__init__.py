"""Model code. A config's `code` names a module here, whose `build(parts)` gives a `Model`."""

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
    can_be_captured: bool  # in a CUDA graph
    classes: Tensor  # the weight of a classification head, if it has one

    def states(self, tokens: Tensor, batch: Batch, caches: list[Tensor], on_stored: Callable[[int], None]) -> Tensor:
        """Of each span's last token, or of all rows. `on_stored` hears of each layer once it has written its cache."""
        ...

    def logits(self, states: Tensor) -> Tensor: ...
