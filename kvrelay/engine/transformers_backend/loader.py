"""Loads a checkpoint into a `transformers` model, and registers its weights for in-place updates."""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.core_model_loading import revert_weight_conversion

from kvrelay.checkpoint.files import strip_model_prefix
from kvrelay.checkpoint.hf_config import TransformersBackendConfig
from kvrelay.checkpoint.saved_model import Checkpoint
from kvrelay.engine.quantization import dequantized
from kvrelay.engine.transformers_backend.modeling import random_module
from kvrelay.engine.weights.loader import ShardSpec, WeightAlias, WeightLoader
from kvrelay.engine.weights.sources import ShardedSource
from kvrelay.protocol.errors import CheckpointError


def load_module(config: TransformersBackendConfig, saved: Checkpoint, weights: WeightLoader) -> Any:
    """Loads the `transformers` model. Without weight files, the weights are random, and the same each time."""
    dtype, device, source = weights.dtype, weights.device, weights.source
    if not saved.files:
        with torch.random.fork_rng([device] * (device.type == "cuda")), device:
            torch.manual_seed(0)
            return random_module(config, dtype).to(device)
    with torch.device("meta"):
        empty = random_module(config, dtype)
    if isinstance(source, ShardedSource):
        tensors = {name: dequantized(source.read(name, shape, ())) for name, shape in source.shapes.items()}
    else:
        tensors = {name: tensor for file in saved.files for name, tensor in _read_file(file).items()}
    options = {"dtype": dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
    module, report = type(empty).from_pretrained(None, config=empty.config, state_dict=tensors, **options)
    if report["mismatched_keys"]:
        name, found, implied = min(report["mismatched_keys"])
        raise CheckpointError(f"weight {name} has shape {tuple(found)}, but the config implies {tuple(implied)}")
    if report["missing_keys"]:
        raise CheckpointError(f"the weights in {saved.folder} lack {min(report['missing_keys'])}")
    # A view is copied, so that the files can be unmapped. A tensor that was converted to `dtype` is not, because
    # malloc would keep the memory of the original, which `transformers` allocated on another thread.
    mapped = {tensor.untyped_storage().data_ptr() for tensor in tensors.values()}
    for tensor in (*module.parameters(), *module.buffers()):
        storage = tensor.untyped_storage()
        is_view = storage.data_ptr() in mapped or storage.nbytes() != tensor.nbytes
        tensor.data = tensor.data.to(device, copy=is_view).contiguous()
    return module


def _read_file(file: Path) -> dict[str, Tensor]:
    try:
        return load_file(file)
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"cannot read {file}: {error}") from error


class _WithoutCopies(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if function in (Tensor.contiguous, Tensor.clone) else function(*args, **kwargs or {})


def register_weights(module: Any, weights: WeightLoader) -> None:
    """Registers where each checkpoint tensor lives, for weight updates. `transformers` renames and fuses some."""
    registry, tensors = weights.registry, _weights_of(module)
    for name, views in _checkpoint_views(module, tensors).items():
        extractors = {saved: partial(_view_like, like) for saved, like in views.items()}
        for saved, extract in extractors.items():
            shard = extract(tensors[name])
            weights.register(ShardSpec(saved, tuple(shard.shape)), shard)
            registry.add_alias(_toggle_prefix(module, saved), saved)
        for alias in (name, _toggle_prefix(module, name)):
            registry.aliases[strip_model_prefix(alias)] = WeightAlias(tuple(tensors[name].shape), dict(extractors))
    others = {*module.state_dict(), *dict(module.named_buffers())} - tensors.keys()
    registry.ignored_patterns += [
        re.escape(strip_model_prefix(each)) for name in others for each in (name, _toggle_prefix(module, name))
    ]
    registry.ignored_patterns += [f".*(?:{pattern}).*" for pattern in module._keys_to_ignore_on_load_unexpected or ()]
    registry.buffers += module.buffers()


def _weights_of(module: Any) -> dict[str, Tensor]:
    """The floating-point weights by name. Of tied tensors, only the first is included."""
    named = module.state_dict(keep_vars=True).items()
    first = {id(tensor): name for name, tensor in reversed(named)}
    return {name: each.detach() for name, each in named if first[id(each)] == name and each.is_floating_point()}


def _checkpoint_views(module: Any, tensors: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """For each weight, the meta views that a checkpoint stores. A weight that is not saved as views maps to itself."""
    empty = {name: torch.empty(tensor.shape, device="meta") for name, tensor in tensors.items()}
    views: dict[int, dict[str, Tensor]] = defaultdict(dict)
    with _WithoutCopies():
        for saved, view in revert_weight_conversion(module, dict(empty)).items():
            views[id(view if view._base is None else view._base)][saved] = view
    return {
        name: views[id(whole)] if sum(map(torch.numel, views[id(whole)].values())) == whole.numel() else {name: whole}
        for name, whole in empty.items()
    }


def _view_like(like: Tensor, whole: Tensor) -> Tensor:
    whole = whole.contiguous()
    return whole.as_strided(like.shape, like.stride(), whole.storage_offset() + like.storage_offset())


def _toggle_prefix(module: Any, name: str) -> str:
    """The name that the weight has in a model with a head if this model has none, and the reverse."""
    prefix = f"{module.base_model_prefix}."
    return name.removeprefix(prefix) if name.startswith(prefix) else prefix + name
