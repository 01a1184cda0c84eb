"""The scales of an FP8 KV cache: read from a checkpoint, or chosen from a bound so that nothing is clipped.

The cache holds each key and value divided by its KV head's scale. A scale depends on no other head, so it is the same
at every tensor-parallel size. Scales are registered like weights, so they are saved, copied and rolled back with them.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.engine.quantization import FP8_MAX, dequantized
from kvrelay.engine.weights.sources import WeightSource
from kvrelay.protocol.errors import CheckpointError

SCALE_NAMES = "key_cache_scale", "value_cache_scale"  # in sharded saves and in copies between nodes
# The names of calibrated scales within an attention block, as llm-compressor, ModelOpt, AutoFP8 and Quark write them.
CALIBRATED_KEYS = "k_scale", "k_proj.k_scale", "attn.k_scale", "kv_scale", "k_proj.output_scale"
CALIBRATED_VALUES = "v_scale", "v_proj.v_scale", "attn.v_scale", "kv_scale", "v_proj.output_scale"

_HEADROOM = 2  # for adapters, for rounding, and for inputs that a calibration has not seen
_MIN_UNSCALED_BOUND = 2  # below this, most values would be subnormal in FP8 at a scale of 1
_MIN_SCALE, _MAX_SCALE = 2.0**-60, 2.0**60  # so that a scale and its reciprocal are finite in float32


class KvBound(NamedTuple):
    """The largest magnitude that each of a rank's heads can store, whatever the model's input is."""

    inputs: frozenset[str]  # the names of the weights that it is computed from
    compute: Callable[[], Tensor]  # [heads]
    module: str = ""  # the projection on which a LoRA adapter could raise it, if there is one
    of_adapter: Callable[[Tensor, Tensor], Tensor] | None = None  # by how much, for this rank's A and B


class ScaleEntry(NamedTuple):
    """The scale of one head."""

    name: str
    head: int
    value: float


@dataclass(frozen=True, slots=True)
class KvScale:
    """The scales of one layer's keys, or of its values."""

    name: str
    total_heads: int
    heads: range  # this rank's
    values: Tensor  # [heads], float32. Kernels and CUDA graphs read it, so it is only ever written in place.
    bound: KvBound
    calibrated_names: tuple[str, ...]  # under which quantization libraries save it

    def load(self, source: WeightSource | None) -> None:
        """Takes the scales that `source` has saved, or else derives them from the weights as they now are."""
        saved = self.read_saved(source) if source else None
        self.values.copy_(scale_for(self.bound.compute()) if saved is None else saved)

    def read_saved(self, source: WeightSource) -> Tensor | None:
        ours = slice(self.heads.start, self.heads.stop)
        if source.has(self.name):  # a sharded save has the other heads in the files of other ranks
            saved = dequantized(source.read(self.name, (self.total_heads,), (ours,))).float()
            check_scales(self.name, saved)
            return saved
        if not (name := next(filter(source.has, self.calibrated_names), None)):
            return None
        saved = _read(source, name)
        if len(saved) not in (1, self.total_heads):
            raise CheckpointError(
                f"{name} has {len(saved)} values, but --kv-dtype fp8 takes one scale for a layer or for each KV head"
            )
        check_scales(name, saved)
        # ModelOpt saves 1 in place of any smaller scale, so 1 has headroom already.
        return torch.where(saved == 1, saved, saved * _HEADROOM).expand(self.total_heads)[ours]

    def check_adapter(self, a: Tensor, b: Tensor) -> None:
        """Refuses an adapter on `bound.module` that could use up more than the headroom."""
        assert self.bound.of_adapter is not None
        base, added = self.bound.compute(), self.bound.of_adapter(a, b)
        if (added > torch.maximum(FP8_MAX * self.values - base, (_HEADROOM - 1) * base)).any():
            raise CheckpointError(
                f"it could more than double the outputs of {self.bound.module}, and --kv-dtype fp8 would clip them; "
                "merge it into the model, or leave that flag out"
            )

    def entries(self) -> list[ScaleEntry]:
        """The scales that are not 1."""
        by_head = zip(self.heads, self.values.tolist(), strict=True)
        return [ScaleEntry(self.name, head, value) for head, value in by_head if value != 1]


def read_calibrated(source: WeightSource, weights: Iterable[str]) -> dict[str, Tensor]:
    """Copies of the scales that a library has saved for the attention blocks of these weights, unchecked."""
    blocks = {name.removesuffix(".o_proj.weight") for name in weights if name.endswith(".self_attn.o_proj.weight")}
    names = {f"{block}.{name}" for block in blocks for name in CALIBRATED_KEYS + CALIBRATED_VALUES}
    return {name: _read(source, name).clone() for name in sorted(filter(source.has, names))}


def _read(source: WeightSource, name: str) -> Tensor:
    return dequantized(source.read(name, source.shape_of(name), ())).flatten().float()


def scale_for(bound: Tensor) -> Tensor:
    """The smallest power of two that fits each bound into FP8 with headroom, or 1 if that serves as well."""
    mantissa, exponent = torch.frexp((bound * _HEADROOM / FP8_MAX).clamp(_MIN_SCALE, _MAX_SCALE).cpu())
    scale = torch.exp2((exponent - (mantissa == 0.5).int()).double())
    is_unscaled = (scale <= 1) & ((bound >= _MIN_UNSCALED_BOUND) | (bound == 0)).cpu()
    return torch.where(is_unscaled, 1, scale).float()


def check_scales(name: str, scales: Tensor) -> None:
    if not ((scales.float() >= _MIN_SCALE) & (scales.float() <= _MAX_SCALE)).all():
        raise CheckpointError(f"--kv-dtype fp8 cannot use {name}: a scale must be positive and finite")
