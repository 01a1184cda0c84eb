"""Finds the tensors of a `transformers` model in a checkpoint. The library renames, fuses and stacks some of them."""

from collections import defaultdict
from functools import cached_property
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.core_model_loading import revert_weight_conversion

from kvrelay.checkpoint.quantization import Scheme
from kvrelay.checkpoint.saved_model import Checkpoint
from kvrelay.engine.weights.quantized_slice import QuantizedSlice, Slices
from kvrelay.engine.weights.sources import TensorShape, WeightSource
from kvrelay.protocol.errors import CheckpointError

# For each tensor of a model, the meta views of it that a checkpoint stores, by their names and in their order.
Views = dict[str, dict[str, Tensor]]


def checkpoint_views(module: Any, tensors: dict[str, Tensor]) -> tuple[Views, set[str]]:
    """Also returns the tensors that are not saved as contiguous views of themselves. Each of these maps to itself."""
    empty = {name: torch.empty(tensor.shape, device="meta") for name, tensor in tensors.items()}
    with _WithoutCopies():
        saved = revert_weight_conversion(module, dict(empty))
    found: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for name, view in sorted(saved.items(), key=lambda each: each[1].storage_offset()):
        if view.is_contiguous():
            found[id(view if view._base is None else view._base)][name] = view
    converted = {
        name for name, each in empty.items() if sum(map(torch.numel, found[id(each)].values())) != each.numel()
    }
    return {name: {name: each} if name in converted else found[id(each)] for name, each in empty.items()}, converted


class _WithoutCopies(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if function in (Tensor.contiguous, Tensor.clone) else function(*args, **kwargs or {})


def view_like(like: Tensor, whole: Tensor) -> Tensor:
    whole = whole.contiguous()
    return whole.as_strided(like.shape, like.stride(), whole.storage_offset() + like.storage_offset())


def toggle_prefix(module: Any, name: str) -> str:
    """The name that the weight has in a model with a head if this model has none, and the reverse."""
    prefix = f"{module.base_model_prefix}."
    return name.removeprefix(prefix) if name.startswith(prefix) else prefix + name


class ModelSource:
    """A `WeightSource` with the names in `views`. What the files have in another form, `transformers` converts."""

    def __init__(
        self, module: Any, checkpoint: Checkpoint, source: WeightSource, views: Views, converted: set[str]
    ) -> None:
        self._module, self._checkpoint, self._source = module, checkpoint, source
        self._owners = {saved: (name, view) for name, own in views.items() for saved, view in own.items()}
        is_published = bool(checkpoint.files) and not checkpoint.is_sharded
        self._converted = converted if is_published else set()
        self._can_convert = is_published and not checkpoint.config.quantization  # it would take codes for values

    def has(self, name: str) -> bool:
        return name in self._owners

    def shape_of(self, name: str) -> TensorShape:
        return tuple(self._owners[name][1].shape)

    def check(self, name: str, shape: TensorShape, slices: Slices) -> None:
        self.read(name, shape, slices)

    def scheme_of(self, name: str, shape: TensorShape) -> Scheme | None:
        return self._source.scheme_of(found, shape) if (found := self._find(name, shape)) else None

    def read(self, name: str, shape: TensorShape, slices: Slices) -> Tensor | QuantizedSlice:
        if found := self._find(name, shape):
            return self._source.read(found, shape, slices)
        owner, view = self._owners[name]
        if not self._can_convert or owner not in self._state:
            raise CheckpointError(f"the weights in {self._checkpoint.folder} lack {name}")
        return view_like(view, self._state[owner])[slices]

    def _find(self, name: str, shape: TensorShape) -> str | None:
        """The name under which the source has this very tensor. Stacked experts are sometimes published transposed."""
        names = () if name in self._converted else (name, toggle_prefix(self._module, name))
        found = next(filter(self._source.has, names), None)
        may_be_transposed = len(shape) == 3 and self._can_convert
        return None if found and may_be_transposed and self._source.shape_of(found) != shape else found

    @cached_property
    def _state(self) -> dict[str, Tensor]:
        """The tensors as `transformers` loads them. Those that it does not convert stay views of the files."""
        tensors = {name: tensor for file in self._checkpoint.files for name, tensor in load_file(file).items()}
        options = {"dtype": self._module.dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
        module, report = type(self._module).from_pretrained(
            None, config=self._module.config, state_dict=tensors, **options
        )
        if report["mismatched_keys"]:
            name, found, implied = min(report["mismatched_keys"])
            raise CheckpointError(f"weight {name} has shape {tuple(found)}, but the config implies {tuple(implied)}")
        return {name: tensor for name, tensor in module.state_dict().items() if name not in report["missing_keys"]}
