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
from kvrelay.protocol.errors import StartupError
from kvrelay.shipping.finite import why_not_finite


class Resident:
    """Of one model, with its media encoder. While anything here changes weights, no step may run."""

    def __init__(self, config: ModelConfig, places: Places, sizes: Sizes, draft: "Resident | None" = None) -> None:
        self.shapes = dict(sorted(places.shapes.items()))  # whole, and alike on all ranks
        self.dtype, self.fp8, self.draft = sizes.precision.dtype, sizes.precision.fp8_weights, draft
        self._config, self._places, self._sizes = config, places, sizes
        self._names = {bare(name): name for name in self.shapes}
        self._unused = re.compile("|".join(places.unused))
        self._offloading = Offloading(places.tensors() if sizes.device.type == "cuda" else [])
        self._moving = Lock()

    def covered(self, name: str, shape: Shape, dtype: torch.dtype) -> list[str]:
        """The canonical names that such a tensor would set."""
        return list(self._cuts(name, shape, dtype).cuts)

    @torch.inference_mode()
    def check_values(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Refuses whole tensors that would not be finite here. It waits for their device once."""
        cuts = (
            (canonical, cut(tensor.detach()))
            for name, tensor in tensors
            for canonical, cut in self._cuts(name, tuple(tensor.shape), tensor.dtype).cuts.items()
        )
        self._check_finite(cuts)

    def as_tied_head(self, name: str, tensor: Tensor) -> SentHead | None:
        """For a tensor that sets no weight, if it is an output head: a row for each token, outside the layers."""
        is_head = tensor.dim() == 2 and len(tensor) == self._config.vocab_size and not bare(name).startswith("layers.")
        return SentHead(name, tensor, self._places) if is_head and self._config.head == "tokens" else None

    @torch.inference_mode()
    def check_saved_values(self, saved: Saved) -> None:
        """The same for this rank's parts of a checkpoint, all of which it reads."""

        def parts(source: Source, names: list[str]) -> Iterator[tuple[str, Tensor]]:
            for name in names:
                for place in self._places.held.get(name, ()):
                    values, scales = source.read(name, self.shapes[name], place.part)
                    yield name, values if scales is None else values.float() * scales

        with open_source(saved, self._sizes.device, self._places.rank) as source:
            names, aliases = self._survey(source)
            self._check_finite(parts(source, names))
            self.check_values((alias, source.read(alias, shape, ())[0]) for alias, shape in aliases.items())

    @torch.inference_mode()
    def copy_out(self, name: str) -> list[Matrix]:
        """All that this rank holds under a canonical name, bit for bit, on the host."""
        return [mapped(_on_the_host, place.home.get()) for place in self._places.held.get(name, ())]

    @torch.inference_mode()
    def copy_in(self, name: str, pieces: list[Matrix]) -> None:
        """Writes back what `copy_out` gave."""
        for place, piece in zip(self._places.held.get(name, ()), pieces, strict=True):
            place.home.put(piece)
        self._follow(name)

    @torch.inference_mode()
    def write(self, name: str, tensor: Tensor) -> list[str]:
        """Copies this rank's parts of a whole tensor, on the current stream. Returns the names that it has set.

        On a CPU, a stacked matrix that is written only in part is packed by `settle`, or else by the next step.
        """
        self._check_present()
        cuts = self._cuts(name, tuple(tensor.shape), tensor.dtype).cuts
        for canonical, cut in cuts.items():
            whole = cut(tensor.detach())
            for place in self._places.held.get(canonical, ()):
                place.put(whole[place.part], None)
            self._follow(canonical)
        return list(cuts)

    @torch.inference_mode()
    def settle(self) -> None:
        """Spares the next step what `write` has left to do."""
        for rows in self._places.all_rows():
            if rows.packed:
                rows.packed.settle()

    def check(self, saved: Saved) -> None:
        """Raises what `load` would, from the config and the files' headers."""
        self._check_config(saved)
        with open_source(saved, self._sizes.device, self._places.rank) as source:
            self._survey(source)
            check_tied_head(saved, source, self.shapes)

    @torch.inference_mode()
    def load(self, saved: Saved) -> None:
        """On the current stream. Nothing is written unless `check` passes."""
        self._check_present()
        self._check_config(saved)
        with open_source(saved, self._sizes.device, self._places.rank) as source:
            names, aliases = self._survey(source)
            check_tied_head(saved, source, self.shapes)
            for name in names:
                for place in self._places.held.get(name, ()):
                    place.put(*source.read(name, self.shapes[name], place.part))
                self._follow(name)
            for alias, shape in aliases.items():
                self.write(alias, source.read(alias, shape, ())[0])

    def pieces(self, name: str) -> list[tuple[Part, Tensor]]:
        """This rank's parts of a tensor, copied to the host. Those of several ranks may overlap."""
        return [
            (part, (piece.widened() if isinstance(piece, Scaled) else piece).view([x.stop - x.start for x in part]))
            for part, piece in self.kept(name)
        ]

    @torch.no_grad()
    def kept(self, name: str) -> list[tuple[Part, Matrix]]:
        """The same as they are computed with: FP8 with its scales, and an expert of a stack as a matrix."""
        if not (canonical := self.canonical(name)):
            raise StartupError(f"the model has no weight {name}")
        with self._moving:
            self._check_present()
            places = {str(place.part): place for place in reversed(self._places.held.get(canonical, []))}
            return [(place.part, mapped(_on_the_host, place.home.get())) for place in reversed(places.values())]

    def canonical(self, name: str) -> str | None:
        """The key in `shapes` of the tensor that has this name, unless it is several or none."""
        if known := self._names.get(bare(name)):
            return known
        alias = self._places.aliases.get(bare(name))
        return next((each for each in alias.cuts if self.shapes[each] == alias.shape), None) if alias else None

    def offload(self) -> None:
        """With the draft, the adapters and the rotation tables. Until `restore`, nothing may use any of these."""
        if self._sizes.device.type == "cuda":
            torch.cuda.synchronize(self._sizes.device)
            with self._moving:
                self._offloading.offload()
            if self.draft:
                self.draft.offload()
            torch.cuda.empty_cache()

    def restore(self) -> None:
        """To other addresses. If memory runs out, it can be called again, and so can `offload`."""
        if self._sizes.device.type == "cuda":
            try:
                with self._moving:
                    self._offloading.restore()
            except torch.OutOfMemoryError as error:
                raise StartupError(f"too little memory on {self._sizes.device} to bring the weights back") from error
            if self.draft:
                self.draft.restore()
            torch.cuda.synchronize(self._sizes.device)

    def _cuts(self, name: str, shape: Shape, dtype: torch.dtype) -> Alias:
        if known := self._names.get(bare(name)):
            alias = Alias(self.shapes[known], {known: lambda whole: whole})
        elif bare(name) in self._places.aliases:
            alias = self._places.aliases[bare(name)]
        elif self._unused.fullmatch(bare(name)):
            return Alias(shape, {})
        else:
            raise StartupError(f"the model has no weight {name}")
        if tuple(shape) != alias.shape:
            raise StartupError(f"weight {name} has shape {tuple(shape)}, but the config implies {alias.shape}")
        if not dtype.is_floating_point:
            raise StartupError(f"weight {name} is {dtype}; integer weights are not supported")
        if dtype.itemsize == 1:
            raise StartupError(f"weight {name} is {dtype} without its scales; send it in 16 or 32 bits")
        return alias

    def _check_finite(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        held = self._places.held
        typed = (
            (name, tensor, dtype)
            for name, tensor in tensors
            for dtype in {place.form.dtype for place in held.get(name, ())}
        )
        if cause := why_not_finite(typed):
            raise StartupError(cause)

    def _follow(self, name: str) -> None:
        for follower in self._places.followers.get(name, ()):
            follower()

    def _survey(self, source: Source) -> tuple[list[str], dict[str, Shape]]:
        """The names to read, in the order of loading, and the aliases that stand for the rest."""
        lacking, aliases = {name for name in self.shapes if not source.has(name)}, {}
        if isinstance(self._config, GenericConfig):  # as at a start, where only `transformers` takes other spellings
            known = self._places.aliases.items()
            aliases = {name: alias for name, alias in known if alias.cuts.keys() & lacking and source.has(name)}
        for name, alias in aliases.items():
            source.check(name, alias.shape, tuple(slice(0, size) for size in alias.shape))
        found = {name for alias in aliases.values() for name in alias.cuts}
        names = [name for name in self._places.shapes if name not in found]
        for name in names:
            for place in self._places.held.get(name, ()):
                source.check(name, self.shapes[name], place.part)
        return names, {name: alias.shape for name, alias in aliases.items()}

    def _check_config(self, saved: Saved) -> None:
        length = self._sizes.max_model_len
        config = (saved if self._config.sliding_window else within(saved, length)).config
        ours, theirs = self._config.computation(), config.computation()
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                raise StartupError(
                    f"the model in {saved.folder} has `{name}` {theirs.get(name)!r}, and not {ours.get(name)!r}"
                )
        if (context := config.max_position_embeddings) < min(length, self._config.max_position_embeddings):
            raise StartupError(f"the model in {saved.folder} has a context of only {context} tokens, and not {length}")
        if isinstance(config, GenericConfig) and not saved.files:
            raise StartupError(f"random weights for {config.model_type} are drawn only at a start")

    def _check_present(self) -> None:
        if self._offloading.is_away:
            raise StartupError("the weights are offloaded")


def _on_the_host(x: Tensor) -> Tensor:
    return x.to("cpu", copy=True).contiguous()
