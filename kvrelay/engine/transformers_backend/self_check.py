"""Checks at startup that a `transformers` model runs exactly on paged attention, and whether a CUDA graph can hold it.

`probe_layers` looks at what each layer asks of attention. `SelfCheck` then compares outputs on a few tokens.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from kvrelay.checkpoint.hf_config import TransformersBackendConfig
from kvrelay.engine.batch import ForwardBatch, HostBatch, MetadataPacker
from kvrelay.engine.models import Model
from kvrelay.engine.sizing import EngineSizes
from kvrelay.engine.transformers_backend.modeling import MaskRule, UnsupportedModelError, use_attention
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.step import Span

_IGNORED_OPTIONS = "position_ids", "cache_position"  # tensors that every attention call is passed
_OPTION_DESCRIPTIONS = {"s_aux": "attention sinks", "position_bias": "a position bias"}


_LENGTH = 8
_TOLERANCE = 2e-3  # of a row's norm


# Steps of (sequence, start, end). They expose a model that mixes tokens outside attention or takes positions from rows.
_STEPS = [(0, 0, 5), (1, 0, 3)], [(1, 3, 4), (0, 5, _LENGTH)], [(1, 4, _LENGTH)]


class ScoreParams(NamedTuple):
    scale: float
    softcap: float | None


def probe_layers(body: Any, config: TransformersBackendConfig) -> list[ScoreParams]:
    """Runs the model with attention stubbed out, to learn each layer's parameters and refuse unsupported ones."""
    layers: list[ScoreParams] = []

    def record(query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Tensor:
        if len(layers) == config.num_hidden_layers:
            raise UnsupportedModelError(f"it attends more than once in each of its {len(layers)} layers")
        _check_heads(config, query, key, value)
        _check_mask(config, len(layers), attention_mask)
        for name, option in options.items():
            if isinstance(option, Tensor) and name not in _IGNORED_OPTIONS:
                raise UnsupportedModelError(f"its attention takes {_OPTION_DESCRIPTIONS.get(name, f'`{name}`')}")
        layers.append(ScoreParams(float(options.get("scaling") or config.head_dim**-0.5), options.get("softcap")))
        return torch.zeros_like(query).transpose(1, 2).contiguous()

    with use_attention(body, record, masked=True):
        tokens = torch.ones(1, 2, dtype=torch.long, device=body.device)
        states = body(input_ids=tokens, use_cache=False).last_hidden_state
    if len(layers) < config.num_hidden_layers:
        raise UnsupportedModelError(
            f"only {len(layers)} of its {config.num_hidden_layers} layers use the attention interface"
        )
    if {states.shape[-1], body.get_input_embeddings()(tokens).shape[-1]} != {config.hidden_size}:
        raise UnsupportedModelError("its embeddings or its final states are not `hidden_size` wide")
    return layers


def _check_heads(config: TransformersBackendConfig, query: Tensor, key: Tensor, value: Tensor) -> None:
    found = [(each.shape[1], each.shape[3]) for each in (query, key, value)]
    implied = [(config.num_attention_heads, config.head_dim), *[(config.num_key_value_heads, config.head_dim)] * 2]
    if found != implied:
        raise UnsupportedModelError(
            f"its queries, keys and values have the heads and sizes {found}, and not {implied} as its "
            "`num_attention_heads`, `num_key_value_heads` and `head_dim` imply"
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
    def __init__(self, module: Any, sizes: EngineSizes) -> None:
        """Records the reference outputs: each sequence whole and alone, with the model's own attention."""
        self._sizes, self._pages = sizes, -(-_LENGTH // sizes.page_size)
        tokens = np.random.default_rng(0).integers(module.config.vocab_size, size=(2, 1, _LENGTH))
        self._tokens, self._expected = tokens[:, 0].tolist(), []
        with _InFloat32():
            for ids in torch.tensor(tokens, device=sizes.device):
                self._expected.append(module(input_ids=ids, use_cache=False)[0][0])

    def check_outputs(self, model: Model) -> None:
        caches = self._caches(model, torch.float32)
        for step in _STEPS:
            batch = self._make_batch(model, step)
            with _InFloat32():
                actual = _outputs(model, batch, caches)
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
        config, device = model.config, self._sizes.device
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


class _InFloat32(TorchFunctionMode):
    """Runs all ops in float32, as 16-bit rounding would hide a fault. Each weight is upcast only while it is used."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*tree_map(_upcast, args), **tree_map(_upcast, kwargs or {}))


def _upcast(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16):
        return value.float()
    return torch.float32 if value is torch.float16 or value is torch.bfloat16 else value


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
