"""Runs a model once without attention, to see what each of its layers asks for."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvrelay.checkpoint.generic import GenericConfig
from kvrelay.engine.generic.library import MaskRule, UnfitError, attending

_IGNORED_OPTIONS = "position_ids", "cache_position"  # tensors that every attention call is passed
_OPTION_DESCRIPTIONS = {"s_aux": "attention sinks", "position_bias": "a position bias"}


class Scoring(NamedTuple):
    scale: float
    softcap: float | None


def survey(body: Any, config: GenericConfig) -> list[Scoring]:
    """Runs the model with attention stubbed out, to learn each layer's parameters and refuse unsupported ones."""
    layers: list[Scoring] = []

    def record(query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Tensor:
        if len(layers) == config.num_hidden_layers:
            raise UnfitError(f"it attends more than once in each of its {len(layers)} layers")
        _check_heads(config, query, key, value)
        _check_mask(config, len(layers), attention_mask)
        for name, option in options.items():
            if isinstance(option, Tensor) and name not in _IGNORED_OPTIONS:
                raise UnfitError(f"its attention takes {_OPTION_DESCRIPTIONS.get(name, f'`{name}`')}")
        layers.append(Scoring(float(options.get("scaling") or config.head_dim**-0.5), options.get("softcap")))
        return torch.zeros_like(query).transpose(1, 2).contiguous()

    with attending(body, record, masked=True):
        tokens = torch.ones(1, 2, dtype=torch.long, device=body.device)
        states = body(input_ids=tokens, use_cache=False).last_hidden_state
    if len(layers) < config.num_hidden_layers:
        raise UnfitError(f"only {len(layers)} of its {config.num_hidden_layers} layers use the attention interface")
    if {states.shape[-1], body.get_input_embeddings()(tokens).shape[-1]} != {config.hidden_size}:
        raise UnfitError("its embeddings or its final states are not `hidden_size` wide")
    return layers


def _check_heads(config: GenericConfig, query: Tensor, key: Tensor, value: Tensor) -> None:
    found = [(each.shape[1], each.shape[3]) for each in (query, key, value)]
    implied = [(config.num_attention_heads, config.head_dim), *[(config.num_key_value_heads, config.head_dim)] * 2]
    if found != implied:
        raise UnfitError(
            f"its queries, keys and values have the heads and sizes {found}, and not {implied} as its "
            "`num_attention_heads`, `num_key_value_heads` and `head_dim` imply"
        )
    if config.head_dim % 2:
        raise UnfitError(f"its head size, {config.head_dim}, is odd")


def _check_mask(config: GenericConfig, layer: int, mask: Any) -> None:
    """Checks the mask over the whole context, as a few tokens would reveal neither a sliding window nor chunking."""
    if not isinstance(mask, MaskRule):
        raise UnfitError(f"layer {layer} has no causal mask, or one of its own making")
    context, zero = config.max_position_embeddings, torch.tensor(0)
    window = config.sliding_window if config.kind_of(layer) == "window" else None
    queries, keys = torch.tensor([[0], [context // 2], [context - 1]]), torch.arange(context)
    if (mask.visible(zero, zero, queries, keys) != (keys <= queries) & (keys > queries - (window or context))).any():
        seen = f"the last {window} tokens" if window else "the tokens up to the current one"
        raise UnfitError(f"layer {layer} does not see exactly {seen}, as its `sliding_window` and `layer_types` imply")
