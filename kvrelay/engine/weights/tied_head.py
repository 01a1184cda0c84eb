"""Checks that a checkpoint whose config ties the output head to the embedding does not hold another head."""

import re
from collections.abc import Mapping

from kvrelay.checkpoint.saved_model import Checkpoint
from kvrelay.engine.weights.registry import TensorShape
from kvrelay.engine.weights.sources import WeightSource
from kvrelay.protocol.errors import CheckpointError

_HEAD = "lm_head.weight"
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|embed_in|wte|word_embeddings)\.weight")
_COMPARED_ROWS = 4096


def check_tied_head(checkpoint: Checkpoint, source: WeightSource, shapes: Mapping[str, TensorShape]) -> None:
    """Refuses a saved head that differs from the embedding, which `transformers` would silently untie.

    `shapes` has the tensors that the model reads.
    """
    if not checkpoint.files or checkpoint.config.head != "tokens" or _HEAD in shapes or not source.has(_HEAD):
        return
    for name in filter(_EMBEDDING.fullmatch, shapes):
        rows, _ = shape = shapes[name]
        for start in range(0, rows, _COMPARED_ROWS):
            part = (slice(start, min(rows, start + _COMPARED_ROWS)),)
            head, embedding = (source.read(each, shape, part)[0].bfloat16() for each in (_HEAD, name))
            if not head.equal(embedding):
                raise CheckpointError(
                    f"the config in {checkpoint.folder} has `tie_word_embeddings`, but {_HEAD} differs from {name}; "
                    "set `tie_word_embeddings` to false to use that head"
                )
