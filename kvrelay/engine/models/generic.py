"""The Transformers backend: any other decoder, run by its `transformers` code with kvrelay's paged attention.

A step's rows pass through the model as one sequence; only attention knows where each span begins.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.hf_config import TransformersBackendConfig
from kvrelay.engine.batch import ForwardBatch, MetadataBuilder
from kvrelay.engine.layers.attention import PLAIN_QKV
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.ops import TORCH_OPS, Ops
from kvrelay.engine.transformers_backend.loader import load_module, register_weights
from kvrelay.engine.transformers_backend.modeling import (
    UnsupportedModelError,
    make_rope_static,
    refuse_on_error,
    use_attention,
)
from kvrelay.engine.transformers_backend.self_check import ScoreParams, SelfCheck, probe_layers


class TransformersModel:
    classifier_weight: Tensor
    _output_type: Callable[..., Any]  # of the body's output, of which the head reads more than the hidden states

    def __init__(self, factory: LayerFactory, module: Any, layers: list[ScoreParams], ops: Ops) -> None:
        self.config: ModelConfig = factory.config
        self.ops, self.tp_group, self.supports_cuda_graph = ops, factory.tp_group, False
        self._module, self._body = module, _body_of(module)
        shapes = [factory.attention_shape(self.config.kind_of(n))._replace(**x._asdict()) for n, x in enumerate(layers)]
        attentions = {shape: ops.attention(shape, factory.sizes) for shape in dict.fromkeys(shapes)}
        self._attentions = [attentions[shape] for shape in shapes]
        self.metadata_builders: list[MetadataBuilder] = list(attentions.values())

    def forward(
        self, tokens: Tensor, batch: ForwardBatch, caches: list[Tensor], on_stored: Callable[[int], None]
    ) -> Tensor:
        layers = enumerate(zip(self._attentions, caches, strict=True))

        def attend(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
            number, (attention, cache) = next(layers)
            qkv = torch.cat([each[0].transpose(0, 1) for each in (query, key, value)], dim=1)
            qkv = qkv.to(value.dtype).contiguous()  # some families apply RoPE in float32, and do not cast back
            self.ops.rope_and_store(qkv, None, batch.positions, cache, attention.slot_mapping, None, None, PLAIN_QKV)
            on_stored(number)
            return attention.attend(qkv, cache)[None]

        embedded = batch.apply_input_embeds(self._body.get_input_embeddings()(tokens))
        with use_attention(self._body, attend):
            output = self._body(
                inputs_embeds=embedded[None], position_ids=batch.positions[None].long(), use_cache=False
            )
        hidden_states: Tensor = output.last_hidden_state[0]
        self._output_type = type(output)
        if batch.last_rows is None or batch.all_rows:
            return hidden_states
        return hidden_states.index_select(0, batch.last_rows)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Runs the whole model with its body stubbed out, because each family scales and caps logits in its own way."""
        self._body.forward = lambda *_, **__: self._output_type(last_hidden_state=hidden_states[None])
        try:
            logits: Tensor = self._module(inputs_embeds=hidden_states[None], use_cache=False).logits[0]
        finally:
            del self._body.forward
        return logits.to(hidden_states.dtype).contiguous()


@torch.no_grad()
def build(factory: LayerFactory) -> TransformersModel:
    config, sizes = factory.config, factory.sizes
    assert isinstance(config, TransformersBackendConfig)
    with refuse_on_error(config):
        module = load_module(config, factory.checkpoint, factory.weights).requires_grad_(False)
        register_weights(module, factory.weights)
        layers = probe_layers(_body_of(module), config)
        self_check = SelfCheck(module if config.head == "tokens" else _body_of(module), sizes)
        make_rope_static(module)
        self_check.check_outputs(TransformersModel(factory, module, layers, TORCH_OPS))
        model = TransformersModel(factory, module, layers, factory.ops)
        if config.head == "classes":
            model.classifier_weight = _classifier_weight(module)
        model.supports_cuda_graph = factory.has_kernels and not self_check.synchronizes(model)
    return model


def _body_of(module: Any) -> Any:
    """The model without its head."""
    return getattr(module.base_model, "decoder", module.base_model)


def _classifier_weight(module: Any) -> Tensor:
    if not isinstance(score := getattr(module, "score", None), torch.nn.Linear) or score.bias is not None:
        raise UnsupportedModelError("its classification head is not a single linear layer without a bias")
    return score.weight
