"""Any other decoder, through the code that `transformers` has for it. A step's rows go through it as one sequence."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.generic import GenericConfig
from kvrelay.engine.batch import Batch
from kvrelay.engine.generic.library import UnfitError, attending, load_module, refusing, steady_rope
from kvrelay.engine.generic.naming import note_places
from kvrelay.engine.generic.survey import Scoring, survey
from kvrelay.engine.generic.trials import Trials
from kvrelay.engine.layers.ops import TORCH_OPS, Ops
from kvrelay.engine.layers.parts import Parts
from kvrelay.engine.planner import Planner


class Generic:
    classes: Tensor
    _output_type: Callable[..., Any]  # of the body, which the head reads more fields of than the states

    def __init__(self, parts: Parts, module: Any, layers: list[Scoring], ops: Ops) -> None:
        self.config: ModelConfig = parts.config
        self.ops, self.ranks, self.can_be_captured = ops, parts.ranks, False
        self._module, self._body = module, _body_of(module)
        shapes = [parts.attention_shape(self.config.kind_of(n))._replace(**x._asdict()) for n, x in enumerate(layers)]
        attentions = {shape: ops.attention(shape, parts.sizes) for shape in dict.fromkeys(shapes)}
        self._attentions = [attentions[shape] for shape in shapes]
        self.planners: list[Planner] = list(attentions.values())

    def states(self, tokens: Tensor, batch: Batch, caches: list[Tensor], on_stored: Callable[[int], None]) -> Tensor:
        layers = enumerate(zip(self._attentions, caches, strict=True))

        def attend(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
            number, (attention, cache) = next(layers)
            qkv = torch.cat([each[0].transpose(0, 1) for each in (query, key, value)], dim=1)
            qkv = qkv.to(value.dtype).contiguous()  # some families rotate in float32, and leave it at that
            self.ops.rope_and_store(qkv, None, batch.positions, cache, attention.kv_rows, None)
            on_stored(number)
            return attention.attend(qkv, cache)[None]

        embedded = batch.with_embeds(self._body.get_input_embeddings()(tokens))
        with attending(self._body, attend):
            output = self._body(
                inputs_embeds=embedded[None], position_ids=batch.positions[None].long(), use_cache=False
            )
        states: Tensor = output.last_hidden_state[0]
        self._output_type = type(output)
        return states if batch.last_rows is None or batch.all_rows else states.index_select(0, batch.last_rows)

    def logits(self, states: Tensor) -> Tensor:
        """Heads scale and cap in ways of their own, so the whole model runs, with these states in its body's place."""
        self._body.forward = lambda *_, **__: self._output_type(last_hidden_state=states[None])
        try:
            logits: Tensor = self._module(inputs_embeds=states[None], use_cache=False).logits[0]
        finally:
            del self._body.forward
        return logits.to(states.dtype).contiguous()


@torch.no_grad()
def build(parts: Parts) -> Generic:
    config, sizes = parts.config, parts.sizes
    assert isinstance(config, GenericConfig)
    with refusing(config):
        module = load_module(config, parts.saved, parts.weights).requires_grad_(False)
        note_places(module, parts.weights)
        layers = survey(_body_of(module), config)
        trials = Trials(module if config.head == "tokens" else _body_of(module), sizes)
        steady_rope(module)
        trials.check_answers(Generic(parts, module, layers, TORCH_OPS))
        model = Generic(parts, module, layers, parts.ops)
        if config.head == "classes":
            model.classes = _classes(module)
        model.can_be_captured = parts.has_kernels and not trials.waits_for_the_gpu(model)
    return model


def _body_of(module: Any) -> Any:
    """All but the head."""
    return getattr(module.base_model, "decoder", module.base_model)


def _classes(module: Any) -> Tensor:
    if not isinstance(score := getattr(module, "score", None), torch.nn.Linear) or score.bias is not None:
        raise UnfitError("its classification head is not one plain product")
    return score.weight
