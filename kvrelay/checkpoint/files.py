"""A checkpoint's files: finding them on disk or on a hub, listing them and hashing them.

A path that comes in an admin command is confined to the folder or the URL that a node's flag allows.
"""

import json
import logging
import math
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import cycle
from pathlib import Path
from typing import TypeVar

import msgspec
import xxhash
from safetensors import SafetensorError, safe_open

from kvrelay.checkpoint.hubs import download, is_hub_name
from kvrelay.checkpoint.sharded_save import FILE_NAME_PATTERN, MANIFEST, SaveLocation, local_folder
from kvrelay.protocol.errors import CheckpointError, CommandError

log = logging.getLogger(__name__)

T = TypeVar("T")

NO_TOKENIZER = "none"  # the digest of a folder without one
PLAIN_WEIGHTS = "model.safetensors", "model.safetensors.index.json"

TIKTOKEN_FILE = "tiktoken.model"
# In subfolders too, as 1_Pooling/config.json is.
_TEXT_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", TIKTOKEN_FILE]
_WEIGHT_FILES = ["model*.safetensors"]
_BLOCK_BYTES, _READERS = 2**22, 32
_WRAPPERS = re.compile(r"^((language_|text_)?model\.|backbone\.)*")
_KIMI_LAYERS = re.compile(r"^language_model\.(model\.)?blocks\.")
_LAYER = re.compile(r"layers\.(\d+)\.(?!ple\.)")  # n-gram embeddings count with the token embedding
_PLAIN_PATH = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)*/?", re.ASCII)


class _WeightIndex(msgspec.Struct):
    weight_map: dict[str, str]


def find_model(model: str, *, weights: bool) -> Path:
    """The folder that `model` names. A hub name is downloaded, with weights if `weights`; a URL, always without."""
    if not model.strip():  # as an unset shell variable gives; it would name the working folder
        raise CheckpointError("--model is empty")
    folder = local_folder(SaveLocation(model)) if is_url(model) else Path(model).expanduser()
    if folder.is_dir():
        return folder
    refusal = f"model {model!r} is not a folder"
    if model.startswith((".", "/", "~")) or is_url(model) or folder.exists():
        raise CheckpointError(refusal)
    return download(model, _TEXT_FILES + (_WEIGHT_FILES if weights else []), refusal)


def is_url(model: str) -> bool:
    return "://" in model


def text_files(folder: Path) -> list[str]:
    """The files that a node or a router reads, except for the weights."""
    paths = [path for pattern in _TEXT_FILES for depth in ("", "*/") for path in folder.glob(depth + pattern)]
    names = {path.relative_to(folder).as_posix() for path in paths if path.is_file()} - {MANIFEST}
    return sorted(
        name for name in names if re.fullmatch(rf"({FILE_NAME_PATTERN}/)?{FILE_NAME_PATTERN}(?<!\.index\.json)", name)
    )


def read_json(path: Path, kind: type[T]) -> T:
    """Parsed by `json`, since `transformers` writes `Infinity` and msgspec would refuse that."""
    try:
        return msgspec.convert(json.loads(path.read_text("utf-8-sig")), kind)
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files to read. Saving over a checkpoint can leave its old index or its single file behind."""
    single, index = (folder / name for name in PLAIN_WEIGHTS)
    names = set(read_json(index, _WeightIndex).weight_map.values()) if index.exists() else set()
    files = [folder / name for name in sorted(names)]
    if not files or (single.is_file() and not any(file.is_file() for file in files)):
        files = [single]
    for file in files:
        if not file.is_file():
            raise CheckpointError(f"{folder} has no {file.name}; for random weights use --load-format dummy")
    if single.is_file() and single not in files:
        log.warning("the files in %s are read, and not %s, which `transformers` would read", index, single.name)
    return files


def layer_bytes(files: Iterable[Path], layers: int) -> int:
    """The size of the tensors of a model's first `layers` layers, from the files' headers."""
    return tensor_bytes(files, lambda name: (layer := _LAYER.match(name)) is not None and int(layer[1]) < layers)


def tensor_bytes(files: Iterable[Path], is_counted: Callable[[str], bool]) -> int:
    """The size of some tensors, which are chosen by their names without the model's prefix."""
    total = 0
    for name, shape, dtype in tensor_headers(files):
        if is_counted(strip_model_prefix(name)) and (bits := re.search(r"\d+", dtype)):
            total += math.prod(shape) * int(bits[0]) // 8
    return total


def tensor_headers(files: Iterable[Path]) -> Iterator[tuple[str, list[int], str]]:
    """The name, shape and data type of each tensor."""
    for path in files:
        try:
            with safe_open(path, framework="numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    yield name, (tensor := file.get_slice(name)).get_shape(), tensor.get_dtype()
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"cannot read {path}: {error}") from error


def tokenizer_digest(folder: Path) -> str:
    """Identifies the vocabulary. Chat templates and the like stay out of it, as nodes never see them."""
    for name in ("tokenizer.json", "tokenizer.model", "vocab.json", TIKTOKEN_FILE):
        if (folder / name).is_file():
            return hash_files([folder / name])
    return NO_TOKENIZER


def hash_files(files: Iterable[Path], salt: bytes = b"") -> str:
    """A hash of every byte, fast enough for weights. It tells models apart; it does not resist forgery.

    Several blocks are read at once, as a network file system or an NVMe disk is far slower for a single reader.
    """
    blocks = ((path, start) for path in files for start in range(0, path.stat().st_size, _BLOCK_BYTES))
    state, reads = xxhash.xxh3_64(salt), deque[Future[memoryview]]()
    buffers = cycle(bytearray(_BLOCK_BYTES) for _ in range(_READERS + 1))  # fresh memory costs more than hashing does
    with ThreadPoolExecutor(_READERS) as readers:
        for (path, start), buffer in zip(blocks, buffers, strict=False):
            reads.append(readers.submit(_read_block, path, start, buffer))
            if len(reads) > _READERS:
                state.update(reads.popleft().result())
        for read in reads:
            state.update(read.result())
    return state.hexdigest()


def _read_block(path: Path, start: int, buffer: bytearray) -> memoryview:
    with path.open("rb") as file:
        file.seek(start)
        return memoryview(buffer)[: file.readinto(buffer)]


def read_eos_ids(folder: Path) -> frozenset[int]:
    """The ids that end a generation: those of `generation_config.json`, or else of `config.json`."""

    class Eos(msgspec.Struct):
        eos_token_id: int | list[int] | None = None

    class Config(Eos):
        text_config: Eos | None = None  # a multimodal wrapper may have the ids only here

    for path in (folder / "generation_config.json", folder / "config.json"):
        config = read_json(path, Config) if path.exists() else Config()
        for fields in filter(None, (config, config.text_config)):
            if (ids := fields.eos_token_id) is not None:
                return frozenset([ids] if isinstance(ids, int) else ids)
    return frozenset()


def strip_model_prefix(name: str) -> str:
    """A tensor's or a module's name without the prefixes that depend on how the model was saved.

    A model may be saved without a head, and so without `model.`, or as the text model of a multimodal one.
    Nemotron-H is published with `backbone.` in place of `model.`.
    `transformers` saves the layers of Kimi K2.5's text model as `blocks`, though they are published as `layers`.
    """
    return _WRAPPERS.sub("", _KIMI_LAYERS.sub("layers.", name))


def resolve_within(path: str, root: str | None, flag: str) -> Path:
    """Resolves `path`. With `root`, the path must lie within that, and may be relative to it."""
    try:
        base = Path(root or "").expanduser().resolve()
        resolved = (base / Path(path).expanduser()).resolve()
    except (OSError, ValueError, RuntimeError) as error:  # the last two: a NUL, and a loop of links
        raise CheckpointError(f"it is not a folder: {error}") from error
    if root and not resolved.is_relative_to(base):
        raise CommandError(f"it is not within the node's {flag}")
    return resolved


def allowed_destination(path: str, root: str | None, flag: str, is_local: bool) -> str:
    """The folder or URL to write to. Without `root`, only an operator on this host may name one."""
    if not (root or is_local):
        raise CommandError(f"a folder or a URL needs nodes that have {flag}")
    if root and is_url(root):
        if not _PLAIN_PATH.fullmatch(rest := path.removeprefix(base := f"{root.rstrip('/')}/")):
            raise CommandError(f"it is not within the node's {flag}")
        return base + rest
    if root and is_url(path):
        raise CommandError(f"it is not within the node's {flag}")
    return path if is_url(path) else str(resolve_within(path, root, flag))


def allowed_source(path: str, root: str | None, flag: str, is_local: bool) -> str:
    """Where to read from: what `allowed_destination` allows, or a name on the hub, which needs no `root`."""
    if not is_hub_name(path):
        return allowed_destination(path, root, flag, is_local)
    inside = allowed_destination(path, root, flag, is_local) if root else None
    return inside if inside and (is_url(inside) or os.path.isdir(inside)) else path
