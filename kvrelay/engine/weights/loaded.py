"""The weights of a running model: in-place updates with their checks and rollback, reading back, and offloading."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from threading import Lock

import msgspec
import numpy as np
import torch
from torch import Tensor, UntypedStorage

from kvrelay import host
from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.draft_heads import DraftHeadConfig
from kvrelay.checkpoint.files import hash_files, strip_model_prefix
from kvrelay.checkpoint.hf_config import TransformersBackendConfig
from kvrelay.checkpoint.quantization import ROW_FP8, Scheme
from kvrelay.checkpoint.saved_model import Checkpoint, limit_context
from kvrelay.checkpoint.wrappers import is_tower_weight
from kvrelay.engine.quantization import Matrix, dequantized, map_tensors, tensors_of, values_of
from kvrelay.engine.sizing import EngineSizes
from kvrelay.engine.weights.kv_scales import ScaleEntry, check_scales
from kvrelay.engine.weights.loader import ShardEntry, WeightAlias, WeightRegistry, check_tied_head
from kvrelay.engine.weights.quantized_slice import QuantizedSlice, Slices, whole_slices
from kvrelay.engine.weights.sources import EXPERT_ID_TABLE, TensorShape, WeightSource, open_weight_source
from kvrelay.protocol.errors import CheckpointError, CommandError
from kvrelay.weight_sync.tensors import why_not_finite

CODES_SUFFIX = ":codes"  # of the name under which a node sends a quantized weight, as `QuantizedSlice.to_bytes`

_CHECKSUM_ROWS = 16_384  # at a time
_MEMORY_CHECK_BYTES = 2**26  # backed up between two checks of the free memory, which take a millisecond each


class TiedHeadCheck:
    """Compares an LM head that an update has sent with the tied embedding that the model uses in its place.

    Only a checksum of each row is kept, as the embedding may come in a later call of the update.
    """

    @torch.inference_mode()
    def __init__(self, name: str, head: Tensor, registry: WeightRegistry) -> None:
        self._name = name
        alike = [registry.entries.get(each) for each, shape in registry.shapes.items() if shape == head.shape]
        candidates = [entries[0] for entries in alike if entries]
        self._is_elsewhere = bool(alike) and not candidates  # other pipeline stages have the embedding
        self._checksums = [
            (entry, _row_checksums(head[entry.slices], entry)) for entry in candidates if not entry.format.scheme
        ]

    @torch.inference_mode()
    def check(self) -> None:
        """To be called once all tensors of the update are written. Each rank compares its own rows."""
        if self._is_elsewhere:
            return
        for entry, sent in self._checksums:
            if _row_checksums(values_of(entry.slot.get()), entry).cpu().equal(sent.cpu()):
                return
        raise CheckpointError(
            f"the model has `tie_word_embeddings`, but {self._name} differs from its embedding; "
            "send the same values for both in one update, or send only the embedding"
        )


def _row_checksums(rows: Tensor, entry: ShardEntry) -> Tensor:
    """Sums the bits of each row in bfloat16, the type that a checkpoint's head is compared in.

    Integer sums are the same on every device.
    """
    blocks = (block.to(entry.format.dtype).bfloat16().view(torch.int16) for block in rows.split(_CHECKSUM_ROWS))
    return torch.cat([block.sum(1, dtype=torch.int16) for block in blocks])


class TensorOffloader:
    """Moves tensors to the host and back. The tensors and their views stay the same objects, at new addresses."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        storages = (tensor.untyped_storage() for tensor in tensors)
        self._on_device = list({each.data_ptr(): each for each in storages if each.nbytes()}.values())
        self._offloaded: list[tuple[UntypedStorage, Tensor]] = []  # each with its host copy

    @property
    def is_offloaded(self) -> bool:
        return bool(self._offloaded)

    def offload(self) -> None:
        """Both directions move one storage at a time, so after a failure either can be called."""
        self._on_device.sort(key=UntypedStorage.nbytes, reverse=True)  # so the largest come back first
        while self._on_device:
            # Most of the time goes into page faults, and numpy asks for huge pages, which torch does not.
            saved = torch.from_numpy(np.empty(self._on_device[-1].nbytes(), np.uint8))
            self._offloaded.append((self._on_device[-1], saved.copy_(_as_bytes(self._on_device[-1]))))
            self._on_device.pop().resize_(0)

    def restore(self) -> None:
        while self._offloaded:
            storage, saved = self._offloaded[-1]
            storage.resize_(len(saved))
            _as_bytes(storage).copy_(saved)
            self._on_device.append(self._offloaded.pop()[0])


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class LoadedWeights:
    """The weights of one model and its media encoder on this rank, by their names in a checkpoint.

    No step may run while a method changes them.
    """

    def __init__(
        self, config: ModelConfig, registry: WeightRegistry, sizes: EngineSizes, draft: "LoadedWeights | None" = None
    ) -> None:
        self.shapes = dict(sorted(registry.shapes.items()))  # of whole tensors, so the same on all ranks
        self.required = self.shapes.keys() - registry.kv_scale_names  # the names that a whole version must have
        # A peer may serve the same version without a vision tower, and a copy from it then leaves ours as it is.
        self.essential = {name for name in self.required if not (config.image_encoder and is_tower_weight(name))}
        self.dtype, self.quantization, self.draft = sizes.precision.dtype, sizes.precision.quantization, draft
        self.schemes = dict(sorted(registry.schemes.items()))  # of the projections
        self._config, self._registry, self._sizes = config, registry, sizes
        self._names = {strip_model_prefix(name): name for name in self.shapes}
        self._ignored = re.compile("|".join(registry.ignored_patterns))
        self._offloader = TensorOffloader(registry.tensors() if sizes.device.type == "cuda" else [])
        self._offload_lock = Lock()

    @property
    def names_to_save(self) -> list[str]:
        """Of data-parallel replicas, only the first saves what all of them have."""
        return [
            name for name in self.shapes if not self._sizes.parallel.dp_rank or name in self._registry.divided_experts
        ]

    @property
    def division(self) -> list[object]:
        """What, beside their number, decides which rank holds what. It is the same on all ranks, and empty under TP."""
        parallel, placements = self._sizes.parallel, self._registry.placements
        return [str(parallel), placements] if parallel.pp > 1 or placements else []

    def precision_name(self) -> str:
        """The data types for the fingerprint, with a digest of any projections that are not in the main scheme.

        A draft head's are left out. Only the acceptance depends on them, and their default depends on the device.
        """
        precision = self._sizes.precision
        models = [each for each in (self, self.draft) if each and not isinstance(each._config, DraftHeadConfig)]
        others = [{name: each for name, each in model.schemes.items() if each != precision.scheme} for model in models]
        digest = hash_files([], msgspec.json.encode(others))
        return f"{precision}, and other formats in some layers ({digest})" if any(others) else str(precision)

    def grouped_scheme(self, name: str) -> Scheme | None:
        """The scheme of a weight whose codes and scales could not be found again from its dequantized values."""
        return scheme if (scheme := self.schemes.get(name)) != ROW_FP8 else None

    def names_set_by(self, name: str, shape: TensorShape, dtype: torch.dtype) -> list[str]:
        """The canonical names of the weights that such a tensor would set. Refuses one that the model cannot take."""
        return list(self._resolve(name, shape, dtype).extractors)

    @torch.inference_mode()
    def check_values(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Refuses whole tensors that would not be finite in the model's data type. Waits for their device once."""
        extracted = (
            (canonical, _extremes_if_quantized(self._decoded(name, extract(tensor.detach()))))
            for name, tensor in tensors
            for canonical, extract in self._resolve(name, tuple(tensor.shape), tensor.dtype).extractors.items()
        )
        self._check_finite(extracted)

    def as_tied_head(self, name: str, tensor: Tensor) -> TiedHeadCheck | None:
        """A check for a tensor that sets no weight, if that is an LM head: a row for each token, outside the layers."""
        in_a_layer = strip_model_prefix(name).startswith("layers.")
        is_head = tensor.dim() == 2 and len(tensor) == self._config.vocab_size and not in_a_layer
        return TiedHeadCheck(name, tensor, self._registry) if is_head and self._config.head == "tokens" else None

    @torch.inference_mode()
    def check_checkpoint_values(self, checkpoint: Checkpoint) -> None:
        """Like `check_values`, for this rank's shards of a checkpoint. Reads all of them."""

        def shards(source: WeightSource, names: list[str]) -> Iterator[tuple[str, Tensor]]:
            for name in names:
                for entry in self._registry.entries.get(name, ()):
                    if isinstance(given := source.read(name, self.shapes[name], entry.slices), QuantizedSlice):
                        entry.format.check_scales(name, given)
                    # A quantized weight is unpacked on the device, and the others may lie on the host.
                    yield name, _extremes(_extremes_if_quantized(given)).cpu()

        with open_weight_source(checkpoint, self._sizes.device, self._registry.rank) as source:
            names, aliases = self._plan_reads(source)
            self._check_finite(shards(source, names))
            self.check_values((alias, dequantized(source.read(alias, shape, ()))) for alias, shape in aliases.items())

    @torch.inference_mode()
    def copy_out(self, name: str) -> list[Matrix]:
        """Host copies of this rank's shards of a tensor, bit for bit. `name` must be canonical."""
        return [map_tensors(_host_copy, entry.slot.get()) for entry in self._registry.entries.get(name, ())]

    @torch.inference_mode()
    def copy_in(self, name: str, pieces: list[Matrix]) -> None:
        """Writes back what `copy_out` gave."""
        for entry, piece in zip(self._registry.entries.get(name, ()), pieces, strict=True):
            entry.slot.put(piece)
        self._recompute_derived(name)

    @torch.inference_mode()
    def write(self, name: str, tensor: Tensor) -> list[str]:
        """Copies this rank's shards out of a whole tensor, on the current stream. Returns the names that it has set.

        On a CPU, a fused weight that is written only in part is packed again by `repack`, or else by the next step.
        """
        self._check_not_offloaded()
        extractors = self._resolve(name, tuple(tensor.shape), tensor.dtype).extractors
        for canonical, extract in extractors.items():
            whole = self._decoded(name, extract(tensor.detach()))
            for entry in self._registry.entries.get(canonical, ()):
                needed = entry.format.needed(entry.slices, self.shapes[canonical])
                entry.write(canonical, whole[needed] if isinstance(whole, Tensor) else whole.narrow(entry.slices))
            self._recompute_derived(canonical)
            self.unused_kv_scales = {}  # they were calibrated for other weights
        return list(extractors)

    @torch.inference_mode()
    def repack(self) -> None:
        """Packs the fused weights that `write` has left unpacked, so that the next step need not."""
        for fused in self._registry.fused_weights():
            if fused.packed:
                fused.packed.repack()

    def check_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Raises what `load_checkpoint` would, judging by the config and the files' headers."""
        self._check_config(checkpoint)
        with open_weight_source(checkpoint, self._sizes.device, self._registry.rank) as source:
            self._plan_reads(source)
            check_tied_head(checkpoint, source, self.shapes)
            self._check_saved_kv_scales(checkpoint, source)

    @torch.inference_mode()
    def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Overwrites all weights, on the current stream. Nothing is written unless `check_checkpoint` would pass."""
        self._check_not_offloaded()
        self._check_config(checkpoint)
        with open_weight_source(checkpoint, self._sizes.device, self._registry.rank) as source:
            names, aliases = self._plan_reads(source)
            check_tied_head(checkpoint, source, self.shapes)
            self._check_saved_kv_scales(checkpoint, source)
            for name in names:
                for entry in self._registry.entries.get(name, ()):
                    entry.write(name, entry.format.read(source, name, self.shapes[name], entry.slices))
                self._recompute_derived(name)
            for alias, shape in aliases.items():
                self.write(alias, dequantized(source.read(alias, shape, ())))
            self._registry.load_kv_scales(source if checkpoint.files else None)

    @property
    def unused_kv_scales(self) -> dict[str, Tensor]:
        return self._registry.unused_kv_scales

    @unused_kv_scales.setter
    def unused_kv_scales(self, scales: dict[str, Tensor]) -> None:
        self._registry.unused_kv_scales = scales

    def kv_scales_set_by(self, names: Iterable[str]) -> set[str]:
        """The names of the KV scales that are derived from any of these weights."""
        changed = set(names)
        return {name for name, scale in self._registry.kv_scales.items() if scale.bound.inputs & changed}

    @torch.inference_mode()
    def derive_kv_scales(self, names: Iterable[str]) -> None:
        """Derives these KV scales again from the weights. A calibrated scale does not hold for other weights."""
        for name in names:
            self._registry.kv_scales[name].load(None)

    def kv_scale_entries(self) -> list[ScaleEntry]:
        """This rank's KV scales that are not 1, with those of the draft model."""
        self._check_not_offloaded()
        draft = self.draft.kv_scale_entries() if self.draft else []
        own = [entry for scale in self._registry.kv_scales.values() for entry in scale.entries()]
        return own + [entry._replace(name=f"draft.{entry.name}") for entry in draft]

    @torch.inference_mode()
    def check_adapter(self, matrices: Callable[[str], tuple[Tensor, Tensor] | None]) -> None:
        """Refuses a LoRA adapter whose keys or values an FP8 cache would clip.

        `matrices` gives this rank's shards of a module's A and B. While the weights are offloaded any adapter passes,
        as it is checked again when it is loaded.
        """
        with self._offload_lock:
            for scale in () if self._offloader.is_offloaded else self._registry.kv_scales.values():
                if a_and_b := matrices(scale.bound.module):
                    scale.check_adapter(*a_and_b)

    def pieces(self, name: str) -> list[tuple[Slices, Tensor]]:
        """This rank's shards of a tensor, dequantized and copied to the host. Those of several ranks may overlap."""
        pieces = []
        for slices, piece in self.raw_pieces(name):
            values = dequantized(piece)
            pieces.append((slices, values.view([each.stop - each.start for each in slices])))
        return pieces

    def quantized_pieces(self, name: str) -> list[QuantizedSlice]:
        """Like `pieces`, bit for bit, for a weight that is quantized. `name` must be canonical."""
        scheme, pieces = self.schemes[name], self.raw_pieces(name)
        assert scheme is not None
        return [QuantizedSlice.from_matrix(x, scheme, slices) for slices, x in pieces if not isinstance(x, Tensor)]

    @torch.no_grad()
    def raw_pieces(self, name: str) -> list[tuple[Slices, Matrix]]:
        """Like `pieces`, in the form that the model computes with: codes with their scales, an expert as a matrix."""
        if not (canonical := self.canonical_name(name)):
            raise CommandError(f"the model has no weight {name}")
        with self._offload_lock:
            self._check_not_offloaded()
            distinct = {str(entry.slices): entry for entry in reversed(self._registry.entries.get(canonical, []))}
            return [(entry.slices, map_tensors(_host_copy, entry.slot.get())) for entry in reversed(distinct.values())]

    def canonical_name(self, name: str) -> str | None:
        """The key in `shapes` for a name or an alias. None unless it stands for one tensor as it is held."""
        key = self._config.tensor_name(strip_model_prefix(name))
        if known := self._names.get(key):
            return known
        alias = self._registry.aliases.get(key)
        if not alias or alias.is_transposed:
            return None
        return next((each for each in alias.extractors if self.shapes[each] == alias.shape), None)

    def offload(self) -> None:
        """Moves the weights to the host, with the draft model, the LoRA adapters and the rotary tables.

        Nothing may use any of these until `restore`.
        """
        if self._sizes.device.type == "cuda":
            torch.cuda.synchronize(self._sizes.device)
            with self._offload_lock:
                self._offloader.offload()
            if self.draft:
                self.draft.offload()
            torch.cuda.empty_cache()

    def restore(self) -> None:
        """Brings the weights back, at new addresses. If memory runs out, this or `offload` can be called again."""
        if self._sizes.device.type == "cuda":
            try:
                with self._offload_lock:
                    self._offloader.restore()
            except torch.OutOfMemoryError as error:
                raise CommandError(f"too little memory on {self._sizes.device} to bring the weights back") from error
            if self.draft:
                self.draft.restore()
            torch.cuda.synchronize(self._sizes.device)

    def _resolve(self, name: str, shape: TensorShape, dtype: torch.dtype) -> WeightAlias:
        """Finds the weights that a tensor sets, and checks its shape and data type."""
        if scheme := self._scheme_of_codes(name):
            canonical = name.removesuffix(CODES_SUFFIX)
            expected = (QuantizedSlice.size_in_bytes(scheme, self.shapes[canonical]),)
            if (tuple(shape), dtype) != (expected, torch.uint8):
                raise CheckpointError(f"{name} must be {expected[0]} bytes, for a weight in {scheme}")
            return WeightAlias(expected, {canonical: lambda whole: whole})
        key = self._config.tensor_name(strip_model_prefix(name))
        if known := self._names.get(key):
            alias = WeightAlias(self.shapes[known], {known: lambda whole: whole})
        elif key in self._registry.aliases:
            alias = self._registry.aliases[key]
        elif self._ignored.fullmatch(key):
            return WeightAlias(shape, {})
        else:
            raise CheckpointError(f"the model has no weight {name}")
        if tuple(shape) != alias.shape:
            raise CheckpointError(f"weight {name} has shape {tuple(shape)}, but the config implies {alias.shape}")
        if not dtype.is_floating_point and not name.endswith(EXPERT_ID_TABLE):
            raise CheckpointError(f"weight {name} is {dtype}; integer weights cannot be sent without their scales")
        if dtype.itemsize == 1:
            raise CheckpointError(f"weight {name} is {dtype} without its scales; send it in 16 or 32 bits")
        return alias

    def _scheme_of_codes(self, name: str) -> Scheme | None:
        return self.grouped_scheme(name.removesuffix(CODES_SUFFIX)) if name.endswith(CODES_SUFFIX) else None

    def _decoded(self, name: str, tensor: Tensor) -> Tensor | QuantizedSlice:
        if not (scheme := self._scheme_of_codes(name)):
            return tensor
        return QuantizedSlice.from_bytes(tensor, scheme, whole_slices(self.shapes[name.removesuffix(CODES_SUFFIX)]))

    def _check_finite(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        def typed() -> Iterator[tuple[str, Tensor, torch.dtype]]:
            for name, tensor in tensors:
                if name in self._registry.kv_scales:
                    check_scales(name, tensor)
                for dtype in {entry.format.dtype for entry in self._registry.entries.get(name, ())}:
                    yield name, tensor, dtype

        if cause := why_not_finite(typed()):
            raise CheckpointError(cause)

    def _check_saved_kv_scales(self, checkpoint: Checkpoint, source: WeightSource) -> None:
        for scale in self._registry.kv_scales.values() if checkpoint.files else ():
            scale.read_saved(source)

    def _recompute_derived(self, name: str) -> None:
        for recompute in self._registry.on_update.get(name, ()):
            recompute()

    def _plan_reads(self, source: WeightSource) -> tuple[list[str], dict[str, TensorShape]]:
        """The names to read from `source`, in the order of loading, and the aliases to read in place of the rest."""
        missing, aliases = {name for name in self.required if not source.has(name)}, {}
        if isinstance(self._config, TransformersBackendConfig):  # as at start-up, only this backend takes aliases
            known = self._registry.aliases.items()
            aliases = {name: alias for name, alias in known if alias.extractors.keys() & missing and source.has(name)}
        for name, alias in aliases.items():
            source.check(name, alias.shape, tuple(slice(0, size) for size in alias.shape))
        found = {name for alias in aliases.values() for name in alias.extractors}
        names = [name for name in self._registry.shapes if name in self.required and name not in found]
        for name in names:
            for entry in self._registry.entries.get(name, ()):
                source.check(name, self.shapes[name], entry.slices)
                if entry.format.scheme:
                    entry.format.check(name, source.scheme_of(name, self.shapes[name]))
        return names, {name: alias.shape for name, alias in aliases.items()}

    def _check_config(self, checkpoint: Checkpoint) -> None:
        length = self._sizes.max_model_len
        config = (checkpoint if self._config.sliding_window else limit_context(checkpoint, length)).config
        ours, theirs = self._config.computation(), config.computation()
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                raise CheckpointError(
                    f"the model in {checkpoint.folder} has `{name}` {theirs.get(name)!r}, and not {ours.get(name)!r}"
                )
        if (context := config.max_position_embeddings) < min(length, self._config.max_position_embeddings):
            raise CheckpointError(
                f"the model in {checkpoint.folder} has a context of only {context} tokens, and not {length}"
            )

    def _check_not_offloaded(self) -> None:
        if self._offloader.is_offloaded:
            raise CommandError("the weights are offloaded")


class WeightBackup:
    """Host copies of the weights that an update overwrites, from which a failed update is rolled back."""

    def __init__(self, weights: LoadedWeights) -> None:
        self.is_complete = True  # every overwritten tensor has a copy
        self._weights, self._bytes = weights, 0
        self._next_memory_check = 0
        self._pieces: dict[str, list[Matrix]] = {}  # by canonical name
        self._unused_kv_scales = weights.unused_kv_scales

    def add(self, name: str) -> None:
        """Backs a tensor up before it is overwritten. Gives up rather than take more memory than it leaves free."""
        if not self.is_complete or name in self._pieces:
            return
        needed = self._bytes + math.prod(self._weights.shapes[name]) * self._weights.dtype.itemsize
        if needed > self._next_memory_check:
            if needed > (free := host.free_memory()):
                self.discard()
                return
            self._next_memory_check = needed + min(_MEMORY_CHECK_BYTES, (free - needed) // 2)
        self._pieces[name] = pieces = self._weights.copy_out(name)
        self._bytes += sum(tensor.nbytes for piece in pieces for tensor in tensors_of(piece))

    def restore(self) -> None:
        assert self.is_complete
        for name, pieces in self._pieces.items():
            self._weights.copy_in(name, pieces)
        self._weights.unused_kv_scales = self._unused_kv_scales

    def discard(self) -> None:
        self.is_complete, self._pieces = False, {}


def _extremes(x: Tensor) -> Tensor:
    """The least and the greatest value. Both are NaN if any value is."""
    return torch.stack(x.aminmax()) if x.numel() else x.flatten()


def _extremes_if_quantized(weight: Tensor | QuantizedSlice) -> Tensor:
    return weight if isinstance(weight, Tensor) else torch.cat(list(map(_extremes, weight.dequantized_blocks())))


def _host_copy(x: Tensor) -> Tensor:
    return x.to("cpu", copy=True).contiguous()
