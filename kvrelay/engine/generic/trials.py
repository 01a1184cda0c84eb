"""Tries a model on a few tokens, to see whether it answers as it does by itself, and whether a graph can hold it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from kvrelay.engine.batch import Batch, Layout
from kvrelay.engine.generic.library import UnfitError
from kvrelay.engine.models import Model
from kvrelay.engine.sizing import Sizes
from kvrelay.engine.staging import Staging
from kvrelay.protocol.messages import Sampling
from kvrelay.scheduler.step import Span

_LENGTH = 8
# Steps of (sequence, start, end). They expose a model that mixes tokens outside attention or takes positions from rows.
_STEPS = [(0, 0, 5), (1, 0, 3)], [(1, 3, 4), (0, 5, _LENGTH)], [(1, 4, _LENGTH)]
_TOLERANCE = 2e-3  # of a row's norm


class InFloat32(TorchFunctionMode):
    """Runs all ops in float32, as 16-bit rounding would hide a fault. Each weight is upcast only while it is used."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*tree_map(_upcast, args), **tree_map(_upcast, kwargs or {}))


def _upcast(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16):
        return value.float()
    return torch.float32 if value is torch.float16 or value is torch.bfloat16 else value


class Trials:
    def __init__(self, module: Any, sizes: Sizes) -> None:
        """Records the reference outputs: each sequence whole and alone, with the model's own attention."""
        self._sizes, self._pages = sizes, -(-_LENGTH // sizes.page_size)
        tokens = np.random.default_rng(0).integers(module.config.vocab_size, size=(2, 1, _LENGTH))
        self._tokens, self._expected = tokens[:, 0].tolist(), []
        with InFloat32():
            for ids in torch.tensor(tokens, device=sizes.device):
                self._expected.append(module(input_ids=ids, use_cache=False)[0][0])

    def check_answers(self, model: Model) -> None:
        caches = self._caches(model, torch.float32)
        for step in _STEPS:
            batch = self._make_batch(model, step)
            with InFloat32():
                actual = _outputs(model, batch, caches)
            expected = torch.cat([self._expected[n][start:end] for n, start, end in step])
            error = ((actual - expected).norm(dim=1) / (expected - expected.mean(1, keepdim=True)).norm(dim=1)).max()
            if not error <= _TOLERANCE:
                raise UnfitError(
                    f"on paged attention its outputs are {error:.1%} off, so it has recurrent layers, or treats "
                    "positions or scores in a way of its own"
                )

    def waits_for_the_gpu(self, model: Model) -> bool:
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
        rows = 2 * self._pages * max(self._sizes.place(shape).page_rows for shape in config.caches.values())
        shape = config.num_hidden_layers, config.num_key_value_heads, rows, 2, config.head_dim
        return list(torch.zeros(shape, dtype=dtype, device=device))

    def _make_batch(self, model: Model, step: list[tuple[int, int, int]]) -> Batch:
        pages = np.arange(2 * self._pages, dtype=np.int32).reshape(2, -1)
        plan = [Span(self._tokens[n][start:end], start, pages[n], Sampling(1), tail=pages[n]) for n, start, end in step]
        staging = Staging(model.planners, self._sizes.device)
        staged = staging.stage(Layout(plan, self._sizes.page_size))
        batch = staging.send(staged.shape, staged)
        batch.all_rows = True
        return batch


def _outputs(model: Model, batch: Batch, caches: list[Tensor]) -> Tensor:
    states = model.states(batch.tokens, batch, caches, lambda _: None)
    return model.logits(states) if model.config.head == "tokens" else states


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
