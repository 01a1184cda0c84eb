"""Where a node's adapters come from, and how much room it keeps for them."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.files import download
from kvrelay.checkpoint.lora.config import CONFIG_FILE, read_lora_config
from kvrelay.checkpoint.lora.file import WEIGHTS_FILE
from kvrelay.checkpoint.places import HUB_NAME, confined
from kvrelay.protocol.errors import StartupError, blaming
from kvrelay.protocol.wishes import ADAPTER_NAME, MAX_ADAPTERS
from kvrelay.settings import NodeSettings

CHUNK = 16  # LoRA ranks are padded to a multiple of this, the least that tensor cores take at a time

_DEFAULT_SLOTS, _DEFAULT_RANK = 8, 64


class AdapterRoom(NamedTuple):
    """How many LoRA adapters a node has memory for, and up to which rank."""

    slots: int
    rank: int

    @property
    def chunks(self) -> int:
        return -(-self.rank // CHUNK)

    def values(self, config: ModelConfig) -> int:
        """The values to allocate, for the A and B matrices of seven projections in every layer."""
        attention = 4 * config.hidden_size + config.qkv_size + config.num_attention_heads * config.head_dim
        mlp = 3 * (config.hidden_size + config.intermediate_size)
        return self.slots * self.chunks * CHUNK * config.num_hidden_layers * (attention + mlp)


def room_for(settings: NodeSettings) -> AdapterRoom | None:
    """None if the node serves no adapters."""
    flagged = len(settings.lora or ())
    if flagged > (most := settings.max_loras or MAX_ADAPTERS):
        raise StartupError(f"--lora is given {flagged} times, and --max-loras allows {most}")
    if flagged or settings.max_loras:
        return AdapterRoom(settings.max_loras or max(flagged, _DEFAULT_SLOTS), settings.max_lora_rank or _DEFAULT_RANK)
    if settings.max_lora_rank or settings.lora_root:
        raise StartupError("--max-lora-rank and --lora-root need --lora or --max-loras")
    return None


def flagged_paths(settings: NodeSettings) -> dict[str, str]:
    """The paths that `--lora` gives, by adapter name."""
    paths = {}
    for typed in settings.lora or ():
        name, _, path = typed.partition("=")
        if not (re.match(ADAPTER_NAME, name) and 0 < len(path) <= 512):
            raise StartupError(f"--lora takes NAME=PATH, with letters, digits and _./- in the name, not {typed!r}")
        if name in paths or name in names_of_base(settings.model):
            raise StartupError(f"--lora {typed}: another adapter, or the model itself, has that name")
        paths[name] = path
    return paths


def check_flags(settings: NodeSettings) -> None:
    """Checks the adapters' flags and configs, as far as that can be done without the model."""
    room_for(settings)
    if settings.lora_root and not Path(settings.lora_root).expanduser().is_dir():
        raise StartupError(f"--lora-root {settings.lora_root} is not a folder")
    for name, path in flagged_paths(settings).items():
        with blaming(f"--lora {name}={path}"):
            read_lora_config(find_adapter(path))


def names_of_base(model: str) -> tuple[str, ...]:
    """The names by which a request can ask for the model without an adapter."""
    return model, PurePosixPath(model).name, "default"  # SGLang's clients send "default"


def find_adapter(path: str, root: str | None = None, hub_only: bool = False) -> Path:
    """Finds a folder or a name on the hub. With `root`, a folder must lie within that, and may be relative to it."""
    if os.path.isdir(folder := confined(path, root, "--lora-root")) and not hub_only:
        return folder
    if not HUB_NAME.fullmatch(path):
        raise StartupError("a folder needs nodes that have --lora-root" if hub_only else "it is not a folder")
    return download(path, [CONFIG_FILE, WEIGHTS_FILE], "it is no folder that may be read")
