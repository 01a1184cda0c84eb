"""An `adapter_config.json`: which modules are adapted, at what rank and scale."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import regex
from msgspec import Meta, Struct

from kvrelay.checkpoint.files import read_json
from kvrelay.protocol.errors import CheckpointError

CONFIG_FILE = "adapter_config.json"

Rank = Annotated[int, Meta(ge=1)]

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


class LoraConfig(Struct, frozen=True):
    """An `adapter_config.json`: which modules are adapted, at what rank and scale."""

    peft_type: Literal["LORA"]
    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Rank] = {}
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
        alpha, rank = (
            self.alpha_pattern.get(_first_ending(self.alpha_pattern, module), self.lora_alpha),
            self.rank(module),
        )
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_lora_config(folder: Path) -> LoraConfig:
    """A field that we do not know may be a new variant, so it is refused if it is set."""
    path = folder / CONFIG_FILE
    if not path.is_file() or path.stat().st_size > _MAX_CONFIG_BYTES:
        raise CheckpointError(f"there is no {CONFIG_FILE} of at most {_MAX_CONFIG_BYTES} bytes")
    fields = {name: value for name, value in read_json(path, dict[str, Any]).items() if value is not None}
    try:
        config = msgspec.convert(fields, LoraConfig)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"its {CONFIG_FILE} is not supported: {error!s:.400}") from error
    if others := [name for name in fields.keys() - _IGNORED_FIELDS - set(LoraConfig.__struct_fields__) if fields[name]]:
        raise CheckpointError(f"`{min(others):.200}` in its {CONFIG_FILE} is not supported")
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
        raise CheckpointError(f"the pattern {pattern!r:.200} in its {CONFIG_FILE} cannot be used: {error}") from error
