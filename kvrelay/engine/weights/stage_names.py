"""The names of the weights of other pipeline stages.

A stage builds only its own layers. It learns the other weights' names and shapes at start, so that all ranks accept,
refuse and list the same tensors in an update or a save.
"""

from collections.abc import Callable

import msgspec
from msgspec import Struct

from kvrelay.checkpoint.quantization import Scheme
from kvrelay.engine.weights.loader import WeightAlias, WeightRegistry
from kvrelay.engine.weights.sources import TensorShape


class _StageNames(Struct):
    shapes: dict[str, TensorShape]
    schemes: dict[str, Scheme | None]
    aliases: dict[str, tuple[TensorShape, list[str], bool]]
    kv_scales: set[str]


def learn_other_stages(registry: WeightRegistry, all_gather: Callable[[bytes], list[bytes]]) -> None:
    """A collective. Adds every rank's names to the registry, which has no entries for them and so writes nothing."""
    aliases = {name: (each.shape, [*each.extractors], each.is_transposed) for name, each in registry.aliases.items()}
    ours = _StageNames(registry.shapes, registry.schemes, aliases, registry.kv_scale_names)
    for theirs in (
        msgspec.msgpack.decode(each, type=_StageNames) for each in set(all_gather(msgspec.msgpack.encode(ours)))
    ):
        registry.shapes |= theirs.shapes
        registry.schemes |= theirs.schemes
        registry.other_kv_scales |= theirs.kv_scales
        for name, (shape, canonical, is_transposed) in theirs.aliases.items():
            unused_extractors = dict.fromkeys(canonical, lambda whole: whole)
            registry.aliases.setdefault(name, WeightAlias(shape, unused_extractors, is_transposed))
