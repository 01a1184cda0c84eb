"""How a node answers `RecordExperts`."""

from msgspec import Struct

NO_EXPERTS = "the model has no experts, or runs them in the code of `transformers`, so there are none"


class LayerCounts(Struct, frozen=True):
    layer: int
    tokens: list[int]  # by expert
    steps: list[int]  # by expert: the steps in which it had any token, so that its weights were read


class ExpertCounts(Struct, frozen=True):
    """The result of `RecordExperts`."""

    recording: bool
    layers: list[LayerCounts]
