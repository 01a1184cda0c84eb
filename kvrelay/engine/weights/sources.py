"""Weight sources, from which a slice of any tensor can be read: safetensors files, random values, or a sharded save."""

import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial, reduce
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from xxhash import xxh3_64

from kvrelay.checkpoint.config import ScaleBlock
from kvrelay.checkpoint.files import strip_model_prefix
from kvrelay.checkpoint.saved_model import Checkpoint
from kvrelay.checkpoint.sharded_save import SavedPiece, SaveLocation, ShardedSave, cache_folder, find_sharded_save
from kvrelay.protocol.errors import CheckpointError

TensorShape = tuple[int, ...]
Slices = tuple[slice, ...]


Bounds = tuple[tuple[int, int], ...]  # the start and the stop in each dimension


class WeightSource(Protocol):
    def has(self, name: str) -> bool: ...

    def shape_of(self, name: str) -> TensorShape:
        """The saved shape of a tensor that the source has."""

    def check(self, name: str, shape: TensorShape, slices: Slices) -> None:
        """Raises what `read` would, at little cost."""

    def read(self, name: str, shape: TensorShape, slices: Slices) -> tuple[Tensor, Tensor | None]:
        """A slice of a tensor, and for FP8 its scales: one for each row or each value. Both may be views of a file."""


@contextmanager
def open_weight_source(checkpoint: Checkpoint, device: torch.device, rank: int) -> Iterator[WeightSource]:
    with ExitStack() as stack:
        block = checkpoint.config.fp8.block if checkpoint.config.fp8 else None
        if checkpoint.is_sharded:
            yield ShardedSource(find_sharded_save(checkpoint.folder), rank, stack)
        else:
            yield _SafetensorsSource(checkpoint.files, block, stack) if checkpoint.files else _RandomSource(device)


class _SafetensorsSource:
    def __init__(self, files: list[Path], block: ScaleBlock | None, stack: ExitStack) -> None:
        self._folder, self._block = files[0].parent, block
        self._locations: dict[str, tuple[safe_open, str]] = {}  # by name without the prefix: the file and the full name
        for path in files:
            try:
                file = stack.enter_context(safe_open(path, framework="pt"))
            except (SafetensorError, OSError) as error:
                raise CheckpointError(f"cannot read {path}: {error}") from error
            self._locations |= {strip_model_prefix(name): (file, name) for name in file.keys()}  # noqa: SIM118

    def has(self, name: str) -> bool:
        return strip_model_prefix(name) in self._locations

    def shape_of(self, name: str) -> TensorShape:
        file, name = self._locations[strip_model_prefix(name)]
        return tuple(file.get_slice(name).get_shape())

    def check(self, name: str, shape: TensorShape, slices: Slices) -> None:
        self.read(name, shape, tuple(slice(each.start, each.start + 1) for each in slices))

    def read(self, name: str, shape: TensorShape, slices: Slices) -> tuple[Tensor, Tensor | None]:
        if strip_model_prefix(name) not in self._locations:
            raise CheckpointError(f"the weights in {self._folder} lack {name}")
        file, name = self._locations[strip_model_prefix(name)]
        saved = file.get_slice(name)
        if tuple(saved.get_shape()) != shape:
            raise CheckpointError(f"weight {name} has shape {tuple(saved.get_shape())}, but the config implies {shape}")
        values: Tensor = saved[slices] if slices else file.get_tensor(name)
        if not values.is_floating_point():
            raise CheckpointError(f"weight {name} is {values.dtype}; integer weights are not supported")
        return values, self._scales(name, shape, slices) if values.itemsize == 1 else None

    def _scales(self, weight: str, shape: TensorShape, slices: Slices) -> Tensor:
        # In spite of its name, `_scale_inv` is a multiplier too.
        name = next(filter(self.has, (f"{weight}_scale", f"{weight}_scale_inv")), None)
        if name is None:
            raise CheckpointError(f"the weights in {self._folder} lack {weight}_scale")
        file, name = self._locations[strip_model_prefix(name)]
        scales: Tensor = file.get_tensor(name)
        if scales.shape in ((), (1,), (1, 1), shape[:1], (shape[0], 1)):
            return scales.reshape(-1, 1).expand(shape[0], 1)[slices[:1]]
        if self._block and len(shape) == 2:
            rows, columns = torch.arange(shape[0]) // self._block[0], torch.arange(shape[1]) // self._block[1]
            if scales.shape == (int(rows[-1]) + 1, int(columns[-1]) + 1):
                return scales[rows[slices[:1]]][:, columns[slices[1:]]]
        raise CheckpointError(
            f"{name} has shape {tuple(scales.shape)}, which fits neither rows nor the config's blocks"
        )


class _RandomSource:
    """Random weights for `--load-format dummy`, seeded by each tensor's name."""

    def __init__(self, device: torch.device) -> None:
        self._random_tensor = partial(_random_tensor, device)
        # A layer's experts may be read from two tensors in turn.
        self._cached_tensor = lru_cache(2)(self._random_tensor)

    def has(self, name: str) -> bool:
        return True

    def shape_of(self, name: str) -> TensorShape:
        raise CheckpointError(f"random weights have no saved shape for {name}")

    def check(self, name: str, shape: TensorShape, slices: Slices) -> None:
        """Any tensor can be generated."""

    def read(self, name: str, shape: TensorShape, slices: Slices) -> tuple[Tensor, None]:
        return (self._cached_tensor if len(shape) == 3 else self._random_tensor)(name, shape)[slices], None


def _random_tensor(device: torch.device, name: str, shape: TensorShape) -> Tensor:
    """Each tensor is generated whole, so that the model is the same at every tensor-parallel size."""
    if name.endswith("norm.weight"):
        return torch.ones(shape, device=device)
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    return torch.empty(shape, device=device).normal_(0, 0.02, generator=generator)


class ShardedSource:
    """Reads a sharded save. At the tensor-parallel size that wrote it, each rank opens only its own files."""

    def __init__(self, save: ShardedSave, rank: int, stack: ExitStack) -> None:
        self._location, self._folder, self._stack = SaveLocation(save.url), save.manifest.folder, stack
        self._files: dict[str, safe_open] = {}
        self._pieces: dict[str, list[SavedPiece]] = defaultdict(list)
        self._digest, self._verified = save.manifest.digest, set[SavedPiece]()
        self.shapes = save.indexes[0].shapes
        for index in save.indexes[rank:] + save.indexes[:rank]:
            for name, pieces in index.pieces.items():
                self._pieces[name] += pieces

    def has(self, name: str) -> bool:
        return name in self.shapes

    def shape_of(self, name: str) -> TensorShape:
        return self.shapes[name]

    def check(self, name: str, shape: TensorShape, slices: Slices) -> None:
        """A remote file is not fetched for this."""
        for piece, _ in self._covering(name, shape, _bounds(shape, slices)):
            if self._location.local:
                self._tensors(piece)

    def read(self, name: str, shape: TensorShape, slices: Slices) -> tuple[Tensor, Tensor | None]:
        wanted = _bounds(shape, slices)
        found = [(bounds, *self._read_piece(piece, bounds)) for piece, bounds in self._covering(name, shape, wanted)]
        if len(found) == 1:
            return found[0][1:]
        size, dtypes = [stop - start for start, stop in wanted], {values.dtype for _, values, _ in found}
        values, scales = torch.empty(size, dtype=reduce(torch.promote_types, dtypes) if dtypes else None), None
        if any(theirs is not None for _, _, theirs in found):
            by_row = all(bounds[-1] == wanted[-1] for bounds, _, _ in found)
            scales = torch.ones(*size[:-1], 1 if by_row else size[-1])
        for bounds, piece_values, piece_scales in found:
            values[_relative_slices(bounds, wanted)] = piece_values
            if scales is not None and piece_scales is not None:
                scales[_relative_slices(bounds, wanted)] = piece_scales
        if scales is not None and scales.eq(scales[..., :1]).all():  # rows that were only too long for one file
            scales = scales[..., :1]
        return values, scales

    def verify(self, piece: SavedPiece) -> None:
        """Compares a piece with its checksum, if its file has checksums."""
        if piece in self._verified:
            return
        values, scales = self._tensors(piece)
        saved = (self._files[piece.file].metadata() or {}).get(piece.key)
        if saved is not None and saved != checksum(self._digest, values, scales):
            raise CheckpointError(
                f"the save in {self._location.url} is damaged: {piece.key} in {piece.file} has changed"
            )
        self._verified.add(piece)

    def _covering(self, name: str, shape: TensorShape, wanted: Bounds) -> list[tuple[SavedPiece, Bounds]]:
        """The saved pieces that together cover `wanted`, each with its overlap."""
        if name not in self.shapes:
            raise CheckpointError(f"the weights in {self._location.url} lack {name}")
        if self.shapes[name] != shape:
            raise CheckpointError(f"weight {name} has shape {self.shapes[name]}, but the config implies {shape}")
        found, missing = [], [wanted] if _is_nonempty(wanted) else []
        for piece in self._pieces[name]:
            if any(_is_nonempty(_intersection(piece.bounds, each)) for each in missing):
                found.append((piece, _intersection(piece.bounds, wanted)))
                missing = [rest for each in missing for rest in _without(each, piece.bounds)]
        if missing:
            raise CheckpointError(f"the weights in {self._location.url} lack a part of {name}")
        return found

    def _read_piece(self, piece: SavedPiece, bounds: Bounds) -> tuple[Tensor, Tensor | None]:
        self.verify(piece)
        (values, scales), slices = self._tensors(piece), _relative_slices(bounds, piece.bounds)
        return values[slices], None if scales is None else scales[slices[:-1]]

    def _tensors(self, piece: SavedPiece) -> tuple[Tensor, Tensor | None]:
        try:
            if piece.file not in self._files:
                self._files[piece.file] = self._stack.enter_context(safe_open(self._path(piece.file), framework="pt"))
            values = self._files[piece.file].get_tensor(piece.key)
            scales = self._files[piece.file].get_tensor(f"{piece.key}_scale") if values.itemsize == 1 else None
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"cannot read {piece.file} in {self._location.url}: {error}") from error
        if values.shape != tuple(stop - start for start, stop in piece.bounds):
            raise CheckpointError(f"{piece.key} in {piece.file} has shape {tuple(values.shape)}")
        return values, scales

    def _path(self, file: str) -> Path:
        """A remote file stays on disk only while weights are being read."""
        if self._location.local:
            return self._location.local / self._folder / file
        path = Path(self._stack.enter_context(TemporaryDirectory(dir=cache_folder()))) / file
        self._location.fetch(f"{self._folder}/{file}", path)
        return path


def checksum(digest: str, values: Tensor, scales: Tensor | None) -> str:
    """A piece's checksum. The weights' digest is part of it, so that a file of another save does not pass."""
    hashed = xxh3_64(f"{digest} {values.dtype}".encode())
    for tensor in (values,) if scales is None else (values, scales):
        hashed.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()


def _bounds(shape: TensorShape, slices: Slices) -> Bounds:
    return (*((each.start, each.stop) for each in slices), *((0, size) for size in shape[len(slices) :]))


def _relative_slices(inner: Bounds, outer: Bounds) -> Slices:
    return tuple(slice(start - first, stop - first) for (start, stop), (first, _) in zip(inner, outer, strict=True))


def _intersection(one: Bounds, other: Bounds) -> Bounds:
    return tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True))


def _is_nonempty(bounds: Bounds) -> bool:
    return all(start < stop for start, stop in bounds)


def _without(whole: Bounds, hole: Bounds) -> list[Bounds]:
    """Boxes that cover `whole` except for `hole`: what lies before and after the hole, in each dimension in turn."""
    if not _is_nonempty(hole := _intersection(whole, hole)):
        return [whole]
    sides = [(dim, side) for dim, (a, b) in enumerate(whole) for side in ((a, hole[dim][0]), (hole[dim][1], b))]
    return [(*hole[:dim], side, *whole[dim + 1 :]) for dim, side in sides if side[0] < side[1]]
