"""Notes where the tensors of a checkpoint lie in a model of `transformers`, which renames and fuses some."""

import re
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.core_model_loading import revert_weight_conversion

from kvrelay.checkpoint.names import bare
from kvrelay.engine.places import Alias
from kvrelay.engine.weights import Read, Weights


class _WithoutCopies(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if function in (Tensor.contiguous, Tensor.clone) else function(*args, **kwargs or {})


def note_places(module: Any, weights: Weights) -> None:
    places, tensors = weights.places, _weights_of(module)
    for name, pieces in _as_saved(module, tensors).items():
        cuts = {saved: partial(_cut, like) for saved, like in pieces.items()}
        for saved, cut in cuts.items():
            piece = cut(tensors[name])
            weights.hold(Read(saved, tuple(piece.shape)), piece)
            places.rename(_other_spelling(module, saved), saved)
        for alias in (name, _other_spelling(module, name)):
            places.aliases[bare(alias)] = Alias(tuple(tensors[name].shape), dict(cuts))
    others = {*module.state_dict(), *dict(module.named_buffers())} - tensors.keys()
    places.unused += [re.escape(bare(each)) for name in others for each in (name, _other_spelling(module, name))]
    places.unused += [f".*(?:{pattern}).*" for pattern in module._keys_to_ignore_on_load_unexpected or ()]
    places.others += module.buffers()


def _weights_of(module: Any) -> dict[str, Tensor]:
    """Of tensors that are tied, the first."""
    named = module.state_dict(keep_vars=True).items()
    first = {id(tensor): name for name, tensor in reversed(named)}
    return {name: each.detach() for name, each in named if first[id(each)] == name and each.is_floating_point()}


def _as_saved(module: Any, tensors: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """The views of each that a checkpoint has, without values. One that is saved as anything else stands for itself."""
    empty = {name: torch.empty(tensor.shape, device="meta") for name, tensor in tensors.items()}
    views: dict[int, dict[str, Tensor]] = defaultdict(dict)
    with _WithoutCopies():
        for saved, view in revert_weight_conversion(module, dict(empty)).items():
            views[id(view if view._base is None else view._base)][saved] = view
    return {
        name: views[id(whole)] if sum(map(torch.numel, views[id(whole)].values())) == whole.numel() else {name: whole}
        for name, whole in empty.items()
    }


def _cut(like: Tensor, whole: Tensor) -> Tensor:
    whole = whole.contiguous()
    return whole.as_strided(like.shape, like.stride(), whole.storage_offset() + like.storage_offset())


def _other_spelling(module: Any, name: str) -> str:
    """Of a model with a head if this has none, and the reverse."""
    prefix = f"{module.base_model_prefix}."
    return name.removeprefix(prefix) if name.startswith(prefix) else prefix + name
