"""Decides which modules of a `transformers` model kvrelay's layers replace, by watching one forward pass.

A module is recognized by what it computes, and not by its class. In the traced pass, each projection returns random
values, so that the path from one projection to the next can be compared with a known formula.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import permutations
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from kvrelay.checkpoint.config import Activation
from kvrelay.engine.layers.factory import MAX_PROJECTIONS
from kvrelay.engine.layers.norm import rms_norm
from kvrelay.engine.layers.rope import apply_rope
from kvrelay.engine.transformers_backend.structure import (
    agrees,
    body_of,
    experts_of,
    gated_activation,
    name_of,
    probe_values,
    projections_of,
    text_modules,
)

TRACED_ROWS = 4

# How a projection is sharded: by its outputs, by its inputs, or by its outputs with an all-gather after it.
Style = Literal["column", "row", "gathered"]
_STYLES: dict[str, Style] = {"colwise": "column", "rowwise": "row", "rowwise_split_input": "row"}


class Norm(NamedTuple):
    eps: float
    zero_centered: bool  # it multiplies by 1 + weight


class GatedMLP(NamedTuple):
    gate: str
    up: str
    down: str
    activation: Activation


class AttentionBlock(NamedTuple):
    """Plain attention: Q, K and V projections, optionally a norm of each head and RoPE, and an output projection."""

    qkv: tuple[str, ...]
    output: str
    norms: tuple[str, ...]  # of queries and of keys, or none
    rotates: bool  # whole heads, by halves


class Experts(NamedTuple):
    activation: Activation
    per_token: int


class Plan(NamedTuple):
    """What is replaced, by module name. The empty plan leaves a model as it is."""

    attention_blocks: dict[str, AttentionBlock] = {}
    mlps: dict[str, GatedMLP] = {}
    experts: dict[str, Experts] = {}
    norms: dict[str, Norm] = {}
    groups: tuple[tuple[str, ...], ...] = ()  # the projections outside those blocks; each group shares one GEMM
    styles: dict[str, Style] = {}  # of those projections; "gathered" by default
    adaptable: frozenset[str] = frozenset()  # the projections whose rows are those of the step

    @property
    def projections(self) -> list[str]:
        blocks = [(*block.qkv, block.output) for block in self.attention_blocks.values()]
        mlps = [(mlp.gate, mlp.up, mlp.down) for mlp in self.mlps.values()]
        return [name for each in (*blocks, *mlps, *self.groups) for name in each]

    def alternatives(self, tp_size: int) -> Iterator["Plan"]:
        """This plan, and then slower ones that assume less about the model's code."""
        yield self
        if tp_size > 1 and self.styles:
            yield self._replace(styles={})  # for code that reshapes by the number of heads in its config
        yield Plan(experts=self.experts, groups=tuple((name,) for name in self.projections), adaptable=self.adaptable)


class _Call(NamedTuple):
    inputs: tuple[Any, ...]  # the positional ones, with `hidden_states` first even if it was passed by name
    options: dict[str, Any]
    output: Any


class Trace:
    """What each module was given and returned in one pass, in the order in which the modules returned."""

    def __init__(self, module: Any) -> None:
        self._module, self._modules, self._projections = module, text_modules(module), projections_of(module)
        self._calls: dict[str, _Call] = {}
        self._attended: dict[nn.Module, tuple[Tensor, ...]] = {}  # plain attention's Q, K, V and result

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, each in self._modules.items():
                stack.enter_context(each.register_forward_hook(partial(self._record, name), with_kwargs=True))
            yield

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, has_sinks: bool) -> Tensor:
        """Stands in for attention."""
        query, key, value = (each[0].transpose(0, 1).clone() for each in (query, key, value))
        result = self._random_like(value.new_empty(len(query), query.shape[1] * value.shape[2]))
        if not has_sinks and value.shape == key.shape:
            self._attended[layer] = query, key, value, result
        return result.view(1, *query.shape[:2], -1).clone()

    def _record(self, name: str, _: nn.Module, args: tuple[Any, ...], options: dict[str, Any], output: Any) -> Any:
        """What is kept of a projection's output is a copy, as the model may change it in place."""
        inputs = (options["hidden_states"], *args) if "hidden_states" in options else args
        output = self._random_like(output) if name in self._projections else output
        self._calls[name] = _Call(inputs, options, output)
        return output.clone() if isinstance(output, Tensor) else None

    def _random_like(self, x: Tensor) -> Tensor:
        return probe_values(*x.shape).roll(len(self._calls), -1).to(x.device)

    def plan(self) -> Plan:
        called = [name for name in self._calls if name in self._projections]
        children = defaultdict[str, list[str]](list)
        for name in called:
            children[name.rpartition(".")[0]].append(name)
        norms = {name: norm for name in self._calls if (norm := self._norm(name))}
        blocks = {name: block for name, own in children.items() if (block := self._attention_block(name, own, norms))}
        mlps = {name: mlp for name, own in children.items() if (mlp := self._gated_mlp(name, own))}
        rest = [name for parent, own in children.items() if parent not in blocks | mlps for name in own]
        styles = {name: style for name in rest if (style := self._style(name))}
        experts = {
            name: Experts(activation, self._routing(name).shape[-1])
            for name, activation in experts_of(self._module).items()
            if activation and name in self._calls
        }
        adaptable = frozenset(name for name in called if self._input(name).shape[:-1].numel() == TRACED_ROWS)
        return Plan(blocks, mlps, experts, norms, self._groups(rest, styles), styles, adaptable)

    def _input(self, name: str) -> Tensor:
        first: Tensor = self._calls[name].inputs[0]
        return first

    def _routing(self, name: str) -> Tensor:
        call = self._calls[name]
        topk_ids: Tensor = call.options["top_k_index"] if "top_k_index" in call.options else call.inputs[1]
        return topk_ids

    def _style(self, name: str) -> Style | None:
        """The style in the model's own tensor-parallel plan, which names modules from its body."""
        body = body_of(self._module)
        within = name.removeprefix(f"{name_of(self._module, body)}.")
        own_plan = getattr(body.config, "base_model_tp_plan", None) or {}
        return _STYLES.get(own_plan.get(re.sub(r"\.\d+\.", ".*.", within), ""))

    def _groups(self, names: list[str], styles: dict[str, Style]) -> tuple[tuple[str, ...], ...]:
        """Groups the projections of one module that take the very same input."""
        groups = defaultdict[object, list[str]](list)
        for name in names:
            alike = name.rpartition(".")[0], id(self._input(name)), styles.get(name), self._has_bias(name)
            groups[name if styles.get(name) == "row" else alike].append(name)
        size = MAX_PROJECTIONS
        return tuple(tuple(each[at : at + size]) for each in groups.values() for at in range(0, len(each), size))

    def _has_bias(self, name: str) -> bool:
        return self._projections[name].bias is not None

    def _norm(self, name: str) -> Norm | None:
        module, call = self._modules[name], self._calls[name]
        eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
        if not isinstance(eps, float) or len(call.inputs) != 1 or call.options or [*module.state_dict()] != ["weight"]:
            return None
        weight = module.get_parameter("weight")
        if weight.shape != self._input(name).shape[-1:]:
            return None
        x = probe_values(*self._input(name).shape).to(weight.device)
        output = module(x.clone())
        if not isinstance(output, Tensor) or output.shape != x.shape:
            return None
        return next((Norm(eps, bool(n)) for n in (0, 1) if agrees(output, rms_norm(x, weight + n, eps))), None)

    def _spans(self, name: str, firsts: list[str], last: str, output: Any) -> bool:
        """Whether a module's input goes straight to the projections `firsts`, and its output is that of `last`."""
        return (
            len({self._has_bias(each) for each in firsts}) == 1
            and bool(self._calls[name].inputs)
            and all(self._input(each) is self._input(name) for each in firsts)
            and isinstance(output, Tensor)
            and output.equal(self._calls[last].output)
        )

    def _gated_mlp(self, name: str, projections: list[str]) -> GatedMLP | None:
        *firsts, down = projections
        if len(firsts) != 2 or name not in self._calls or not self._spans(name, firsts, down, self._calls[name].output):
            return None
        for gate, up in permutations(firsts):
            outputs = [self._calls[each].output for each in (gate, up)]
            if outputs[0].shape == outputs[1].shape and (
                activation := gated_activation(torch.cat(outputs, dim=-1), self._input(down))
            ):
                return GatedMLP(gate, up, down, activation)
        return None

    def _attention_block(self, name: str, projections: list[str], norms: dict[str, Norm]) -> AttentionBlock | None:
        *qkv, last = projections
        if len(qkv) != 3 or self._modules[name] not in self._attended or name not in self._calls:
            return None
        call, (*given, result) = self._calls[name], self._attended[self._modules[name]]
        own_norms = tuple(each for each in norms if each.startswith(f"{name}."))
        outputs = [self._calls[each].output for each in qkv]
        if not (
            isinstance(call.output, tuple)
            and len(call.output) == 2
            and self._spans(name, qkv, last, call.output[0])
            and agrees(self._input(last), result)
            and [each.numel() for each in outputs] == [each.numel() for each in given]
            and agrees(outputs[2], given[2])
            and (not own_norms or (len(own_norms) == 2 and norms[own_norms[0]] == norms[own_norms[1]]))
        ):
            return None
        heads = [output.reshape(like.shape).clone() for output, like in zip(outputs[:2], given, strict=False)]
        for each, norm in zip(heads, own_norms, strict=False):
            if self._input(norm).shape[-1] != each.shape[-1]:
                return None
            each.copy_(self._modules[norm](each))
        if all(map(agrees, heads, given)):
            return AttentionBlock(tuple(qkv), last, own_norms, rotates=False)
        match call.options.get("position_embeddings"):
            case (Tensor() as cos, Tensor() as sin) if cos.shape == (1, TRACED_ROWS, heads[0].shape[-1]):
                for each in heads:
                    apply_rope(each, cos_sin_rows(cos, sin))
                if all(map(agrees, heads, given)):
                    return AttentionBlock(tuple(qkv), last, own_norms, rotates=True)
        return None


def cos_sin_rows(cos: Tensor, sin: Tensor) -> Tensor:
    """A model's `position_embeddings`, whose two halves are equal, as the rows of a cos-sin cache."""
    return torch.stack([each[0, :, : each.shape[-1] // 2] for each in (cos, sin)], dim=1).float()
