"""LoRA adapters as PEFT saves them: finding one, reading and checking its files, and the flags that configure them."""

import hashlib
import math
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
import regex
from msgspec import Meta, Struct
from numpy.typing import NDArray

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.files import read_json, resolve_within, strip_model_prefix
from kvrelay.checkpoint.hubs import HUB_NAME, download
from kvrelay.protocol.desired_state import ADAPTER_NAME, MAX_ADAPTERS
from kvrelay.protocol.errors import CheckpointError, CommandError, StartupError, blaming
from kvrelay.settings import NodeSettings

ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"

RANK_CHUNK = 16  # LoRA ranks are padded to a multiple of this, the least that tensor cores take at a time

_MAX_CONFIG_BYTES = 2**20
_PATTERN_SECONDS = 1.0
# These only tell how it was trained, or where it came from, or qualify a field that is checked.
_IGNORED_FIELDS = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config", "runtime_config"),
    *("megatron_core", "qalora_group_size", "layers_pattern", "ensure_weight_tying"),
    *("merge_weights", "lorap_lr_ratio", "lorap_emb_lr"),  # of early versions of PEFT, and of ms-swift
    "fan_in_fan_out",  # PEFT itself turns it off for linear layers
}

_MAX_HEADER_BYTES = 2**24
_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
_VALUE_BYTES = {"F32": 4, "F16": 2, "BF16": 2}

_DEFAULT_SLOTS, _DEFAULT_RANK = 8, 64

LoRARank = Annotated[int, Meta(ge=1)]
ModuleShapes = Mapping[str, tuple[int, int]]  # the outputs and inputs of each module that can be adapted
ByteOffset = Annotated[int, Meta(ge=0)]


class LoraConfig(Struct, frozen=True):
    """An `adapter_config.json`: which modules are adapted, at what rank and scale."""

    peft_type: Literal["LORA"]
    r: LoRARank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, LoRARank] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: str | list[str] = ".*"
    exclude_modules: str | list[str] = []
    layers_to_transform: int | list[int] = []
    bias: Literal["none"] = "none"
    # The other initializations, such as PiSSA, also change the base model's weights.
    init_lora_weights: bool | Literal["gaussian", "eva", "orthogonal"] = True

    def targets(self, module: str) -> bool:
        layers = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        if layers and module not in self.target_modules and not any(f".layers.{n}." in f".{module}" for n in layers):
            return False
        is_named = self.target_modules == "all-linear" or _is_among(module, self.target_modules)
        return is_named and not _is_among(module, self.exclude_modules)

    def rank(self, module: str) -> int:
        return self.rank_pattern.get(_first_ending(self.rank_pattern, module), self.r)

    def scale(self, module: str) -> float:
        alpha = self.alpha_pattern.get(_first_ending(self.alpha_pattern, module), self.lora_alpha)
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_lora_config(folder: Path) -> LoraConfig:
    """A field that we do not know may be a new variant, so it is refused if it is set."""
    path = folder / ADAPTER_CONFIG_FILE
    if not path.is_file() or path.stat().st_size > _MAX_CONFIG_BYTES:
        raise CheckpointError(f"there is no {ADAPTER_CONFIG_FILE} of at most {_MAX_CONFIG_BYTES} bytes")
    fields = {name: value for name, value in read_json(path, dict[str, Any]).items() if value is not None}
    try:
        config = msgspec.convert(fields, LoraConfig)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"its {ADAPTER_CONFIG_FILE} is not supported: {error!s:.400}") from error
    if others := [name for name in fields.keys() - _IGNORED_FIELDS - set(LoraConfig.__struct_fields__) if fields[name]]:
        raise CheckpointError(f"`{min(others):.200}` in its {ADAPTER_CONFIG_FILE} is not supported")
    return config


def _is_among(module: str, modules: str | list[str]) -> bool:
    if isinstance(modules, str):
        return _matches(modules, module)
    return any(f".{module}".endswith(f".{each}") for each in modules)


def _first_ending(patterns: Iterable[str], module: str) -> str:
    return next((pattern for pattern in patterns if _matches(rf"(?:.*\.)?(?:{pattern})", module)), module)


def _matches(pattern: str, module: str) -> bool:
    try:
        return bool(regex.fullmatch(pattern, module, timeout=_PATTERN_SECONDS, concurrent=True))
    except (regex.error, TimeoutError) as error:
        raise CheckpointError(
            f"the pattern {pattern!r:.200} in its {ADAPTER_CONFIG_FILE} cannot be used: {error}"
        ) from error


class SafetensorsEntry(Struct, frozen=True):
    dtype: Literal["F32", "F16", "BF16"]
    shape: tuple[int, ...]
    data_offsets: tuple[ByteOffset, ByteOffset]


class LoRADelta(NamedTuple):
    """A module's weight gains `scale * b @ a`."""

    a: SafetensorsEntry
    b: SafetensorsEntry
    scale: float


class SavedAdapter(NamedTuple):
    digest: str
    deltas: dict[str, LoRADelta]  # by module
    data: NDArray[np.uint8]


def read_adapter(folder: Path, shapes: ModuleShapes, max_rank: int) -> SavedAdapter:
    """Checks an adapter's tensors against its config and the model, and reads them.

    The file is read once, by hand. A memory map would crash the node if a trainer rewrote the file meanwhile, and the
    other method of `safetensors` holds up the step loop for as long as it copies.
    """
    config, path = read_lora_config(folder), folder / ADAPTER_WEIGHTS_FILE
    if not path.is_file():
        raise CheckpointError(f"there is no {ADAPTER_WEIGHTS_FILE}; a pickled adapter_model.bin is never read")
    try:
        with path.open("rb") as file:
            header = file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES))
            deltas = _read_deltas(msgspec.json.decode(header, type=dict[str, Any]), config, shapes, max_rank)
            data = np.empty(_data_size([entry for delta in deltas.values() for entry in delta[:2]]), np.uint8)
            if file.readinto(data.data) < len(data):
                raise ValueError("it is cut short")
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"cannot read {ADAPTER_WEIGHTS_FILE}: {error!s:.400}") from error
    digest = hashlib.sha256(msgspec.json.encode(deltas, order="sorted"))
    digest.update(data.data)
    return SavedAdapter(digest.hexdigest()[:32], deltas, data)


def _read_deltas(
    header: dict[str, Any], config: LoraConfig, shapes: ModuleShapes, max_rank: int
) -> dict[str, LoRADelta]:
    deltas = {}
    for name in sorted(header.keys() - {"__metadata__"}):
        if not (match := _FACTOR.fullmatch(name)):
            raise CheckpointError(f"its tensor {name:.200} is not supported, only those of `lora_A` and `lora_B`")
        saved = match[1]
        module = f"model.{strip_model_prefix(saved)}"
        if module not in shapes:
            raise CheckpointError(f"it adapts {saved:.200}, which is not supported for this model")
        if not config.targets(saved):
            raise CheckpointError(f"it has tensors for {saved}, which its config does not target")
        if (rank := config.rank(saved)) > max_rank:
            raise CheckpointError(f"it has rank {rank} for {saved}, and --max-lora-rank is {max_rank}")
        (outputs, inputs), stem = shapes[module], f"base_model.model.{saved}.lora_"
        a = _checked_entry(header, f"{stem}A.weight", (rank, inputs))
        b = _checked_entry(header, f"{stem}B.weight", (outputs, rank))
        deltas[module] = LoRADelta(a, b, config.scale(saved))
    if not deltas:
        raise CheckpointError(f"its {ADAPTER_WEIGHTS_FILE} has no tensors")
    return deltas


def _checked_entry(header: dict[str, Any], name: str, shape: tuple[int, int]) -> SafetensorsEntry:
    if name not in header:
        raise CheckpointError(f"its {ADAPTER_WEIGHTS_FILE} lacks {name}")
    entry = msgspec.convert(header[name], SafetensorsEntry)
    if entry.shape != shape:
        raise CheckpointError(f"its {name} has shape {entry.shape!s:.200}, but its config and the model imply {shape}")
    return entry


def _data_size(entries: list[SafetensorsEntry]) -> int:
    """Tensors follow each other without gaps, so their shapes bound what is read."""
    end = 0
    for entry in sorted(entries, key=lambda entry: entry.data_offsets):
        start, end = end, end + math.prod(entry.shape) * _VALUE_BYTES[entry.dtype]
        if entry.data_offsets != (start, end):
            raise ValueError("its tensors are not where their shapes put them")
    return end


class LoRACapacity(NamedTuple):
    """How many LoRA adapters a node has memory for, and up to which rank."""

    slots: int
    rank: int

    @property
    def chunks(self) -> int:
        return -(-self.rank // RANK_CHUNK)

    def values(self, config: ModelConfig) -> int:
        """The values to allocate, for the A and B matrices of seven projections in every layer."""
        attention = 4 * config.hidden_size + config.qkv_size + config.num_attention_heads * config.head_dim
        mlp = 3 * (config.hidden_size + config.intermediate_size)
        return self.slots * self.chunks * RANK_CHUNK * config.num_hidden_layers * (attention + mlp)


def lora_capacity(settings: NodeSettings) -> LoRACapacity | None:
    """None if the node serves no adapters."""
    flagged = len(settings.lora or ())
    if flagged > (most := settings.max_loras or MAX_ADAPTERS):
        raise StartupError(f"--lora is given {flagged} times, and --max-loras allows {most}")
    if flagged or settings.max_loras:
        return LoRACapacity(settings.max_loras or max(flagged, _DEFAULT_SLOTS), settings.max_lora_rank or _DEFAULT_RANK)
    if settings.max_lora_rank or settings.lora_root:
        raise StartupError("--max-lora-rank and --lora-root need --lora or --max-loras")
    return None


def startup_adapter_paths(settings: NodeSettings) -> dict[str, str]:
    """The paths that `--lora` gives, by adapter name."""
    paths = {}
    for typed in settings.lora or ():
        name, _, path = typed.partition("=")
        if not (re.match(ADAPTER_NAME, name) and 0 < len(path) <= 512):
            raise StartupError(f"--lora takes NAME=PATH, with letters, digits and _./- in the name, not {typed!r}")
        if name in paths or name in base_model_names(settings.model):
            raise StartupError(f"--lora {typed}: another adapter, or the model itself, has that name")
        paths[name] = path
    return paths


def check_lora_flags(settings: NodeSettings) -> None:
    """Checks the adapters' flags and configs, as far as that can be done without the model."""
    lora_capacity(settings)
    if settings.lora_root and not Path(settings.lora_root).expanduser().is_dir():
        raise StartupError(f"--lora-root {settings.lora_root} is not a folder")
    for name, path in startup_adapter_paths(settings).items():
        with blaming(f"--lora {name}={path}"):
            read_lora_config(find_adapter(path))


def base_model_names(model: str) -> tuple[str, ...]:
    """The names by which a request can ask for the model without an adapter."""
    return model, PurePosixPath(model).name, "default"  # SGLang's clients send "default"


def find_adapter(path: str, root: str | None = None, hub_only: bool = False) -> Path:
    """Finds a folder or a name on the hub. With `root`, a folder must lie within that, and may be relative to it."""
    if os.path.isdir(folder := resolve_within(path, root, "--lora-root")) and not hub_only:
        return folder
    if not HUB_NAME.fullmatch(path):
        if hub_only:
            raise CommandError("a folder needs nodes that have --lora-root")
        raise CheckpointError("it is not a folder")
    return download(path, [ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE], "it is no folder that may be read")
