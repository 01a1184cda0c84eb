"""Makes a model with the code of `transformers`, and puts an attention of ours in the place of its own."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import MethodType
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from kvrelay.checkpoint.generic import GenericConfig, library_config
from kvrelay.checkpoint.saved import Saved
from kvrelay.engine.sharded import ShardedSource
from kvrelay.engine.weights import Weights
from kvrelay.protocol.errors import StartupError

Attend = Callable[..., Tensor]  # (query, key, value, mask, **options) -> [1, rows, heads, head_dim]

_CLASSES = {"tokens": "AutoModelForCausalLM", "classes": "AutoModelForSequenceClassification", "none": "AutoModel"}
_UNMASKED, _MASKED = "kvrelay", "kvrelay_masked"
_attend = ContextVar[Attend]("attend")


class UnfitError(Exception):
    """Says what about a model stands in the way."""


class MaskRule(NamedTuple):
    """Stands in for a mask, so that a model which would work on its mask fails."""

    visible: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # from sequence, head, query and key


for _name in (_UNMASKED, _MASKED):
    AttentionInterface.register(_name, lambda _layer, *inputs, **options: (_attend.get()(*inputs, **options), None))
AttentionMaskInterface.register(_MASKED, lambda mask_function, **_: MaskRule(mask_function))
transformers.logging.disable_progress_bar()


@contextmanager
def attending(module: Any, attend: Attend, *, masked: bool = False) -> Iterator[None]:
    """Outside of this, the model has its own eager attention."""
    module.config._attn_implementation, before = _MASKED if masked else _UNMASKED, _attend.set(attend)
    try:
        yield
    finally:
        module.config._attn_implementation = "eager"
        _attend.reset(before)


@contextmanager
def refusing(config: GenericConfig) -> Iterator[None]:
    """Whatever goes wrong in a stranger's code, the model cannot be served."""
    try:
        yield
    except (StartupError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, UnfitError) else f"its code fails with {error!r:.300}"
        raise StartupError(f"{config.model_type} cannot be served: {cause}") from error


def count_parameters(config: GenericConfig) -> int:
    with refusing(config), torch.device("meta"):
        return int(_random_module(config, torch.float32).num_parameters())


def load_module(config: GenericConfig, saved: Saved, weights: Weights) -> Any:
    """Without files, the weights are random, and the same each time."""
    dtype, device, source = weights.dtype, weights.device, weights.source
    if not saved.files:
        with torch.random.fork_rng([device] * (device.type == "cuda")), device:
            torch.manual_seed(0)
            return _random_module(config, dtype).to(device)
    with torch.device("meta"):
        empty = _random_module(config, dtype)
    if isinstance(source, ShardedSource):
        tensors = {name: source.read(name, shape, ())[0] for name, shape in source.shapes.items()}
    else:
        tensors = {name: tensor for file in saved.files for name, tensor in _read(file).items()}
    options = {"dtype": dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
    module, report = type(empty).from_pretrained(None, config=empty.config, state_dict=tensors, **options)
    if report["mismatched_keys"]:
        name, found, implied = min(report["mismatched_keys"])
        raise StartupError(f"weight {name} has shape {tuple(found)}, but the config implies {tuple(implied)}")
    if report["missing_keys"]:
        raise StartupError(f"the weights in {saved.folder} lack {min(report['missing_keys'])}")
    for tensor in (*module.parameters(), *module.buffers()):  # a copy, so that the files can be unmapped
        tensor.data = tensor.data.to(device, copy=True).contiguous()
    return module


def steady_rope(module: Any) -> None:
    """A rope's wrapper waits for the GPU to say how long the sequence is. Within our context, that changes nothing."""
    for part in module.modules():
        if hasattr(part, "rope_type"):
            part.forward = MethodType(inspect.unwrap(type(part).forward), part)


def _read(file: Path) -> dict[str, Tensor]:
    try:
        return load_file(file)
    except (SafetensorError, OSError) as error:
        raise StartupError(f"cannot read {file}: {error}") from error


def _random_module(config: GenericConfig, dtype: torch.dtype) -> Any:
    options = {"dtype": dtype, "attn_implementation": "eager", "trust_remote_code": False}
    module = getattr(transformers, _CLASSES[config.head]).from_config(library_config(config.source), **options)
    if not hasattr(inspect.getmodule(module), "ALL_ATTENTION_FUNCTIONS"):
        raise UnfitError("it does not use the attention interface of `transformers`")
    return module.eval()
