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

from kvrelay.checkpoint.hf_config import NEEDS_A_FAMILY, TransformersBackendConfig, is_wrapper_type, pretrained_config
from kvrelay.engine.transformers_backend.structure import ParameterCounts, body_of, count_parameters, text_modules
from kvrelay.protocol.errors import OperatorError, StartupError

Attend = Callable[..., Tensor]  # (layer, query, key, value, mask, **options) -> [1, rows, heads, head_dim]

_CLASSES = {"tokens": "AutoModelForCausalLM", "classes": "AutoModelForSequenceClassification", "none": "AutoModel"}
_UNMASKED, _MASKED = "kvrelay", "kvrelay_masked"
_attend = ContextVar[Attend]("attend")


class UnsupportedModelError(Exception):
    """The model cannot run on paged attention. The message says why."""


class MaskRule(NamedTuple):
    """A placeholder for the attention mask, so that a model which computes on its mask fails."""

    visible: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of (batch, head, query, key) indices


for _name in (_UNMASKED, _MASKED):
    AttentionInterface.register(_name, lambda *inputs, **options: (_attend.get()(*inputs, **options), None))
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
        raise StartupError(f"{config.model_type} cannot be served: {cause}; {NEEDS_A_FAMILY}") from error


def parameters_on_one_rank(config: TransformersBackendConfig) -> ParameterCounts:
    """`config` is the shape of one rank's shard."""
    with refuse_on_error(config):
        module = empty_module(config, torch.float32)
        projections, others = count_parameters(module)
        tp_size = module.config.get_text_config().num_attention_heads // config.num_attention_heads
    return ParameterCounts(projections // tp_size, others)


def make_rope_static(module: Any) -> None:
    """Removes the dynamic-RoPE wrapper, which synchronizes with the GPU to read the sequence length.

    Within the context length that is served, the wrapper changes nothing.
    """
    for part in module.modules():
        if hasattr(part, "rope_type"):
            part.forward = MethodType(inspect.unwrap(type(part).forward), part)


def empty_module(config: TransformersBackendConfig, dtype: torch.dtype, device: torch.device | None = None) -> Any:
    """The model, with its parameters on the meta device. Its buffers, such as RoPE's frequencies, are on `device`."""
    pretrained = pretrained_config(config.source)
    is_multimodal = config.head == "tokens" and is_wrapper_type(config.model_type)
    auto_class = getattr(transformers, "AutoModelForMultimodalLM" if is_multimodal else _CLASSES[config.head])
    with torch.device("meta"):
        module = auto_class.from_config(pretrained, dtype=dtype, attn_implementation="eager", trust_remote_code=False)
    if not hasattr(inspect.getmodule(body_of(module)), "ALL_ATTENTION_FUNCTIONS"):
        raise UnsupportedModelError("it does not use the attention interface of `transformers`")
    if device:
        _compute_buffers(module, device)
    return module.eval().requires_grad_(False)


def module_for_synthetic_weights(config: TransformersBackendConfig, device: torch.device) -> Any:
    """An `empty_module` in float32. Its experts run one at a time, as a grouped GEMM takes no overlapping rows."""
    module = empty_module(config, torch.float32, device)
    body_of(module).config._experts_implementation = "eager"
    return module


def _compute_buffers(module: Any, device: torch.device) -> None:
    """Runs the model's own initialization, as `from_pretrained` does. It costs nothing for meta parameters."""
    buffers = [(part, name) for part in text_modules(module).values() for name, _ in part.named_buffers(recurse=False)]
    for part, name in buffers:
        setattr(part, name, torch.zeros_like(getattr(part, name), device="cpu"))
    module.initialize_weights()
    for part, name in buffers:
        setattr(part, name, getattr(part, name).to(device))
