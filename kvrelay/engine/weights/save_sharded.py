"""Writes a sharded save: each rank's weights as it holds them, so that a start has nothing to shard, quantize or hash.

`checkpoint/sharded_save.py` has the format, and `sources.ShardedSource` reads it.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from hashlib import sha256
from typing import NamedTuple

import msgspec
import torch
from safetensors.torch import save
from torch import Tensor

from kvrelay.checkpoint.config import Shard
from kvrelay.checkpoint.files import PLAIN_WEIGHTS, text_files
from kvrelay.checkpoint.quantization import ROW_FP8
from kvrelay.checkpoint.saved_model import Checkpoint
from kvrelay.checkpoint.sharded_save import (
    FILE_NAME_PATTERN,
    MANIFEST,
    PLAIN_FORMAT,
    SCHEMES_FORMAT,
    RankIndex,
    SavedPiece,
    SaveLocation,
    SaveManifest,
    read_complete_save,
    read_manifest,
    unfinished_ranks,
)
from kvrelay.engine.weights.loaded import LoadedWeights
from kvrelay.engine.weights.quantized_slice import QuantizedSlice, Slices, relative_slice, saved_layout, whole_slices
from kvrelay.engine.weights.sources import Bounds, ShardedSource, checksum
from kvrelay.protocol.errors import CommandError

DEFAULT_PATTERN = "model-rank-{rank}-part-{part}.safetensors"
DEFAULT_MAX_SIZE = 2**31  # bytes; a file is built in host memory, where it takes up to three times its size

_SMALLEST_SIZE = 2**12
_ENTRY_BYTES = 200  # at most, for a tensor in a file's header, beside its key, which appears twice


class _Piece(NamedTuple):
    name: str
    slices: Slices
    values: Tensor | QuantizedSlice

    @property
    def bounds(self) -> Bounds:
        return tuple((each.start, each.stop) for each in self.slices)

    @property
    def key(self) -> str:
        return f"{self.name}[{','.join(f'{start}:{stop}' for start, stop in self.bounds)}]"

    def tensors(self) -> dict[str, Tensor]:
        """Copies, by their keys: two parts of a row may share a scale, and a file's tensors must not overlap."""
        if isinstance(self.values, Tensor):
            return {self.key: self.values.contiguous()}
        return {self.key + suffix: each.clone() for suffix, each in self.values.saved().items()}

    @property
    def size(self) -> int:
        if isinstance(self.values, Tensor):
            sizes = {"": self.values.nbytes}
        else:
            layout = saved_layout(self.values.scheme, self.slices).items()
            sizes = {suffix: math.prod(shape) * dtype.itemsize for suffix, (shape, dtype) in layout}
        return sum(2 * len(self.key + suffix) + _ENTRY_BYTES + size for suffix, size in sizes.items())

    def narrow(self, slices: Slices) -> "_Piece":
        if isinstance(self.values, Tensor):
            return _Piece(self.name, slices, self.values[tuple(map(relative_slice, slices, self.slices))])
        return _Piece(self.name, slices, self.values.narrow(slices))


def save_sharded(
    weights: LoadedWeights,
    checkpoint: Checkpoint,
    shard: Shard,
    url_or_folder: str,
    digest: str,
    pattern: str | None = None,
    max_size: int | None = None,
) -> list[str]:
    """Returns the weight files that this rank wrote: none, if a complete save with this digest is there already.

    Steps may run meanwhile, but the weights must not change. The save is complete once every rank has returned.
    """
    pattern = DEFAULT_PATTERN if pattern is None else pattern
    max_size = DEFAULT_MAX_SIZE if max_size is None else max_size
    _check_options(pattern, max_size)
    location, dtype = SaveLocation(url_or_folder), str(weights.dtype).removeprefix("torch.")
    fp8 = set(weights.schemes.values()) == {ROW_FP8}
    schemes = {} if fp8 else {name: scheme for name, scheme in weights.schemes.items() if scheme}
    quantization = weights.quantization if schemes else None
    if quantization:  # the save's own schemes apply, also if these weights were quantized at load
        quantization = msgspec.structs.replace(quantization, at_load=False)
    # The folder is named after its contents, so that no file is ever replaced by a different one.
    shapes = weights.shapes | {name: tuple(scales.shape) for name, scales in weights.unused_kv_scales.items()}
    kv_scales = sorted(shapes.keys() - weights.required)
    described = [(digest, dtype, schemes or fp8), pattern, max_size, "xxh3", *kv_scales, *weights.division]
    contents = sha256(msgspec.json.encode(described)).hexdigest()
    folder = f"ranks-{shard.tp_size}-{contents[:12]}"
    manifest = SaveManifest(
        format=SCHEMES_FORMAT if schemes else PLAIN_FORMAT,
        ranks=shard.tp_size,
        digest=digest,
        dtype=dtype,
        fp8=fp8,
        folder=folder,
        texts=text_files(checkpoint.folder),
        quantization=quantization,
    )
    if _is_saved(location, manifest, checkpoint):
        _verify_share(location, shard)
        return []
    index = RankIndex(sizes={}, shapes=shapes, pieces=defaultdict(list), schemes=schemes)
    for part, pieces in enumerate(_group_into_files(weights, max_size)):
        file = pattern.format(rank=shard.rank, part=part)
        tensors = {piece.key: piece.tensors() for piece in pieces}
        checksums = {key: checksum(digest, each.values()) for key, each in tensors.items()}
        data = save({key: tensor for each in tensors.values() for key, tensor in each.items()}, checksums)
        location.write(f"{folder}/{file}", data)
        index.sizes[file] = len(data)
        for piece in pieces:
            index.pieces[piece.name].append(SavedPiece(file, piece.key, piece.bounds))
    location.write(manifest.index(shard.rank), msgspec.json.encode(index))
    if shard.rank == 0 and not _is_saved(location, manifest, checkpoint):  # another node may have been quicker
        source = SaveLocation(str(checkpoint.folder))
        for name in manifest.texts:
            location.write(name, source.read(name))
        location.write(MANIFEST, msgspec.json.format(msgspec.json.encode(manifest)))
    return [f"{folder}/{file}" for file in index.sizes]


def _check_options(pattern: str, max_size: int) -> None:
    example = pattern.replace("{rank}", "0").replace("{part}", "0")
    has_both_fields = "{rank}" in pattern and "{part}" in pattern
    if not (has_both_fields and re.fullmatch(rf"{FILE_NAME_PATTERN}\.safetensors", example)):
        raise CommandError(
            f"`pattern` must be a file's name with {{rank}} and {{part}}, as {DEFAULT_PATTERN} is: {pattern!r}"
        )
    if not re.search(r"\{(rank|part)\}.*[^\d].*\{(rank|part)\}", pattern):
        raise CommandError(f"`pattern` must keep {{rank}} and {{part}} apart: {pattern!r}")
    if max_size < _SMALLEST_SIZE:
        raise CommandError(f"`max_size` must be at least {_SMALLEST_SIZE} bytes, not {max_size}")


def _is_saved(location: SaveLocation, ours: SaveManifest, checkpoint: Checkpoint) -> bool:
    """Whether the location has a complete save of these weights. Refuses one that holds other weights."""
    if not location.has(MANIFEST):
        config = SaveLocation(str(checkpoint.folder)).read("config.json")
        if any(map(location.has, PLAIN_WEIGHTS)) or (
            location.has("config.json") and location.read("config.json") != config
        ):
            raise CommandError(f"{location.url} holds another model; save to a new folder")
        return False
    if unfinished_ranks(location, theirs := read_manifest(location)):
        return False
    if len({(each.format, each.digest, each.dtype, each.scheme) for each in (theirs, ours)}) > 1:
        raise CommandError(f"{location.url} holds a save of other weights; delete it, or save to a new folder")
    read_complete_save(location, theirs)
    return True


def _verify_share(location: SaveLocation, shard: Shard) -> None:
    """An existing save can stand for ours only if it is undamaged. Each rank verifies a share of it."""
    existing = read_complete_save(location, read_manifest(location))
    with ExitStack() as stack:
        source = ShardedSource(existing, shard.rank, stack)
        for index in existing.indexes[shard.rank :: shard.tp_size]:
            for name, piece in ((name, each) for name, pieces in index.pieces.items() for each in pieces):
                source.verify(name, piece)


def _group_into_files(weights: LoadedWeights, max_size: int) -> Iterator[list[_Piece]]:
    pieces, size = list[_Piece](), 0
    for piece in (each for whole in _pieces(weights) for each in _split_to_fit(whole, max_size)):
        if size + piece.size > max_size:
            yield pieces
            pieces, size = [], 0
        pieces.append(piece)
        size += piece.size
    yield pieces


def _pieces(weights: LoadedWeights) -> Iterator[_Piece]:
    for name in weights.names_to_save:
        if weights.schemes.get(name):
            yield from (_Piece(name, piece.slices, piece) for piece in weights.quantized_pieces(name))
        else:
            yield from (_Piece(name, slices, _narrowest_exact(piece)) for slices, piece in weights.pieces(name))
    for name, scales in weights.unused_kv_scales.items():
        yield _Piece(name, whole_slices(scales.shape), scales)


def _narrowest_exact(x: Tensor) -> Tensor:
    """A 16-bit copy if that loses nothing: a CPU computes in float32 with weights that mostly came in 16 bits."""
    narrow = (x.to(dtype) for dtype in (torch.bfloat16, torch.float16) if x.dtype == torch.float32)
    return next((each for each in narrow if each.float().equal(x)), x)


def _split_to_fit(piece: _Piece, max_size: int) -> Iterator[_Piece]:
    """Halves a piece until each part fits into a file."""
    if piece.size <= max_size:
        yield piece
        return
    dim, (start, stop) = next(
        (dim, (start, stop)) for dim, (start, stop) in enumerate(piece.bounds) if stop > start + 1
    )
    for half in slice(start, (start + stop) // 2), slice((start + stop) // 2, stop):
        yield from _split_to_fit(piece.narrow((*piece.slices[:dim], half, *piece.slices[dim + 1 :])), max_size)
