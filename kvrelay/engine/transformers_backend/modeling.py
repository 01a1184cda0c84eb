"""Builds a model from the code of `transformers`, and swaps kvrelay's attention in through its attention interface."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import MethodType
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from kvrelay.checkpoint.hf_config import TransformersBackendConfig, pretrained_config
from kvrelay.protocol.errors import OperatorError, StartupError

Attend = Callable[..., Tensor]  # (query, key, value, mask, **options) -> [1, rows, heads, head_dim]

_CLASSES = {"tokens": "AutoModelForCausalLM", "classes": "AutoModelForSequenceClassification", "none": "AutoModel"}
_UNMASKED, _MASKED = "kvrelay", "kvrelay_masked"
_attend = ContextVar[Attend]("attend")


class UnsupportedModelError(Exception):
    """The model cannot run on paged attention. The message says why."""


class MaskRule(NamedTuple):
    """A placeholder for the attention mask, so that a model which computes on its mask fails."""

    visible: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of (batch, head, query, key) indices


for _name in (_UNMASKED, _MASKED):
    AttentionInterface.register(_name, lambda _layer, *inputs, **options: (_attend.get()(*inputs, **options), None))
AttentionMaskInterface.register(_MASKED, lambda mask_function, **_: MaskRule(mask_function))
transformers.logging.disable_progress_bar()


@contextmanager
def use_attention(module: Any, attend: Attend, *, masked: bool = False) -> Iterator[None]:
    """Routes the model's attention calls to `attend`. Outside this context, the model uses its own eager attention."""
    module.config._attn_implementation, before = _MASKED if masked else _UNMASKED, _attend.set(attend)
    try:
        yield
    finally:
        module.config._attn_implementation = "eager"
        _attend.reset(before)


@contextmanager
def refuse_on_error(config: TransformersBackendConfig) -> Iterator[None]:
    """Turns any failure in the `transformers` code into a refusal to serve the model."""
    try:
        yield
    except (OperatorError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, UnsupportedModelError) else f"its code fails with {error!r:.300}"
        raise StartupError(f"{config.model_type} cannot be served: {cause}") from error


def count_parameters(config: TransformersBackendConfig) -> int:
    with refuse_on_error(config), torch.device("meta"):
        return int(random_module(config, torch.float32).num_parameters())


def make_rope_static(module: Any) -> None:
    """Removes the dynamic-RoPE wrapper, which synchronizes with the GPU to read the sequence length.

    Within the context length that is served, the wrapper changes nothing.
    """
    for part in module.modules():
        if hasattr(part, "rope_type"):
            part.forward = MethodType(inspect.unwrap(type(part).forward), part)


def random_module(config: TransformersBackendConfig, dtype: torch.dtype) -> Any:
    options = {"dtype": dtype, "attn_implementation": "eager", "trust_remote_code": False}
    module = getattr(transformers, _CLASSES[config.head]).from_config(pretrained_config(config.source), **options)
    if not hasattr(inspect.getmodule(module), "ALL_ATTENTION_FUNCTIONS"):
        raise UnsupportedModelError("it does not use the attention interface of `transformers`")
    return module.eval()
