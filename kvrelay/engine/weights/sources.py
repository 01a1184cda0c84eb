"""Weight sources, from which a slice of any tensor can be read: safetensors files, random values, or a sharded save."""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial, reduce
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from xxhash import xxh3_64

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.files import strip_model_prefix
from kvrelay.checkpoint.quantization import ROW_FP8, Scheme
from kvrelay.checkpoint.saved_model import Checkpoint
from kvrelay.checkpoint.sharded_save import SavedPiece, SaveLocation, ShardedSave, cache_folder, find_sharded_save
from kvrelay.engine.quantization import dequantized
from kvrelay.engine.weights.formats import PACKED_NAMES, find_quantized
from kvrelay.engine.weights.formats.stored import SavedWeight, StoredWeight
from kvrelay.engine.weights.quantized_slice import QuantizedSlice, Slices, relative_slice, saved_layout
from kvrelay.protocol.errors import CheckpointError

TensorShape = tuple[int, ...]
Bounds = tuple[tuple[int, int], ...]  # the start and the stop in each dimension

EXPERT_ID_TABLE = ".tid2eid"  # each token's experts in hash routing: the only weight of integers, held in float32
NGRAM_HASH_TENSORS = ".layer_multipliers", ".ngram_heads_vocab_sizes", ".ngram_heads_offsets"  # integers, only checked

_CACHED_WEIGHTS = 4096  # so that the experts of a layer are found once, though they are asked for twice
_EXPERT_WEIGHT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
# gpt-oss has no `.weight` in the names of its stacked experts. Unquantized, they are [experts, inputs, outputs].
_GPT_OSS_EXPERTS = re.compile(r"(\.experts\.(?:gate_up|down)_proj)(?=$|_blocks|_scales)")
_TABLE_PART = re.compile(r"\.shard_\d+(?=\.weight_scale)")  # the parts of an n-gram table may have one scale for all


class WeightSource(Protocol):
    def has(self, name: str) -> bool: ...

    def shape_of(self, name: str) -> TensorShape:
        """The saved shape of a tensor that the source has."""

    def check(self, name: str, shape: TensorShape, slices: Slices) -> None:
        """Raises what `read` would, at little cost."""

    def scheme_of(self, name: str, shape: TensorShape) -> Scheme | None:
        """How a projection's weight is quantized, if it is."""

    def read(self, name: str, shape: TensorShape, slices: Slices) -> Tensor | QuantizedSlice:
        """A slice of a tensor, which may be a view of a file. Dimensions without a slice are read whole."""


@contextmanager
def open_weight_source(checkpoint: Checkpoint, device: torch.device, rank: int) -> Iterator[WeightSource]:
    with ExitStack() as stack:
        if checkpoint.is_sharded:
            yield ShardedSource(find_sharded_save(checkpoint.folder), rank, stack)
        elif checkpoint.files:
            yield _SafetensorsSource(checkpoint.files, checkpoint.config, device, stack)
        else:
            yield _RandomSource(device)


class _StackedExpert(NamedTuple):
    """An expert's matrix in a tensor of all experts, as `transformers` holds them, and as Qwen3.5 is published."""

    name: str  # of that tensor
    expert: int
    part: int  # of the expert's rows: the gate comes before the up projection
    parts: int

    def cut(self, stacked: Tensor) -> Tensor:
        """This matrix's view of the stack's codes or scales. A scale may serve all experts, or all rows of one."""
        own = stacked[self.expert] if stacked.dim() and len(stacked) > self.expert else stacked
        return own.chunk(self.parts)[self.part] if own.dim() and len(own) > 1 else own


class _SafetensorsSource:
    def __init__(self, files: list[Path], config: ModelConfig, device: torch.device, stack: ExitStack) -> None:
        """Quantized weights are unpacked on `device`."""
        self._folder, self._config, self._device = files[0].parent, config.quantization, device
        self._quantized = lru_cache(_CACHED_WEIGHTS)(self._find_quantized)
        stack.callback(self._quantized.cache_clear)  # it holds views of the files
        self._locations: dict[str, tuple[safe_open, str]] = {}  # by name without the prefix: the file and the full name
        for path in files:
            try:
                file = stack.enter_context(safe_open(path, framework="pt"))
            except (SafetensorError, OSError) as error:
                raise CheckpointError(f"cannot read {path}: {error}") from error
            names = file.keys()
            self._locations |= {config.tensor_name(strip_model_prefix(name)): (file, name) for name in names}
        self._transposed = set[str]()  # by full name
        if config.model_type == "gpt_oss":
            self._transposed = {name for _, name in self._locations.values() if _GPT_OSS_EXPERTS.search(name)}
            self._locations = {_GPT_OSS_EXPERTS.sub(r"\1.weight", name): at for name, at in self._locations.items()}

    def has(self, name: str) -> bool:
        """A quantized weight may lie under other names."""
        stem = strip_model_prefix(name).removesuffix("weight")
        packed = [stem + each for each in PACKED_NAMES] if name.endswith(".weight") else []
        return any(each in self._locations for each in (strip_model_prefix(name), *packed)) or bool(
            self._stack_of(name)
        )

    def shape_of(self, name: str) -> TensorShape:
        file, name = self._locations[strip_model_prefix(name)]
        return tuple(file.get_slice(name).get_shape())

    def check(self, name: str, shape: TensorShape, slices: Slices) -> None:
        if not self._quantized(name, shape):
            self.read(name, shape, tuple(slice(each.start, each.start + 1) for each in slices))

    def scheme_of(self, name: str, shape: TensorShape) -> Scheme | None:
        return stored.scheme if (stored := self._quantized(name, shape)) else None

    def read(self, name: str, shape: TensorShape, slices: Slices) -> Tensor | QuantizedSlice:
        if stored := self._quantized(name, shape):
            return stored.read(_slices(_bounds(shape, slices)), self._device)
        if strip_model_prefix(name) not in self._locations:
            return self._read_from_stack(name, shape, slices)
        file, name = self._locations[strip_model_prefix(name)]
        saved = file.get_slice(name)
        if name in self._transposed:
            experts, rows, columns = _slices(_bounds(shape, slices))
            shape, slices = (shape[0], shape[2], shape[1]), (experts, columns, rows)
        if tuple(saved.get_shape()) != shape:
            raise CheckpointError(f"weight {name} has shape {tuple(saved.get_shape())}, but the config implies {shape}")
        values: Tensor = saved[slices] if slices else file.get_tensor(name)
        if name.endswith(EXPERT_ID_TABLE):
            return values.float()
        if name.endswith(NGRAM_HASH_TENSORS):
            return values
        if not values.is_floating_point() or values.itemsize == 1:
            raise CheckpointError(f"weight {name} is {values.dtype}, in no format that `quantization_config` declares")
        return values.mT if name in self._transposed else values

    def _stack_of(self, name: str) -> _StackedExpert | None:
        """Where an expert's matrix lies, if the files have all experts of its layer in one tensor."""
        if not (match := _EXPERT_WEIGHT.fullmatch(strip_model_prefix(name))):
            return None
        experts, index, projection = match.groups()
        if projection != "down" and f"{experts}.gate_up_proj" in self._locations:
            return _StackedExpert(f"{experts}.gate_up_proj", int(index), int(projection == "up"), parts=2)
        stack = f"{experts}.{projection}_proj"
        return _StackedExpert(stack, int(index), part=0, parts=1) if stack in self._locations else None

    def _read_from_stack(self, name: str, shape: TensorShape, slices: Slices) -> Tensor:
        if not (found := self._stack_of(name)):
            raise CheckpointError(f"the weights in {self._folder} lack {name}")
        count = max(found.expert + 1, *self.shape_of(found.name)[:1], 0)
        own = found.parts * shape[0], *shape[1:]
        is_transposed = own != self.shape_of(found.name)[1:] == own[::-1]  # as Qwen3-VL is published
        stack = dequantized(self.read(found.name, (count, *(own[::-1] if is_transposed else own)), ()))
        return (stack.mT if is_transposed else stack)[found.expert].chunk(found.parts)[found.part][slices]

    def _find_quantized(self, name: str, shape: TensorShape) -> StoredWeight | None:
        is_matrix = len(shape) > 1 and name.endswith("weight")  # a KV scale may have several dimensions
        lookup = partial(self._stacked_tensor, name, stack) if (stack := self._stack_of(name)) else self._tensor
        return find_quantized(SavedWeight(name, shape, self._config, lookup)) if is_matrix else None

    def _stacked_tensor(self, weight: str, stack: _StackedExpert, name: str) -> Tensor | None:
        """A tensor of an expert's `weight`. Its `weight_scale_inv`, for example, is in `gate_up_proj_scale_inv`."""
        stacked = self._tensor(stack.name + name.removeprefix(weight))
        return None if stacked is None else stack.cut(stacked)

    def _tensor(self, name: str) -> Tensor | None:
        key = strip_model_prefix(name)
        if not (location := self._locations.get(key) or self._locations.get(_TABLE_PART.sub("", key))):
            return None
        tensor: Tensor = location[0].get_tensor(location[1])
        return tensor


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

    def scheme_of(self, name: str, shape: TensorShape) -> None:
        return None

    def read(self, name: str, shape: TensorShape, slices: Slices) -> Tensor:
        return (self._cached_tensor if len(shape) == 3 else self._random_tensor)(name, shape)[slices]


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
        self.shapes, self._schemes, self._is_fp8 = save.indexes[0].shapes, save.indexes[0].schemes, save.manifest.fp8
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
                self._tensors(name, piece)

    def scheme_of(self, name: str, shape: TensorShape) -> Scheme | None:
        return ROW_FP8 if self._is_fp8 else self._schemes.get(name)

    def read(self, name: str, shape: TensorShape, slices: Slices) -> Tensor | QuantizedSlice:
        wanted = _bounds(shape, slices)
        found = {bounds: self._read_piece(name, piece, bounds) for piece, bounds in self._covering(name, shape, wanted)}
        if len(found) == 1:
            return found.popitem()[1]
        if quantized := [each for each in found.values() if isinstance(each, QuantizedSlice)]:
            whole = QuantizedSlice.empty(quantized[0].scheme, _slices(wanted))
            for each in quantized:
                whole.put(each)
            # Ranks that quantized to FP8 at load each chose their own scale for a row, and then it is dequantized.
            if all(whole.narrow(each.slices).has_scales_of(each) for each in quantized):
                return whole
        tensors = {bounds: dequantized(each) for bounds, each in found.items()}
        size, dtypes = [stop - start for start, stop in wanted], {each.dtype for each in tensors.values()}
        values = torch.empty(size, dtype=reduce(torch.promote_types, dtypes) if dtypes else None)
        for bounds, tensor in tensors.items():
            values[_relative_slices(bounds, wanted)] = tensor
        return values

    def verify(self, name: str, piece: SavedPiece) -> None:
        """Compares a piece with its checksum, if its file has checksums."""
        if piece in self._verified:
            return
        tensors = self._tensors(name, piece)
        saved = (self._files[piece.file].metadata() or {}).get(piece.key)
        if saved is not None and saved != checksum(self._digest, tensors.values()):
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

    def _read_piece(self, name: str, piece: SavedPiece, bounds: Bounds) -> Tensor | QuantizedSlice:
        self.verify(name, piece)
        tensors = self._tensors(name, piece)
        if scheme := self._scheme_of_piece(name, tensors[""]):
            return QuantizedSlice.from_saved(tensors, scheme, _slices(piece.bounds)).narrow(_slices(bounds))
        return tensors[""][_relative_slices(bounds, piece.bounds)]

    def _scheme_of_piece(self, name: str, values: Tensor) -> Scheme | None:
        return self._schemes.get(name, ROW_FP8 if values.itemsize == 1 else None)

    def _tensors(self, name: str, piece: SavedPiece) -> dict[str, Tensor]:
        """Views of a piece's tensors, by the suffix of their key."""
        try:
            if piece.file not in self._files:
                self._files[piece.file] = self._stack.enter_context(safe_open(self._path(piece.file), framework="pt"))
            values = self._files[piece.file].get_tensor(piece.key)
            layout = {"": (tuple(stop - start for start, stop in piece.bounds), values.dtype)}
            if scheme := self._scheme_of_piece(name, values):
                layout = saved_layout(scheme, _slices(piece.bounds))
            tensors = {suffix: self._files[piece.file].get_tensor(piece.key + suffix) for suffix in layout}
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"cannot read {piece.file} in {self._location.url}: {error}") from error
        for suffix, each in tensors.items():
            if (each.shape, each.dtype) != layout[suffix]:
                raise CheckpointError(
                    f"{piece.key}{suffix} in {piece.file} has shape {tuple(each.shape)}, {each.dtype}"
                )
        return tensors

    def _path(self, file: str) -> Path:
        """A remote file stays on disk only while weights are being read."""
        if self._location.local:
            return self._location.local / self._folder / file
        path = Path(self._stack.enter_context(TemporaryDirectory(dir=cache_folder()))) / file
        self._location.fetch(f"{self._folder}/{file}", path)
        return path


def checksum(digest: str, tensors: Iterable[Tensor]) -> str:
    """A piece's checksum. The weights' digest is part of it, so that a file of another save does not pass."""
    values, *others = tensors
    hashed = xxh3_64(f"{digest} {values.dtype}".encode())
    for tensor in (values, *others):
        hashed.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()


def _bounds(shape: TensorShape, slices: Slices) -> Bounds:
    return (*((each.start, each.stop) for each in slices), *((0, size) for size in shape[len(slices) :]))


def _slices(bounds: Bounds) -> Slices:
    return tuple(slice(start, stop) for start, stop in bounds)


def _relative_slices(inner: Bounds, outer: Bounds) -> Slices:
    return tuple(map(relative_slice, _slices(inner), _slices(outer)))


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
