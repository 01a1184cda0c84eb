"""Saves a rank's weights as it holds them, so that a start has nothing to cut, round or hash."""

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

from kvrelay.checkpoint.files import PLAIN_WEIGHTS, text_files
from kvrelay.checkpoint.saved import Saved
from kvrelay.checkpoint.shard import Shard
from kvrelay.checkpoint.shards import (
    FORMAT,
    MANIFEST,
    NAME,
    Index,
    Location,
    Manifest,
    Piece,
    read_manifest,
    unfinished_ranks,
    whole_save,
)
from kvrelay.engine.layers.fp8 import Scaled
from kvrelay.engine.resident import Resident
from kvrelay.engine.sharded import Bounds, ShardedSource, checksum
from kvrelay.protocol.errors import StartupError

PATTERN = "model-rank-{rank}-part-{part}.safetensors"
MAX_SIZE = 2**31  # bytes; a file is built in host memory, where it takes up to three times its size

_SMALLEST_SIZE = 2**12
_ENTRY_BYTES = 200  # at most, in a file's header, beside a tensor's key, which its checksum repeats


class _Cut(NamedTuple):
    name: str
    bounds: Bounds
    values: Tensor
    scales: Tensor | None  # with 1 as the last dimension

    @property
    def key(self) -> str:
        return f"{self.name}[{','.join(f'{start}:{stop}' for start, stop in self.bounds)}]"

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {self.key: self.values} | ({} if self.scales is None else {f"{self.key}_scale": self.scales})

    @property
    def size(self) -> int:
        return sum(2 * len(key) + _ENTRY_BYTES + tensor.nbytes for key, tensor in self.tensors.items())


def save_sharded(
    resident: Resident,
    saved: Saved,
    shard: Shard,
    url_or_folder: str,
    digest: str,
    pattern: str | None = None,
    max_size: int | None = None,
) -> list[str]:
    """Returns the files of weights that it wrote: none, if a whole save with this digest is there already.

    Steps may run meanwhile, but the weights must not change. The save is whole once every rank has returned.
    """
    pattern, max_size = PATTERN if pattern is None else pattern, MAX_SIZE if max_size is None else max_size
    _check_options(pattern, max_size)
    location, weights = Location(url_or_folder), (digest, str(resident.dtype).removeprefix("torch."), resident.fp8)
    # So that no file is ever replaced by one with other contents.
    contents = sha256(msgspec.json.encode([weights, pattern, max_size, "xxh3"])).hexdigest()
    folder = f"ranks-{shard.ranks}-{contents[:12]}"
    manifest = Manifest(FORMAT, shard.ranks, *weights, folder, text_files(saved.folder))
    if _is_saved(location, manifest, saved):
        _verify_share(location, shard)
        return []
    index = Index({}, resident.shapes, defaultdict(list))
    for part, cuts in enumerate(_files(resident, max_size)):
        file = pattern.format(rank=shard.rank, part=part)
        checksums = {cut.key: checksum(digest, cut.values, cut.scales) for cut in cuts}
        data = save({key: tensor for cut in cuts for key, tensor in cut.tensors.items()}, checksums)
        location.write(f"{folder}/{file}", data)
        index.sizes[file] = len(data)
        for cut in cuts:
            index.pieces[cut.name].append(Piece(file, cut.key, cut.bounds))
    location.write(manifest.index(shard.rank), msgspec.json.encode(index))
    if shard.rank == 0 and not _is_saved(location, manifest, saved):  # another node may have been quicker
        source = Location(str(saved.folder))
        for name in manifest.texts:
            location.write(name, source.read(name))
        location.write(MANIFEST, msgspec.json.format(msgspec.json.encode(manifest)))
    return [f"{folder}/{file}" for file in index.sizes]


def _check_options(pattern: str, max_size: int) -> None:
    bare = pattern.replace("{rank}", "0").replace("{part}", "0")
    if "{rank}" not in pattern or "{part}" not in pattern or not re.fullmatch(rf"{NAME}\.safetensors", bare):
        raise StartupError(f"`pattern` must be a file's name with {{rank}} and {{part}}, as {PATTERN} is: {pattern!r}")
    if not re.search(r"\{(rank|part)\}.*[^\d].*\{(rank|part)\}", pattern):
        raise StartupError(f"`pattern` must keep {{rank}} and {{part}} apart: {pattern!r}")
    if max_size < _SMALLEST_SIZE:
        raise StartupError(f"`max_size` must be at least {_SMALLEST_SIZE} bytes, not {max_size}")


def _is_saved(location: Location, ours: Manifest, saved: Saved) -> bool:
    """Refuses a place that holds other weights."""
    if not location.has(MANIFEST):
        config = Location(str(saved.folder)).read("config.json")
        if any(map(location.has, PLAIN_WEIGHTS)) or (
            location.has("config.json") and location.read("config.json") != config
        ):
            raise StartupError(f"{location.url} holds another model; save to a new folder")
        return False
    if unfinished_ranks(location, theirs := read_manifest(location)):
        return False
    if (theirs.digest, theirs.dtype, theirs.fp8) != (ours.digest, ours.dtype, ours.fp8):
        raise StartupError(f"{location.url} holds a save of other weights; delete it, or save to a new folder")
    whole_save(location, theirs)
    return True


def _verify_share(location: Location, shard: Shard) -> None:
    """A save that is already there stands for ours only if it is undamaged. The ranks share the reading."""
    shards = whole_save(location, read_manifest(location))
    with ExitStack() as stack:
        source = ShardedSource(shards, shard.rank, stack)
        for index in shards.indexes[shard.rank :: shard.ranks]:
            for piece in (each for pieces in index.pieces.values() for each in pieces):
                source.verify(piece)


def _files(resident: Resident, max_size: int) -> Iterator[list[_Cut]]:
    cuts, size = list[_Cut](), 0
    for cut in (each for whole in _cuts(resident) for each in _within(whole, max_size)):
        if size + cut.size > max_size:
            yield cuts
            cuts, size = [], 0
        cuts.append(cut)
        size += cut.size
    yield cuts


def _cuts(resident: Resident) -> Iterator[_Cut]:
    for name in resident.shapes:
        for part, piece in resident.kept(name):
            bounds, shape = tuple((x.start, x.stop) for x in part), [x.stop - x.start for x in part]
            if isinstance(piece, Scaled):
                yield _Cut(name, bounds, piece.values.view(shape), piece.scales.view(*shape[:-1], 1))
            else:
                yield _Cut(name, bounds, _narrowest(piece).view(shape), None)


def _narrowest(x: Tensor) -> Tensor:
    """A CPU computes in float32 what was mostly saved in 16 bits."""
    narrow = (x.to(dtype) for dtype in (torch.bfloat16, torch.float16) if x.dtype == torch.float32)
    return next((each for each in narrow if each.float().equal(x)), x)


def _within(cut: _Cut, max_size: int) -> Iterator[_Cut]:
    """Halved until each part fits into a file."""
    if cut.size <= max_size:
        yield cut
        return
    dim = next(dim for dim, size in enumerate(cut.values.shape) if size > 1)
    (start, stop), half = cut.bounds[dim], cut.values.shape[dim] // 2
    for first, length in ((0, half), (half, stop - start - half)):
        bounds = (*cut.bounds[:dim], (start + first, start + first + length), *cut.bounds[dim + 1 :])
        scales = cut.scales if cut.scales is None or dim == len(bounds) - 1 else cut.scales.narrow(dim, first, length)
        yield from _within(_Cut(cut.name, bounds, cut.values.narrow(dim, first, length), scales), max_size)
