"""The parts of a `transformers` model that can be told without running it: its body, projections and experts."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kvrelay.checkpoint.config import MAX_EXPERTS, Activation
from kvrelay.checkpoint.hf_config import is_wrapper_type
from kvrelay.engine.layers.linear import ACT_AND_MUL

_LAYER_NUMBER = re.compile(r"\.(\d+)\.")
# A router is never quantized, and experts outside the experts interface get only some of a step's rows.
_NOT_A_PROJECTION = re.compile(r"\.(gate|wg)$|router|\.experts\.")
_ALIGNMENT = 16  # of a GEMM's sizes, in FP8
_ROUNDING = 2e-5  # of a row's norm in float32. The exact GELU differs from its approximation by more.


def is_wrapper(module: Any) -> bool:
    """Whether the model is a multimodal wrapper around a text model."""
    return is_wrapper_type(module.config.model_type)


def body_of(module: Any) -> Any:
    """The text model without its head."""
    return (
        module.get_decoder().base_model
        if is_wrapper(module)
        else getattr(module.base_model, "decoder", module.base_model)
    )


def name_of(module: nn.Module, part: nn.Module) -> str:
    return str(next(name for name, each in module.named_modules() if each is part))


def layer_of(name: str) -> int | None:
    return int(found[1]) if (found := _LAYER_NUMBER.search(f".{name}")) else None


def text_modules(module: Any) -> dict[str, nn.Module]:
    """The modules that text passes through, by name. A wrapper's media encoders are left out."""
    if not is_wrapper(module):
        return dict(module.named_modules())
    roots = filter(None, (body_of(module), module.get_output_embeddings(), getattr(module, "score", None)))
    own = {each for root in roots for each in root.modules()}
    return {name: each for name, each in module.named_modules() if each in own}


def text_tensors(module: Any) -> Iterator[tuple[str, Tensor]]:
    """The floating-point tensors of the text model that a checkpoint has. A tied one comes under each of its names."""
    owners = text_modules(module)
    for name, tensor in module.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and name.rpartition(".")[0] in owners:
            yield name, tensor


def weights_of(module: Any) -> dict[str, Tensor]:
    """`text_tensors`, with only the first name of a tied one."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in text_tensors(module):
        first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())


def stays_in_float32(module: Any, name: str, dtype: torch.dtype) -> bool:
    patterns = [*(module._keep_in_fp32_modules_strict or ())]
    patterns += module._keep_in_fp32_modules or () if dtype == torch.float16 else ()
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)


def projections_of(module: Any) -> dict[str, nn.Linear]:
    """The linear layers that kvrelay's GEMMs can replace, and that are therefore sharded and quantized."""
    return {
        name: each
        for name, each in text_modules(module).items()
        if isinstance(each, nn.Linear)
        and type(each).forward is nn.Linear.forward
        and layer_of(name) is not None
        and not _NOT_A_PROJECTION.search(name)
        and not (each.in_features % _ALIGNMENT or each.out_features % _ALIGNMENT)
        and not stays_in_float32(module, f"{name}.weight", torch.bfloat16)
    }


def experts_of(module: Any) -> dict[str, Activation | None]:
    """The modules behind the experts interface, each with its activation, or None if the MoE kernels do not fit it."""
    return {name: _activation_of(each) for name, each in text_modules(module).items() if hasattr(each, "_apply_gate")}


def _activation_of(experts: Any) -> Activation | None:
    is_plain = {name for name, _ in experts.named_parameters()} == {"gate_up_proj", "down_proj"}
    if not is_plain or experts.is_transposed or getattr(experts, "has_post_expert_norm", False):
        return None
    if len(experts.gate_up_proj) > MAX_EXPERTS:
        return None
    gate_up = probe_values(4, experts.gate_up_proj.shape[1])
    return gated_activation(gate_up, experts._apply_gate(gate_up.clone()))


def probe_values(*shape: int) -> Tensor:
    """Random rows whose sizes range from 0.001 to 1000, so that an epsilon and a clamp both show."""
    rows = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").flatten(0, -2)
    sizes = torch.tensor([1, 1000, 0.001, 30], device="cpu").repeat(len(rows))[: len(rows), None]
    return (rows * sizes).view(shape)


def agrees(found: Tensor, expected: Tensor) -> bool:
    """Whether two tensors have the same values in each row of `expected`, but for rounding."""
    if found.numel() != expected.numel():
        return False
    return bool(((found.reshape(expected.shape) - expected).norm(dim=-1) <= _ROUNDING * expected.norm(dim=-1)).all())


def gated_activation(gate_up: Tensor, output: Tensor) -> Activation | None:
    """The activation with which `output` is act(gate) * up, if the kernels have it."""
    activations: tuple[Activation, ...] = "silu", "gelu"
    return next((each for each in activations if agrees(output, ACT_AND_MUL[each](gate_up))), None)


class ParameterCounts(NamedTuple):
    projections: int  # and experts: what is sharded and quantized
    others: int


def count_parameters(module: Any) -> ParameterCounts:
    owners = projections_of(module).keys() | {name for name, activation in experts_of(module).items() if activation}
    sizes = [(name.rpartition(".")[0] in owners, each.numel()) for name, each in weights_of(module).items()]
    projections = sum(size for is_projection, size in sizes if is_projection)
    return ParameterCounts(projections, sum(size for _, size in sizes) - projections)
