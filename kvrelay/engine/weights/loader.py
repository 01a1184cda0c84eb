"""The weight loader: gives a model its shards of a checkpoint, and registers each so that it can be updated in place.

A model must therefore compute with the tensors that it is given, or with views of them. Anything else that it makes
from weights goes through `WeightLoader.derived`.
"""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import msgspec
import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor

from kvrelay.checkpoint.files import strip_model_prefix
from kvrelay.checkpoint.quantization import ROW_FP8, QuantizationConfig, Scheme
from kvrelay.checkpoint.saved_model import Checkpoint
from kvrelay.checkpoint.wrappers import TOWER_WEIGHTS
from kvrelay.engine.devices import compute_capability_major
from kvrelay.engine.group_tensor import suits_fp8_cores
from kvrelay.engine.layers.fused_weight import FusedWeight, Projection, ShardSlot
from kvrelay.engine.quantization import (
    FP8,
    Fp8Tensor,
    Matrix,
    dequantized,
    map_tensors,
    quantize,
    tensors_of,
    values_of,
)
from kvrelay.engine.sizing import EngineSizes
from kvrelay.engine.weights.kv_scales import SCALE_NAMES, KvScale, read_calibrated
from kvrelay.engine.weights.quantized_slice import CONVERTED_AT_ONCE, QuantizedSlice, Slices
from kvrelay.engine.weights.sources import TensorShape, WeightSource, open_weight_source
from kvrelay.engine.weights.weight_format import WeightFormat
from kvrelay.protocol.errors import CheckpointError

log = logging.getLogger(__name__)

_HEAD = "lm_head.weight"
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|embed_in|wte|word_embeddings)\.weight")
_COMPARED_ROWS = 4096


class ShardEntry(NamedTuple):
    """This rank's shard of a checkpoint tensor, and its position in a fused weight."""

    slices: Slices  # of the whole tensor, one for each dimension
    format: WeightFormat
    fused: FusedWeight
    position: int  # among the shards of `fused`

    @property
    def slot(self) -> ShardSlot:
        return self.fused.slots[self.position]

    def write(self, name: str, given: Tensor | QuantizedSlice) -> None:
        """An unquantized shard is converted as it is copied, since an embedding is too large to hold twice."""
        if isinstance(given, Tensor) and not self.format.scheme:
            piece: Matrix = given
        else:
            piece = self.format.convert(name, given, self.slices)
        self.slot.put(piece.reshape(self.fused.shapes[self.position]) if isinstance(piece, Tensor) else piece)


class WeightAlias(NamedTuple):
    """Another name for a checkpoint tensor, or for several that are fused into one."""

    shape: TensorShape
    extractors: dict[str, Callable[[Tensor], Tensor]]  # by canonical name: cuts that tensor out of this one
    is_transposed: bool = False


class WeightRegistry:
    """Where each checkpoint tensor lies on a rank, recorded while the model is built.

    Weights are fused, sharded, quantized and repacked as they load. The registry lets them be overwritten, read back
    and saved later, by their names in the checkpoint.
    """

    def __init__(self, rank: int = 0) -> None:
        self.rank = rank
        self.shapes: dict[str, TensorShape] = {}  # whole shapes, also of tensors that only other ranks hold
        self.schemes: dict[str, Scheme | None] = {}  # of every projection, so also the same on all ranks
        self.entries: dict[str, list[ShardEntry]] = defaultdict(list)
        self.on_update: dict[str, list[Callable[[], object]]] = defaultdict(list)  # recompute derived tensors
        self.aliases: dict[str, WeightAlias] = {}  # by name, without the model's prefix
        # Patterns of names, without the model's prefix, that are not loaded unless they are registered.
        self.ignored_patterns = [TOWER_WEIGHTS, *(rf".*\b{name}" for name in ("inv_freq", *SCALE_NAMES))]
        self.kv_scales: dict[str, KvScale] = {}  # by name. A checkpoint or an update need not have these tensors.
        self.other_kv_scales: set[str] = set()  # the names of those of other pipeline stages
        self.unused_kv_scales: dict[str, Tensor] = {}  # a checkpoint's, which a 16-bit cache keeps only for saves
        self.divided_experts: set[str] = set()  # the names of those that data-parallel replicas divide among them
        self.placements: dict[str, object] = {}  # the experts in all ranks' slots, by a name from each such layer
        self.buffers: list[Tensor] = []  # other tensors, which are offloaded with the weights
        self.by_tensor_id: dict[int, tuple[str, ShardEntry]] = {}  # for tensors that are used as they were loaded

    @property
    def kv_scale_names(self) -> set[str]:
        return self.kv_scales.keys() | self.other_kv_scales

    def add(self, name: str, shape: TensorShape, entry: ShardEntry) -> None:
        self.shapes[name] = shape
        self.entries[name].append(entry)

    def add_alias(self, alias: str, name: str) -> None:
        self.aliases[strip_model_prefix(alias)] = WeightAlias(self.shapes[name], {name: lambda whole: whole})

    def add_transposed_alias(self, alias: str, name: str) -> None:
        *stacked, rows, columns = self.shapes[name]
        extractors: dict[str, Callable[[Tensor], Tensor]] = {name: lambda whole: whole.mT}
        self.aliases[strip_model_prefix(alias)] = WeightAlias((*stacked, columns, rows), extractors, is_transposed=True)

    def fp8_copy(self, weight: FusedWeight) -> FusedWeight:
        """A copy of an unquantized weight of one shard, in FP8 by row. An update of that weight sets the copy too."""
        [slot], [(rows, columns)] = weight.slots, weight.shapes
        like, at_once = values_of(slot.get()), max(1, CONVERTED_AT_ONCE // columns)
        matrix = Fp8Tensor(torch.empty_like(like, dtype=FP8), like.new_empty(rows, dtype=torch.float32), like.dtype)
        copy = FusedWeight([matrix])

        def recompute() -> None:
            """In place and in blocks, as an update finds little free memory."""
            blocks = (each.split(at_once) for each in (values_of(slot.get()), matrix.values, matrix.scales))
            for block, values, scales in zip(*blocks, strict=True):
                values[:], scales[:], _ = quantize(block)
            copy.slots[0].put(matrix)  # a CPU packs it again

        recompute()
        self.buffers += tensors_of(matrix)
        [name] = (name for name, entries in self.entries.items() if any(each.fused is weight for each in entries))
        self.on_update[name].append(recompute)
        return copy

    def load_kv_scales(self, source: WeightSource | None) -> None:
        """To be called once the weights of `source` are loaded, or with None for random weights."""
        for scale in self.kv_scales.values():
            scale.load(source)
        self.unused_kv_scales = read_calibrated(source, self.shapes) if source and not self.kv_scale_names else {}

    def fused_weights(self) -> set[FusedWeight]:
        return {entry.fused for entries in self.entries.values() for entry in entries}

    def tensors(self) -> list[Tensor]:
        """All tensors that offloading has to move."""
        matrices = [fused.matrix for fused in self.fused_weights() if not fused.packed]
        return [tensor for matrix in matrices for tensor in tensors_of(matrix)] + self.buffers


class ShardSpec(NamedTuple):
    """This rank's shard of a checkpoint tensor."""

    name: str
    shape: TensorShape  # of the whole tensor
    ranges: tuple[range, ...] = ()  # of the leading dimensions; the others are read whole

    @property
    def slices(self) -> Slices:
        ranges = *self.ranges, *map(range, self.shape[len(self.ranges) :])
        return tuple(slice(each.start, each.start + len(each)) for each in ranges)


@dataclass(frozen=True, slots=True)
class WeightLoader:
    source: WeightSource
    registry: WeightRegistry
    device: torch.device
    dtype: torch.dtype
    quantization: QuantizationConfig | None
    on_progress: Callable[[int], None]

    def load(self, name: str, shape: TensorShape, *ranges: range) -> Tensor:
        """Loads a tensor, or only the given ranges of its leading dimensions. A quantized one is dequantized."""
        spec, weight_format = ShardSpec(name, shape, ranges), WeightFormat(self.device, self.dtype)
        return self.register(spec, values_of(self._read(spec, weight_format)))

    def load_into(self, target: Tensor, spec: ShardSpec) -> None:
        """Loads a shard into a view of a tensor that is too large to be held twice, as `load_fused` would."""
        self.register(spec, target.copy_(values_of(self._read(spec, WeightFormat(self.device, target.dtype)))))

    def register(self, spec: ShardSpec, tensor: Tensor) -> Tensor:
        """Registers a tensor that has been loaded by other means."""
        weight_format = WeightFormat(self.device, tensor.dtype)
        entry = ShardEntry(spec.slices, weight_format, FusedWeight([tensor]), position=0)
        self.registry.add(spec.name, spec.shape, entry)
        self.registry.by_tensor_id[id(tensor)] = spec.name, entry
        return tensor

    def load_fused(self, specs: Sequence[ShardSpec | Tensor], weight_format: WeightFormat | None = None) -> FusedWeight:
        """Loads several shards into one fused weight, concatenated by rows. A tensor among them is a constant."""
        weight_format = weight_format or WeightFormat(self.device, self.dtype)
        pieces = [self._read(each, weight_format) if isinstance(each, ShardSpec) else each for each in specs]
        fused = FusedWeight(
            [each.flatten(0, -2) if isinstance(each, Tensor) and each.dim() > 2 else each for each in pieces]
        )
        for position, spec in enumerate(specs):
            if isinstance(spec, ShardSpec):
                self.registry.add(spec.name, spec.shape, ShardEntry(spec.slices, weight_format, fused, position))
        return fused

    def load_projection(self, matrices: Sequence[ShardSpec], biases: Sequence[ShardSpec | Tensor] = ()) -> Projection:
        """Loads the weight and the bias of a linear layer. The weight is held in the scheme that its tensors have."""
        weights = self.load_fused(matrices, self.format_of(matrices, self.choose_scheme(matrices)))
        return Projection(weights, self.load_fused(biases) if biases else None)

    def scheme_of(self, spec: ShardSpec) -> Scheme | None:
        """The scheme in which a projection would be held on its own."""
        if not self.quantization:
            return None
        return self.quantization.scheme if self.quantization.at_load else self.source.scheme_of(spec.name, spec.shape)

    def choose_scheme(self, specs: Sequence[ShardSpec]) -> Scheme | None:
        """Chooses and registers the scheme of projections that share a GEMM. If theirs differ, they are dequantized."""
        schemes = {self.scheme_of(spec): spec.name for spec in specs}
        if len(schemes) > 1:
            found = ", ".join(f"{name} is in {scheme or '16 or 32 bits'}" for scheme, name in schemes.items())
            log.warning("weights that share a GEMM are dequantized, because their formats differ: %s", found)
        scheme = next(iter(schemes)) if len(schemes) == 1 else None
        self.registry.schemes |= {spec.name: scheme for spec in specs}
        return scheme

    def format_of(self, specs: Sequence[ShardSpec], scheme: Scheme | None) -> WeightFormat:
        """The format in which these shards can be fused or stacked."""
        columns = [(spec.name, spec.slices[-1]) for spec in specs]
        return WeightFormat(self.device, self.dtype).quantized(scheme, columns)

    def takes_fp8(self, scheme: Scheme | None) -> bool:
        """Whether a projection in this scheme takes its input in FP8, so that the kernel before may quantize it."""
        if scheme is None or scheme.group_size is None:
            return scheme == ROW_FP8
        return suits_fp8_cores(scheme.code_type, scheme.group_size, self.dtype, compute_capability_major(self.device))

    @property
    def quantizes_inputs(self) -> bool:
        """Whether every projection that has been loaded so far takes its input in FP8."""
        return bool(self.quantization) and all(map(self.takes_fp8, set(self.registry.schemes.values())))

    def tied(self, tensor: Tensor) -> FusedWeight:
        """A GEMM weight that is tied to a loaded tensor, as an LM head is to the embedding. An update sets both."""
        name, entry = self.registry.by_tensor_id[id(tensor)]
        self.registry.entries[name].append(entry._replace(fused=(fused := FusedWeight([tensor]))))
        return fused

    def derived(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """`function(*inputs)`, recomputed in place when an input is updated. The inputs are kept, so must be small."""
        result = function(*inputs)
        self.registry.buffers.append(result)
        for name in {self.registry.by_tensor_id[id(each)][0] for each in inputs}:
            self.registry.on_update[name].append(lambda: result.copy_(function(*inputs)))
        return result

    def _read(self, spec: ShardSpec, weight_format: WeightFormat) -> Matrix:
        given = weight_format.read(self.source, spec.name, spec.shape, spec.slices)
        self.on_progress(math.prod(each.stop - each.start for each in spec.slices))
        tensors = [given] if isinstance(given, Tensor) else given.tensors()
        source_memory = {each.untyped_storage().data_ptr() for each in tensors}

        def own(x: Tensor) -> Tensor:
            """A contiguous tensor that shares no memory with the source, so that its files can be unmapped."""
            is_shared = x.untyped_storage().data_ptr() in source_memory
            return x.clone(memory_format=torch.contiguous_format) if is_shared else x.contiguous()

        return map_tensors(own, weight_format.convert(spec.name, given, spec.slices))


@contextmanager
def open_weight_loader(
    checkpoint: Checkpoint, sizes: EngineSizes, registry: WeightRegistry, parameters: int
) -> Iterator[WeightLoader]:
    """Shows a progress bar that runs up to `parameters`."""
    console, precision = Console(stderr=True), sizes.precision
    quantization = precision.quantization
    if quantization and not checkpoint.files:  # random weights have no formats of their own
        quantization = msgspec.structs.replace(quantization, at_load=True)
    with (
        open_weight_source(checkpoint, sizes.device, registry.rank) as source,
        Progress(console=console, disable=not console.is_terminal) as bar,
    ):
        advance = partial(bar.advance, bar.add_task("Loading weights", total=parameters))
        yield WeightLoader(source, registry, sizes.device, precision.dtype, quantization, advance)


def check_tied_head(checkpoint: Checkpoint, source: WeightSource, shapes: Mapping[str, TensorShape]) -> None:
    """Refuses a saved head that differs from the embedding, which `transformers` would silently untie.

    `shapes` has the tensors that the model reads.
    """
    if not checkpoint.files or checkpoint.config.head != "tokens" or _HEAD in shapes or not source.has(_HEAD):
        return
    for name in filter(_EMBEDDING.fullmatch, shapes):
        rows, _ = shape = shapes[name]
        for start in range(0, rows, _COMPARED_ROWS):
            part = (slice(start, min(rows, start + _COMPARED_ROWS)),)
            head, embedding = (dequantized(source.read(each, shape, part)).cpu().bfloat16() for each in (_HEAD, name))
            if not head.equal(embedding):
                raise CheckpointError(
                    f"the config in {checkpoint.folder} has `tie_word_embeddings`, but {_HEAD} differs from {name}; "
                    "set `tie_word_embeddings` to false to use that head"
                )
