"""The Transformers backend: any other decoder, run by its `transformers` code on kvrelay's attention and GEMMs.

A step's rows pass through the model as one sequence; only attention knows where each span begins.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.hf_config import TransformersBackendConfig
from kvrelay.engine.batch import ForwardBatch
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.ops import TORCH_OPS
from kvrelay.engine.transformers_backend.attention import LayerAttention, PagedAttention
from kvrelay.engine.transformers_backend.loader import CheckpointWeights
from kvrelay.engine.transformers_backend.modeling import (
    UnsupportedModelError,
    empty_module,
    make_rope_static,
    module_for_synthetic_weights,
    refuse_on_error,
    use_attention,
)
from kvrelay.engine.transformers_backend.plan import Plan, Trace
from kvrelay.engine.transformers_backend.rewrite import Rewriter, Weights, set_tensors
from kvrelay.engine.transformers_backend.self_check import SelfCheck, probe_layers
from kvrelay.engine.transformers_backend.structure import body_of, experts_of, is_wrapper
from kvrelay.engine.transformers_backend.synthetic import SyntheticWeights
from kvrelay.protocol.errors import StartupError

log = logging.getLogger(__name__)


class TransformersModel:
    classifier_weight: Tensor

    def __init__(
        self, factory: LayerFactory, module: Any, weights: Weights, plan: Plan, layers: list[LayerAttention]
    ) -> None:
        """Gives the empty `module` its weights, and rewrites it as `plan` says."""
        self.config: ModelConfig = factory.config
        self.ops, self.tp_group, self.supports_cuda_graph = factory.ops, factory.tp_group, False
        self._module, self._body, self._attention = module, body_of(module), PagedAttention(factory, layers)
        Rewriter(module, plan, weights, factory, self._attention).rewrite()
        make_rope_static(module)
        self.metadata_builders = list(factory.metadata_builders.values())

    def forward(
        self, tokens: Tensor, batch: ForwardBatch, caches: list[Tensor], on_stored: Callable[[int], None]
    ) -> Tensor:
        embedded = batch.apply_input_embeds(self._body.get_input_embeddings()(tokens))
        with self._attention.in_step(batch, caches, on_stored), use_attention(self._body, self._attention):
            output = self._body(
                inputs_embeds=embedded[None], position_ids=batch.positions[None].long(), use_cache=False
            )
        hidden_states: Tensor = output.last_hidden_state[0]
        if batch.last_rows is None or batch.all_rows:
            return hidden_states
        return hidden_states.index_select(0, batch.last_rows)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Runs the whole model with its body stubbed out, because each family scales and caps logits in its own way."""
        body = self._module.base_model if is_wrapper(self._module) else self._body
        body.forward = lambda *_, **__: _BodyOutput(hidden_states[None])
        try:
            logits: Tensor = self._module(inputs_embeds=hidden_states[None], use_cache=False).logits[0]
        finally:
            del body.forward
        return logits.to(hidden_states.dtype).contiguous()


class _BodyOutput:
    """The output of any family's body: hidden states, and None for whatever else its head passes on."""

    def __init__(self, last_hidden_state: Tensor) -> None:
        self.last_hidden_state = last_hidden_state

    def __getitem__(self, index: int) -> Tensor:
        return [self.last_hidden_state][index]

    def __getattr__(self, name: str) -> None:
        return None


@torch.no_grad()
def build(factory: LayerFactory) -> TransformersModel:
    config, sizes = factory.config, factory.sizes
    assert isinstance(config, TransformersBackendConfig)
    with refuse_on_error(config):
        original = module_for_synthetic_weights(config, sizes.device)
        set_tensors(original, SyntheticWeights(original, factory).tensor)
        layers = probe_layers(body_of(original), config, trace := Trace(original), sizes.max_model_len)
        for heads in {layer.heads for layer in layers}:  # refuses those that the ranks cannot split
            replace(config, num_attention_heads=heads).sharded(factory.tp_group.shard)
        plan = trace.plan()
        _check_settings(factory, original, plan)
        self_check = SelfCheck(original if config.head == "tokens" else body_of(original), config.vocab_size, sizes)
        plan = _fastest_exact_plan(factory, config, plan, layers, self_check)

        module = empty_module(config, sizes.precision.dtype, sizes.device)
        model = TransformersModel(factory, module, CheckpointWeights(module, plan, factory), plan, layers)
        if config.head == "classes":
            model.classifier_weight = _classifier_weight(module)
        can_capture = factory.has_kernels and factory.tp_group.supports_cuda_graph
        model.supports_cuda_graph = can_capture and not self_check.synchronizes(model)
    return model


def _fastest_exact_plan(
    factory: LayerFactory,
    config: TransformersBackendConfig,
    traced: Plan,
    layers: list[LayerAttention],
    self_check: SelfCheck,
) -> Plan:
    """The first alternative with which the model passes the self-check. The last one's failure refuses the model."""

    def check(plan: Plan) -> Plan:
        module = module_for_synthetic_weights(config, factory.sizes.device)
        in_torch = LayerFactory(factory.checkpoint, factory.weights, TORCH_OPS, factory.groups, factory.sizes)
        self_check.check_outputs(TransformersModel(in_torch, module, SyntheticWeights(module, factory), plan, layers))
        return plan

    *faster, last = traced.alternatives(factory.tp_group.shard.tp_size)
    for plan in faster:
        try:
            return check(plan)
        except torch.OutOfMemoryError:
            raise
        except (UnsupportedModelError, RuntimeError, ValueError, TypeError, AttributeError) as error:
            log.info("%s is tried with fewer fused layers, after: %.200r", config.model_type, error)
    return check(last)


def _check_settings(factory: LayerFactory, module: Any, plan: Plan) -> None:
    """Refuses the settings that would not reach the bulk of the model's weights."""
    sizes = factory.sizes
    wanted = {"--tp 1": factory.tp_group.shard.tp_size > 1, "--quantization none": sizes.precision.quantization}
    if own_experts := experts_of(module).keys() - plan.experts.keys():
        cause = f"the MoE kernels do not fit {min(own_experts)}"
    elif not plan.projections:
        cause = "its layers have no plain `torch.nn.Linear` whose sizes are multiples of 16"
    else:
        return
    if remedies := [flag for flag, is_wanted in wanted.items() if is_wanted]:
        raise StartupError(f"{factory.config.model_type} runs only with {' and '.join(remedies)}: {cause}")
    if sizes.adapters and not plan.projections:
        raise StartupError(f"{factory.config.model_type} runs only without --lora and --max-loras: {cause}")


def _classifier_weight(module: Any) -> Tensor:
    if not isinstance(score := getattr(module, "score", None), torch.nn.Linear) or score.bias is not None:
        raise UnsupportedModelError("its classification head is not a single linear layer without a bias")
    return score.weight
