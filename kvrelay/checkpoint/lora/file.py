"""Checks an adapter's tensors against its config and the model, and reads them.

The file is read once, by hand. A mapping would end the node if a trainer rewrote the file meanwhile, and the library's
other way holds up the step loop for as long as it copies.
"""

import hashlib
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from kvrelay.checkpoint.lora.config import LoraConfig, read_lora_config
from kvrelay.checkpoint.names import bare
from kvrelay.protocol.errors import CheckpointError

WEIGHTS_FILE = "adapter_model.safetensors"

Shapes = Mapping[str, tuple[int, int]]  # the outputs and inputs of each module that can be adapted
Offset = Annotated[int, Meta(ge=0)]

_MAX_HEADER_BYTES = 2**24
_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
_VALUE_BYTES = {"F32": 4, "F16": 2, "BF16": 2}


class Entry(Struct, frozen=True):
    dtype: Literal["F32", "F16", "BF16"]
    shape: tuple[int, ...]
    data_offsets: tuple[Offset, Offset]


class Update(NamedTuple):
    """A module's weight gains `scale * b @ a`."""

    a: Entry
    b: Entry
    scale: float


class SavedAdapter(NamedTuple):
    digest: str
    updates: dict[str, Update]  # by module
    data: NDArray[np.uint8]


def read_adapter(folder: Path, shapes: Shapes, max_rank: int) -> SavedAdapter:
    """Checks an adapter's tensors against its config and the model, and reads them.

    The file is read once, by hand. A memory map would crash the node if a trainer rewrote the file meanwhile, and the
    other method of `safetensors` holds up the step loop for as long as it copies.
    """
    config, path = read_lora_config(folder), folder / WEIGHTS_FILE
    if not path.is_file():
        raise CheckpointError(f"there is no {WEIGHTS_FILE}; a pickled adapter_model.bin is never read")
    try:
        with path.open("rb") as file:
            header = file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES))
            deltas = _read_deltas(msgspec.json.decode(header, type=dict[str, Any]), config, shapes, max_rank)
            data = np.empty(_data_size([entry for delta in deltas.values() for entry in delta[:2]]), np.uint8)
            if file.readinto(data.data) < len(data):
                raise ValueError("it is cut short")
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"cannot read {WEIGHTS_FILE}: {error!s:.400}") from error
    digest = hashlib.sha256(msgspec.json.encode(deltas, order="sorted"))
    digest.update(data.data)
    return SavedAdapter(digest.hexdigest()[:32], deltas, data)


def _read_deltas(header: dict[str, Any], config: LoraConfig, shapes: Shapes, max_rank: int) -> dict[str, Update]:
    deltas = {}
    for name in sorted(header.keys() - {"__metadata__"}):
        if not (match := _FACTOR.fullmatch(name)):
            raise CheckpointError(f"its tensor {name:.200} is not supported, only those of `lora_A` and `lora_B`")
        saved = match[1]
        module = f"model.{bare(saved)}"
        if module not in shapes:
            raise CheckpointError(f"it adapts {saved:.200}, which is not supported for this model")
        if not config.targets(saved):
            raise CheckpointError(f"it has tensors for {saved}, which its config does not target")
        if (rank := config.rank(saved)) > max_rank:
            raise CheckpointError(f"it has rank {rank} for {saved}, and --max-lora-rank is {max_rank}")
        (outputs, inputs), stem = shapes[module], f"base_model.model.{saved}.lora_"
        a, b = (
            _checked_entry(header, f"{stem}A.weight", (rank, inputs)),
            _checked_entry(header, f"{stem}B.weight", (outputs, rank)),
        )
        deltas[module] = Update(a, b, config.scale(saved))
    if not deltas:
        raise CheckpointError(f"its {WEIGHTS_FILE} has no tensors")
    return deltas


def _checked_entry(header: dict[str, Any], name: str, shape: tuple[int, int]) -> Entry:
    if name not in header:
        raise CheckpointError(f"its {WEIGHTS_FILE} lacks {name}")
    entry = msgspec.convert(header[name], Entry)
    if entry.shape != shape:
        raise CheckpointError(f"its {name} has shape {entry.shape!s:.200}, but its config and the model imply {shape}")
    return entry


def _data_size(entries: list[Entry]) -> int:
    """Tensors follow each other without gaps, so their shapes bound what is read."""
    end = 0
    for entry in sorted(entries, key=lambda entry: entry.data_offsets):
        start, end = end, end + math.prod(entry.shape) * _VALUE_BYTES[entry.dtype]
        if entry.data_offsets != (start, end):
            raise ValueError("its tensors are not where their shapes put them")
    return end
