"""A checkpoint's quantization config: which formats it declares, and how many bytes a weight takes in them.

The config only says what to expect. Each tensor's own names and shapes decide its format (`engine/weights/formats/`).
"""

import re
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

CodeType = Literal["int4", "int8", "fp4", "fp8"]  # the integers are unsigned; the floats are E2M1 and E4M3
ScaleType = Literal["float32", "float16", "bfloat16", "e4m3", "e8m0"]

CODE_BITS: dict[CodeType, int] = {"int4": 4, "int8": 8, "fp4": 4, "fp8": 8}
MODELOPT_FILE = "hf_quant_config.json"

_SCALE_BYTES: dict[ScaleType, int] = {"float32": 4, "float16": 2, "bfloat16": 2, "e4m3": 1, "e8m0": 1}
_Size = Annotated[int, Meta(gt=0)]


class Scheme(Struct, frozen=True):
    """How a matrix is quantized, whichever way a file packs it: a value is (code - zero point) * scale.

    E4M3 scales, which are NVFP4's, have too little range alone, and are multiplied by a float32 scale for each row.
    """

    code_type: CodeType
    group_size: _Size | None = None  # the columns that share a scale; None for a whole row
    scale_type: ScaleType = "float32"
    zero_points: bool = False  # without them, an integer's zero point is the middle of its range

    def __str__(self) -> str:
        """Part of a node's fingerprint, so it must not change."""
        groups = f"-g{self.group_size}-{self.scale_type}" if self.group_size else ""
        return self.code_type + groups + "-zp" * self.zero_points

    @property
    def bits(self) -> int:
        return CODE_BITS[self.code_type]

    @property
    def bytes_per_weight(self) -> float:
        """A scale for each row is too small to count."""
        by_group = _SCALE_BYTES[self.scale_type] + self.zero_points
        return self.bits / 8 + (by_group / self.group_size if self.group_size else 0)

    def groups(self, columns: slice) -> slice:
        """The groups that these columns lie in."""
        size = self.group_size
        return slice(columns.start // size, -(-columns.stop // size)) if size else slice(0, 1)

    def holds(self, other: "Scheme") -> bool:
        """Whether a matrix in the `other` scheme can be held in this one exactly, by repeating its scales."""
        is_finer = not other.group_size or bool(self.group_size and other.group_size % self.group_size == 0)
        return is_finer and self == msgspec.structs.replace(other, group_size=self.group_size)


ROW_FP8 = Scheme("fp8")  # the only scheme whose GEMMs always quantize their inputs too
NVFP4 = Scheme("fp4", 16, "e4m3")
MXFP4 = Scheme("fp4", 32, "e8m0")


class Block(NamedTuple):
    """The rows and columns that share one scale in a checkpoint's files."""

    rows: int
    columns: int


class DeclaredScheme(Struct, frozen=True):
    scheme: Scheme
    block_rows: _Size = 1

    @property
    def block(self) -> Block | None:
        return Block(self.block_rows, self.scheme.group_size) if self.scheme.group_size else None


class QuantizationConfig(Struct, frozen=True):
    method: str  # the config's `quant_method`, and `gptq_v2` for that layout
    declared: tuple[DeclaredScheme, ...]  # the main one comes first
    at_load: bool = False  # every projection is held in the main scheme, whatever its tensors are
    stored_bytes: float = 0.0  # for each weight of the layers, those that are left in 16 bits included

    @property
    def scheme(self) -> Scheme:
        return self.declared[0].scheme

    @property
    def bytes_per_weight(self) -> float:
        return max(self.scheme.bytes_per_weight, self.stored_bytes)


FP8_AT_LOAD = QuantizationConfig("fp8", (DeclaredScheme(ROW_FP8),), at_load=True)


def read_quantization(fields: dict[str, Any]) -> QuantizationConfig | None:
    """Reads a config's `quantization_config`. Returns None if it leaves the weights alone, as one for the KV may."""
    if not (saved := fields.get("quantization_config")):
        return None
    try:
        method = msgspec.convert(saved, _Method).quant_method.lower()
        if method not in _READERS:
            raise ValueError(f"`quant_method` must be one of {', '.join(_READERS)}, not {method!r}")
        declared = _READERS[method](saved, fields.get("dtype") or fields.get("torch_dtype"))
    except ValueError as error:
        raise ValueError(f"in `quantization_config`, {error}") from error
    if method == "gptq" and _gptq_layout(saved) == "gptq_v2":
        method = "gptq_v2"
    return QuantizationConfig(method, tuple(declared)) if declared else None


def from_modelopt_file(saved: dict[str, Any]) -> dict[str, Any]:
    """The `quantization_config` that `hf_quant_config.json` stands for."""
    return {**saved, "quant_method": "modelopt"}


class _Method(Struct):
    quant_method: str


def _require(name: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise ValueError(f"`{name}` must be {' or '.join(map(repr, supported))}, not {value!r}")


def _integers(bits: int, group_size: int | None, scale_type: ScaleType, zero_points: bool) -> DeclaredScheme:
    """A group size of -1 stands for a whole row."""
    code_type: CodeType = "int4" if bits == 4 else "int8"
    if group_size is None or group_size <= 0:
        return DeclaredScheme(Scheme(code_type, zero_points=zero_points))
    return DeclaredScheme(Scheme(code_type, group_size, scale_type, zero_points))


def _fp8_blocks(block: tuple[int, int] | None) -> DeclaredScheme:
    return DeclaredScheme(Scheme("fp8", block[1]), block[0]) if block else DeclaredScheme(ROW_FP8)


class _Fp8(Struct):
    weight_block_size: tuple[_Size, _Size] | None = None


def _read_fp8(saved: dict[str, Any], dtype: str | None) -> list[DeclaredScheme]:
    return [_fp8_blocks(msgspec.convert(saved, _Fp8).weight_block_size)]


_MODELOPT = {
    "FP8": DeclaredScheme(ROW_FP8),
    "FP8_PER_CHANNEL_PER_TOKEN": DeclaredScheme(ROW_FP8),
    "FP8_PB_WO": _fp8_blocks((128, 128)),
    "NVFP4": DeclaredScheme(NVFP4),
    "W4A16_NVFP4": DeclaredScheme(NVFP4),
}


class _ModeloptLayer(Struct):
    quant_algo: str | None = None


class _Modelopt(_ModeloptLayer):
    quantized_layers: dict[str, _ModeloptLayer] = {}


def _read_modelopt(saved: dict[str, Any], dtype: str | None) -> list[DeclaredScheme]:
    """The other algorithms scale or rotate a layer's inputs, or have codes of other types."""
    modelopt = msgspec.convert(saved.get("quantization") or saved, _Modelopt)
    if not modelopt.quant_algo and saved["quant_method"].lower() != "modelopt":
        raise ValueError("`quant_algo` is missing")
    if modelopt.quant_algo == "FP8" and saved.get("weight_block_size"):
        return _read_fp8(saved, dtype)
    is_mixed = modelopt.quant_algo == "MIXED_PRECISION" and modelopt.quantized_layers
    layers = modelopt.quantized_layers.values() if is_mixed else [modelopt]
    algorithms = Counter(layer.quant_algo for layer in layers if layer.quant_algo)
    for algorithm in algorithms:
        _require("quant_algo", algorithm, *_MODELOPT)
    return [_MODELOPT[algorithm] for algorithm, _ in algorithms.most_common()]


class _Awq(Struct):
    bits: int
    group_size: int = 128
    version: str | None = None
    format: str | None = None  # the newer name of `version`


def _read_awq(saved: dict[str, Any], dtype: str | None) -> list[DeclaredScheme]:
    awq = msgspec.convert(saved, _Awq)
    _require("bits", awq.bits, 4)
    _require("version", (awq.version or "gemm").lower(), "gemm")
    _require("format", (awq.format or "gemm").lower(), "gemm")
    return [_integers(awq.bits, awq.group_size, "float16", zero_points=True)]


class _Gptq(Struct):
    bits: int
    group_size: int = 128
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False
    pack_dtype: str = "int32"
    dynamic: dict[str, dict[str, Any]] | None = None  # other values for the modules that match; `-:` leaves them out


def _gptq_layout(saved: dict[str, Any]) -> object:
    return saved.get("checkpoint_format") or saved.get("format") or "gptq"


def _read_gptq(saved: dict[str, Any], dtype: str | None) -> list[DeclaredScheme]:
    _require("checkpoint_format", _gptq_layout(saved), "gptq", "gptq_v2")
    for name in ("is_marlin_format", "rotation", "adapter"):
        _require(name, saved.get(name) or None, None)
    dynamic = msgspec.convert(saved, _Gptq).dynamic or {}
    overrides = [fields for pattern, fields in dynamic.items() if not pattern.startswith("-:")]
    schemes = []
    for gptq in (msgspec.convert(saved | fields, _Gptq) for fields in ({}, *overrides)):
        _require("bits", gptq.bits, 4, 8)
        _require("pack_dtype", gptq.pack_dtype, "int32")
        if gptq.desc_act and gptq.group_size > 0 and not gptq.static_groups:
            raise ValueError("`desc_act` is set, and groups of columns that are not adjacent are not supported")
        schemes.append(_integers(gptq.bits, gptq.group_size, "float16", zero_points=not gptq.sym))
    return schemes


class _CompressedWeights(Struct):
    type: str = "int"
    num_bits: int = 8
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[_Size, _Size] | None = None
    actorder: str | bool | None = None


class _CompressedGroup(Struct):
    weights: _CompressedWeights | None = None


class _Compressed(Struct):
    config_groups: dict[str, _CompressedGroup] | None = None
    transform_config: dict[str, Any] | None = None  # rotations, which the model code would have to undo
    sparsity_config: dict[str, Any] | None = None


def _read_compressed_tensors(saved: dict[str, Any], dtype: str | None) -> list[DeclaredScheme]:
    compressed = msgspec.convert(saved, _Compressed)
    if compressed.transform_config:
        raise ValueError("`transform_config` is set, and rotations are not supported")
    _require("sparsity_config.format", (compressed.sparsity_config or {}).get("format", "dense"), "dense")
    if re.search("marlin|lut", str(saved.get("format"))):
        raise ValueError(f"`format` {saved['format']!r} is not supported")
    groups = (compressed.config_groups or {}).values()
    return [_compressed_scheme(group.weights, dtype) for group in groups if group.weights]


def _compressed_scheme(weights: _CompressedWeights, dtype: str | None) -> DeclaredScheme:
    _require("type", weights.type, "int", "float")
    _require("num_bits", weights.num_bits, 4, 8)
    if weights.actorder in ("group", "dynamic", True):
        raise ValueError("`actorder` is by group, and groups of columns that are not adjacent are not supported")
    scale_type: ScaleType = "float16" if dtype == "float16" else "float32" if dtype == "float32" else "bfloat16"
    if weights.type == "int":
        _require("block_structure", weights.block_structure, None)
        return _integers(weights.num_bits, weights.group_size, scale_type, zero_points=not weights.symmetric)
    _require("symmetric", weights.symmetric, True)
    if weights.num_bits == 4:
        _require("group_size", weights.group_size, NVFP4.group_size, MXFP4.group_size)
        return DeclaredScheme(NVFP4 if weights.group_size == NVFP4.group_size else MXFP4)
    if weights.group_size == 32:  # MXFP8
        return DeclaredScheme(Scheme("fp8", 32, "e8m0"))
    by_group = (1, weights.group_size) if weights.group_size and weights.group_size > 0 else None
    return _fp8_blocks(weights.block_structure or by_group)


_READERS: dict[str, Callable[[dict[str, Any], str | None], list[DeclaredScheme]]] = {
    "fp8": _read_fp8,
    "fbgemm_fp8": _read_fp8,
    "modelopt": _read_modelopt,
    "modelopt_fp8": _read_modelopt,
    "modelopt_fp4": _read_modelopt,
    "modelopt_mixed": _read_modelopt,
    "awq": _read_awq,
    "gptq": _read_gptq,
    "compressed-tensors": _read_compressed_tensors,
    "mxfp4": lambda saved, dtype: [DeclaredScheme(MXFP4)],
}
