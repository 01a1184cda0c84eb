"""Checks at startup that a `transformers` model runs exactly once rewritten, and whether a CUDA graph can hold it.

`probe_layers` looks at what each layer asks of attention. `SelfCheck` then compares outputs on a few tokens. Both run
on synthetic weights in float32, where neither quantization nor rounding can hide a fault.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvrelay.checkpoint.hf_config import TransformersBackendConfig
from kvrelay.engine.batch import ForwardBatch, HostBatch, MetadataPacker
from kvrelay.engine.models import Model
from kvrelay.engine.sizing import EngineSizes
from kvrelay.engine.transformers_backend.attention import LayerAttention
from kvrelay.engine.transformers_backend.modeling import MaskRule, UnsupportedModelError, use_attention
from kvrelay.engine.transformers_backend.plan import TRACED_ROWS, Trace
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.step import Span

_KNOWN_OPTIONS = "position_ids", "cache_position", "s_aux"  # every call is passed the first two; the last is the sinks
_OPTION_DESCRIPTIONS = {"position_bias": "a position bias"}

_LENGTH = 8
_TOLERANCE = 2e-3  # of a row's norm


# Steps of (sequence, start, end). They expose a model that mixes tokens outside attention or takes positions from rows.
_STEPS = [(0, 0, 5), (1, 0, 3)], [(1, 3, 4), (0, 5, _LENGTH)], [(1, 4, _LENGTH)]


def probe_layers(body: Any, config: TransformersBackendConfig, trace: Trace, context: int) -> list[LayerAttention]:
    """Traces the model with attention stubbed out, to learn each layer's parameters and refuse unsupported ones.

    The tokens are the last of the `context`, where a model that scales its queries by position does so the most.
    """
    layers: list[LayerAttention] = []

    def record(layer: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Tensor:
        if len(layers) == config.num_hidden_layers:
            raise UnsupportedModelError(f"it attends more than once in each of its {len(layers)} layers")
        _check_heads(config, query, key, value)
        _check_mask(config, len(layers), attention_mask)
        for name, option in options.items():
            if isinstance(option, Tensor) and name not in _KNOWN_OPTIONS:
                raise UnsupportedModelError(f"its attention takes {_OPTION_DESCRIPTIONS.get(name, f'`{name}`')}")
        scale = float(options.get("scaling") or config.head_dim**-0.5)
        layers.append(LayerAttention(query.shape[1], scale, options.get("softcap"), options.get("s_aux") is not None))
        return trace.attend(layer, query, key, value, layers[-1].has_sinks)

    positions = torch.arange(TRACED_ROWS, device=body.get_input_embeddings().weight.device)[None]
    tokens, positions = positions + 1, positions + max(0, context - TRACED_ROWS)
    with use_attention(body, record, masked=True), trace.recording():
        states = body(input_ids=tokens, position_ids=positions, use_cache=False).last_hidden_state
    if len(layers) < config.num_hidden_layers:
        raise UnsupportedModelError(
            f"only {len(layers)} of its {config.num_hidden_layers} layers use the attention interface"
        )
    if {states.shape[-1], body.get_input_embeddings()(tokens).shape[-1]} != {config.hidden_size}:
        raise UnsupportedModelError("its embeddings or its final states are not `hidden_size` wide")
    return layers


def _check_heads(config: TransformersBackendConfig, query: Tensor, key: Tensor, value: Tensor) -> None:
    """The cache has been sized from the config. A layer may have its own number of query heads, and narrower values."""
    found = [(each.shape[1], each.shape[3]) for each in (query, key, value)]
    (heads, query_dim), keys, (value_heads, value_dim) = found
    kv_heads, head_dim = implied = config.num_key_value_heads, config.head_dim
    if heads % kv_heads or keys != implied or (value_heads, query_dim) != implied or value_dim > head_dim:
        raise UnsupportedModelError(
            f"its queries, keys and values have the heads and sizes {found}, but its `num_key_value_heads` and "
            f"`head_dim` are {kv_heads} and {head_dim}"
        )
    if config.head_dim % 2:
        raise UnsupportedModelError(f"its head size, {config.head_dim}, is odd")


def _check_mask(config: TransformersBackendConfig, layer: int, mask: Any) -> None:
    """Checks the mask over the whole context, as a few tokens would reveal neither a sliding window nor chunking."""
    if not isinstance(mask, MaskRule):
        raise UnsupportedModelError(f"layer {layer} has no causal mask, or one of its own making")
    context, zero = config.max_position_embeddings, torch.tensor(0)
    window = config.sliding_window if config.kind_of(layer) == "window" else None
    queries, keys = torch.tensor([[0], [context // 2], [context - 1]]), torch.arange(context)
    visible = mask.visible(zero, zero, queries, keys)
    if (visible & (keys > queries)).any():
        raise UnsupportedModelError(f"layer {layer} attends to later tokens, as an encoder does; only decoders run")
    if (visible != (keys <= queries) & (keys > queries - (window or context))).any():
        seen = f"the last {window} tokens" if window else "the tokens up to the current one"
        raise UnsupportedModelError(
            f"layer {layer} does not see exactly {seen}, as its `sliding_window` and `layer_types` imply"
        )


class SelfCheck:
    def __init__(self, module: Any, vocab_size: int, sizes: EngineSizes) -> None:
        """Records the reference outputs: each sequence whole and alone, with the model's own layers and attention."""
        self._sizes, self._pages = sizes, -(-_LENGTH // sizes.page_size)
        tokens = np.random.default_rng(0).integers(vocab_size // 2, size=(2, 1, _LENGTH))  # media tokens come last
        self._tokens = tokens[:, 0].tolist()
        self._expected = [
            module(input_ids=ids, use_cache=False)[0][0] for ids in torch.tensor(tokens, device=sizes.device)
        ]

    def check_outputs(self, model: Model) -> None:
        """Under tensor parallelism all ranks take part, and all come to the same verdict."""
        caches = self._caches(model, torch.float32)
        for step in _STEPS:
            actual = _outputs(model, self._make_batch(model, step), caches)
            expected = torch.cat([self._expected[n][start:end] for n, start, end in step])
            error = ((actual - expected).norm(dim=1) / (expected - expected.mean(1, keepdim=True)).norm(dim=1)).max()
            if not error <= _TOLERANCE:
                raise UnsupportedModelError(
                    f"on paged attention its outputs are {error:.1%} off, so it has recurrent layers, or treats "
                    "positions or scores in a way of its own"
                )

    def synchronizes(self, model: Model) -> bool:
        """Whether a forward pass synchronizes with the GPU. Finding out in a graph capture would break the process."""
        caches, batch = self._caches(model, self._sizes.precision.dtype), self._make_batch(model, _STEPS[0])
        _outputs(model, batch, caches)  # warm up: on the first run, compilers and libraries do synchronize
        try:
            with _forbid_synchronization():
                _outputs(model, batch, caches)
        except RuntimeError:
            return True
        return False

    def _caches(self, model: Model, dtype: torch.dtype) -> list[Tensor]:
        config, device = model.config.sharded(model.tp_group.shard), self._sizes.device
        rows = 2 * self._pages * max(self._sizes.page_layout(shape).page_rows for shape in config.caches.values())
        shape = config.num_hidden_layers, config.num_key_value_heads, rows, 2, config.head_dim
        return list(torch.zeros(shape, dtype=dtype, device=device))

    def _make_batch(self, model: Model, step: list[tuple[int, int, int]]) -> ForwardBatch:
        pages = np.arange(2 * self._pages, dtype=np.int32).reshape(2, -1)
        spans = [
            Span(
                self._tokens[n][start:end],
                start,
                pages[n],
                SamplingParams(1),
                window_pages=(pages[n],) * len(self._sizes.state_groups),
            )
            for n, start, end in step
        ]
        packer = MetadataPacker(model.metadata_builders, self._sizes.device)
        staged = packer.stage(HostBatch(spans, self._sizes.page_size))
        batch = packer.upload(staged.layout, staged)
        batch.all_rows = True
        return batch


def _outputs(model: Model, batch: ForwardBatch, caches: list[Tensor]) -> Tensor:
    states = model.forward(batch.tokens, batch, caches, lambda _: None)
    return model.compute_logits(states) if model.config.head == "tokens" else states


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
