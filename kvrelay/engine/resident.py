"""The weights that a rank has loaded, by their names in a checkpoint: to replace in place, to read, and to offload."""

import re
from collections.abc import Iterable, Iterator
from threading import Lock

import torch
from torch import Tensor

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.fit import within
from kvrelay.checkpoint.generic import GenericConfig
from kvrelay.checkpoint.names import bare
from kvrelay.checkpoint.saved import Saved
from kvrelay.engine.layers.fp8 import Matrix, Scaled, mapped
from kvrelay.engine.layers.tying import check_tied_head
from kvrelay.engine.offloading import Offloading
from kvrelay.engine.places import Alias, Part, Places, Shape
from kvrelay.engine.sizing import Sizes
from kvrelay.engine.sources import Source, open_source
from kvrelay.engine.tied_head import SentHead
from kvrelay.protocol.errors import CommandError
from kvrelay.shipping.finite import why_not_finite


class Resident:
    """The weights of one model and its media encoder on this rank, by their names in a checkpoint.

    No step may run while a method changes them.
    """

    def __init__(self, config: ModelConfig, registry: Places, sizes: Sizes, draft: "Resident | None" = None) -> None:
        self.shapes = dict(sorted(registry.shapes.items()))  # of whole tensors, so the same on all ranks
        self.dtype, self.fp8, self.draft = sizes.precision.dtype, sizes.precision.fp8_weights, draft
        self._config, self._registry, self._sizes = config, registry, sizes
        self._names = {bare(name): name for name in self.shapes}
        self._ignored = re.compile("|".join(registry.unused))
        self._offloader = Offloading(registry.tensors() if sizes.device.type == "cuda" else [])
        self._offload_lock = Lock()

    def covered(self, name: str, shape: Shape, dtype: torch.dtype) -> list[str]:
        """The canonical names of the weights that such a tensor would set. Refuses one that the model cannot take."""
        return list(self._resolve(name, shape, dtype).cuts)

    @torch.inference_mode()
    def check_values(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Refuses whole tensors that would not be finite in the model's data type. Waits for their device once."""
        extracted = (
            (canonical, extract(tensor.detach()))
            for name, tensor in tensors
            for canonical, extract in self._resolve(name, tuple(tensor.shape), tensor.dtype).cuts.items()
        )
        self._check_finite(extracted)

    def as_tied_head(self, name: str, tensor: Tensor) -> SentHead | None:
        """A check for a tensor that sets no weight, if that is an LM head: a row for each token, outside the layers."""
        is_head = tensor.dim() == 2 and len(tensor) == self._config.vocab_size and not bare(name).startswith("layers.")
        return SentHead(name, tensor, self._registry) if is_head and self._config.head == "tokens" else None

    @torch.inference_mode()
    def check_saved_values(self, checkpoint: Saved) -> None:
        """Like `check_values`, for this rank's shards of a checkpoint. Reads all of them."""

        def parts(source: Source, names: list[str]) -> Iterator[tuple[str, Tensor]]:
            for name in names:
                for entry in self._registry.held.get(name, ()):
                    values, scales = source.read(name, self.shapes[name], entry.part)
                    yield name, values if scales is None else values.float() * scales

        with open_source(checkpoint, self._sizes.device, self._registry.rank) as source:
            names, aliases = self._plan_reads(source)
            self._check_finite(parts(source, names))
            self.check_values((alias, source.read(alias, shape, ())[0]) for alias, shape in aliases.items())

    @torch.inference_mode()
    def copy_out(self, name: str) -> list[Matrix]:
        """Host copies of this rank's shards of a tensor, bit for bit. `name` must be canonical."""
        return [mapped(_host_copy, entry.home.get()) for entry in self._registry.held.get(name, ())]

    @torch.inference_mode()
    def copy_in(self, name: str, pieces: list[Matrix]) -> None:
        """Writes back what `copy_out` gave."""
        for entry, piece in zip(self._registry.held.get(name, ()), pieces, strict=True):
            entry.home.put(piece)
        self._recompute_derived(name)

    @torch.inference_mode()
    def write(self, name: str, tensor: Tensor) -> list[str]:
        """Copies this rank's shards out of a whole tensor, on the current stream. Returns the names that it has set.

        On a CPU, a fused weight that is written only in part is packed again by `repack`, or else by the next step.
        """
        self._check_not_offloaded()
        extractors = self._resolve(name, tuple(tensor.shape), tensor.dtype).cuts
        for canonical, extract in extractors.items():
            whole = extract(tensor.detach())
            for entry in self._registry.held.get(canonical, ()):
                entry.put(whole[entry.part], None)
            self._recompute_derived(canonical)
        return list(extractors)

    @torch.inference_mode()
    def settle(self) -> None:
        """Packs the fused weights that `write` has left unpacked, so that the next step need not."""
        for rows in self._registry.all_rows():
            if rows.packed:
                rows.packed.settle()

    def check(self, checkpoint: Saved) -> None:
        """Raises what `load_checkpoint` would, judging by the config and the files' headers."""
        self._check_config(checkpoint)
        with open_source(checkpoint, self._sizes.device, self._registry.rank) as source:
            self._plan_reads(source)
            check_tied_head(checkpoint, source, self.shapes)

    @torch.inference_mode()
    def load(self, checkpoint: Saved) -> None:
        """Overwrites all weights, on the current stream. Nothing is written unless `check_checkpoint` would pass."""
        self._check_not_offloaded()
        self._check_config(checkpoint)
        with open_source(checkpoint, self._sizes.device, self._registry.rank) as source:
            names, aliases = self._plan_reads(source)
            check_tied_head(checkpoint, source, self.shapes)
            for name in names:
                for entry in self._registry.held.get(name, ()):
                    entry.put(*source.read(name, self.shapes[name], entry.part))
                self._recompute_derived(name)
            for alias, shape in aliases.items():
                self.write(alias, source.read(alias, shape, ())[0])

    def pieces(self, name: str) -> list[tuple[Part, Tensor]]:
        """This rank's shards of a tensor, dequantized and copied to the host. Those of several ranks may overlap."""
        return [
            (part, (piece.widened() if isinstance(piece, Scaled) else piece).view([x.stop - x.start for x in part]))
            for part, piece in self.kept(name)
        ]

    @torch.no_grad()
    def kept(self, name: str) -> list[tuple[Part, Matrix]]:
        """Like `pieces`, in the form that the model computes with: FP8 with its scales, and an expert as a matrix."""
        if not (canonical := self.canonical(name)):
            raise CommandError(f"the model has no weight {name}")
        with self._offload_lock:
            self._check_not_offloaded()
            distinct = {str(entry.part): entry for entry in reversed(self._registry.held.get(canonical, []))}
            return [(entry.part, mapped(_host_copy, entry.home.get())) for entry in reversed(distinct.values())]

    def canonical(self, name: str) -> str | None:
        """The key in `shapes` for a name or an alias. None if it is unknown, or stands for several tensors."""
        if known := self._names.get(bare(name)):
            return known
        alias = self._registry.aliases.get(bare(name))
        return next((each for each in alias.cuts if self.shapes[each] == alias.shape), None) if alias else None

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

    def _resolve(self, name: str, shape: Shape, dtype: torch.dtype) -> Alias:
        """Finds the weights that a tensor sets, and checks its shape and data type."""
        if known := self._names.get(bare(name)):
            alias = Alias(self.shapes[known], {known: lambda whole: whole})
        elif bare(name) in self._registry.aliases:
            alias = self._registry.aliases[bare(name)]
        elif self._ignored.fullmatch(bare(name)):
            return Alias(shape, {})
        else:
            raise CommandError(f"the model has no weight {name}")
        if tuple(shape) != alias.shape:
            raise CommandError(f"weight {name} has shape {tuple(shape)}, but the config implies {alias.shape}")
        if not dtype.is_floating_point:
            raise CommandError(f"weight {name} is {dtype}; integer weights are not supported")
        if dtype.itemsize == 1:
            raise CommandError(f"weight {name} is {dtype} without its scales; send it in 16 or 32 bits")
        return alias

    def _check_finite(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        held = self._registry.held
        typed = (
            (name, tensor, dtype)
            for name, tensor in tensors
            for dtype in {entry.form.dtype for entry in held.get(name, ())}
        )
        if cause := why_not_finite(typed):
            raise CommandError(cause)

    def _recompute_derived(self, name: str) -> None:
        for recompute in self._registry.followers.get(name, ()):
            recompute()

    def _plan_reads(self, source: Source) -> tuple[list[str], dict[str, Shape]]:
        """The names to read from `source`, in the order of loading, and the aliases to read in place of the rest."""
        missing, aliases = {name for name in self.shapes if not source.has(name)}, {}
        if isinstance(self._config, GenericConfig):  # as at start-up, only this backend takes aliases
            known = self._registry.aliases.items()
            aliases = {name: alias for name, alias in known if alias.cuts.keys() & missing and source.has(name)}
        for name, alias in aliases.items():
            source.check(name, alias.shape, tuple(slice(0, size) for size in alias.shape))
        found = {name for alias in aliases.values() for name in alias.cuts}
        names = [name for name in self._registry.shapes if name not in found]
        for name in names:
            for entry in self._registry.held.get(name, ()):
                source.check(name, self.shapes[name], entry.part)
        return names, {name: alias.shape for name, alias in aliases.items()}

    def _check_config(self, checkpoint: Saved) -> None:
        length = self._sizes.max_model_len
        config = (checkpoint if self._config.sliding_window else within(checkpoint, length)).config
        ours, theirs = self._config.computation(), config.computation()
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                raise CommandError(
                    f"the model in {checkpoint.folder} has `{name}` {theirs.get(name)!r}, and not {ours.get(name)!r}"
                )
        if (context := config.max_position_embeddings) < min(length, self._config.max_position_embeddings):
            raise CommandError(
                f"the model in {checkpoint.folder} has a context of only {context} tokens, and not {length}"
            )
        if isinstance(config, GenericConfig) and not checkpoint.files:
            raise CommandError(f"random weights for {config.model_type} are drawn only at a start")

    def _check_not_offloaded(self) -> None:
        if self._offloader.is_away:
            raise CommandError("the weights are offloaded")


def _host_copy(x: Tensor) -> Tensor:
    return x.to("cpu", copy=True).contiguous()
