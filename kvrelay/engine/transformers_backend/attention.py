"""Paged attention for the layers of a `transformers` model, which reach it one after the other in a forward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.engine.batch import ForwardBatch
from kvrelay.engine.layers.attention import PLAIN_QKV
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.norm import QKNorm
from kvrelay.engine.transformers_backend.plan import cos_sin_rows


class LayerAttention(NamedTuple):
    """The fields of a layer's `AttentionShape` that only the model's code knows."""

    heads: int  # of all ranks
    scale: float
    softcap: float | None
    has_sinks: bool


class PagedAttention:
    def __init__(self, factory: LayerFactory, layers: list[LayerAttention]) -> None:
        config, shard = factory.config, factory.tp_group.shard
        self._ops, self._tp_group, self._kv_heads = (
            factory.ops,
            factory.tp_group,
            shard.kv_heads(config.num_key_value_heads),
        )
        self._heads = [shard.part(layer.heads) for layer in layers]
        shapes = [factory.attention_shape(config.store_of(n))._replace(**x._asdict()) for n, x in enumerate(layers)]
        self._backends = [factory.attention(shape._replace(heads=shape.heads // shard.tp_size)) for shape in shapes]

    @contextmanager
    def in_step(self, batch: ForwardBatch, caches: list[Tensor], on_stored: Callable[[int], None]) -> Iterator[None]:
        """Surrounds a forward pass. No cache is kept after it, as a node may free them."""
        self._layer, self._caches = 0, caches
        self._positions, self._on_stored = batch.positions, on_stored
        self._rotations: dict[Tensor, tuple[Tensor, Tensor]] = {}
        try:
            yield
        finally:
            del self._caches, self._positions, self._on_stored, self._rotations

    def __call__(self, _: Any, query: Tensor, key: Tensor, value: Tensor, *__: Any, **options: Any) -> Tensor:
        """The attention interface. Under tensor parallelism, the model may pass this rank's heads or all of them."""
        own, (_, heads, rows, head_dim), value_dim = self._heads[self._layer], query.shape, value.shape[3]
        if value_dim < head_dim:  # as in MLA, whose keys and values are cached expanded
            value = functional.pad(value, (0, head_dim - value_dim))
        parts = _own(query[0], own), _own(key[0], self._kv_heads), _own(value[0], self._kv_heads)
        qkv = torch.cat([each.transpose(0, 1) for each in parts], dim=1)
        qkv = qkv.to(value.dtype).contiguous()  # some families apply RoPE in float32, and do not cast back
        sinks = options.get("s_aux")
        output = self.attend(qkv, sinks=None if sinks is None else _own(sinks, own))[..., :value_dim].flatten(1)
        if heads > len(own):
            output = self._tp_group.gather_logits(output, heads * value_dim)
        return output.view(1, rows, heads, value_dim)

    def rotation(self, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """The model's own cosines and sines as a cos-sin cache, and each row's index in it. Layers share the result."""
        if cos not in self._rotations:
            self._rotations[cos] = (
                cos_sin_rows(cos, sin),
                torch.arange(cos.shape[1], dtype=torch.int32, device=cos.device),
            )
        return self._rotations[cos]

    def attend(
        self,
        qkv: Tensor,
        rotation: tuple[Tensor, Tensor] | None = None,
        norm: QKNorm | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Stores the next layer's KV and attends. `qkv` is [rows, this rank's heads, head_dim]."""
        backend, cache = self._backends[self._layer], self._caches[self._layer]
        cos_sin, positions = rotation or (None, self._positions)
        self._ops.rope_and_store(qkv, cos_sin, positions, cache, backend.slot_mapping, norm, None, PLAIN_QKV)
        self._on_stored(self._layer)
        self._layer += 1
        return backend.attend(qkv, cache, None, sinks)


def _own(heads: Tensor, own: range) -> Tensor:
    return heads if len(heads) == len(own) else heads[own.start : own.stop]
