"""Puts a rank's engine together: its shard of the models, and the runner for its device."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from typing import NamedTuple

import torch

from kvrelay.checkpoint.saved import Saved
from kvrelay.engine.device_work import DeviceWork
from kvrelay.engine.layers.ops import TORCH_OPS, Ops
from kvrelay.engine.layers.parallel import TensorGroup
from kvrelay.engine.layers.parts import Parts
from kvrelay.engine.lora.parts import AdaptedParts
from kvrelay.engine.media.encoding import Encoding, load_encoding
from kvrelay.engine.models import Model
from kvrelay.engine.places import Places
from kvrelay.engine.resident import Resident
from kvrelay.engine.runner import CpuRunner, Runner
from kvrelay.engine.sizing import Sizes
from kvrelay.engine.weights import open_weights
from kvrelay.protocol.errors import StartupError


class Models(NamedTuple):
    """A rank's models. They outlive the KV memory and the executor, which are rebuilt when memory is released."""

    model: Model
    draft: Model | None
    encoding: Encoding | None
    resident: Resident  # those of the draft model are in `weights.draft`


def load_models(checkpoint: Saved, draft: Saved | None, sizes: Sizes, ranks: TensorGroup) -> Models:
    registry, draft_registry = Places(ranks.shard.rank), Places()
    with enough_memory(sizes.device):
        model = load_model(checkpoint, sizes, ranks, registry)
        draft_model = load_model(draft, replace(sizes, adapters=None), TensorGroup(), draft_registry) if draft else None
        encoding = load_encoding(checkpoint, sizes, ranks, registry)
    draft_weights = Resident(draft.config, draft_registry, sizes) if draft else None
    return Models(model, draft_model, encoding, Resident(checkpoint.config, registry, sizes, draft_weights))


def load_model(checkpoint: Saved, sizes: Sizes, ranks: TensorGroup, registry: Places | None = None) -> Model:
    """Builds this rank's shard of a model, with the code in `engine/models` that its config names."""
    build = import_module(f"kvrelay.engine.models.{checkpoint.config.code}").build
    factory = AdaptedParts if sizes.adapters else Parts
    registry = registry or Places(ranks.shard.rank)
    with open_weights(checkpoint, sizes, registry, checkpoint.config.sharded(ranks.shard).parameters) as loader:
        model: Model = build(factory(checkpoint, loader, _ops(sizes.device), ranks, sizes))
    torch.cuda.empty_cache()  # frees the tensors that the fused weights were built from
    return model


@contextmanager
def enough_memory(device: torch.device) -> Iterator[None]:
    """Turns running out of device memory into an error that names the flags to lower."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise StartupError(f"too little memory on {device}: lower --kv-tokens or --step-tokens") from error


def _ops(device: torch.device) -> Ops:
    """Triton is slow to import, so only a node with a GPU imports the kernels."""
    if device.type == "cpu":
        return TORCH_OPS
    from kvrelay.engine.kernels.ops import TRITON_OPS

    return TRITON_OPS


def make_runner(runner: DeviceWork) -> Runner:
    """Triton is slow to import, so only a node with a GPU imports the GPU's executor."""
    if runner.sizes.device.type == "cpu":
        return CpuRunner(runner)
    from kvrelay.engine.gpu.runner import GpuRunner

    return GpuRunner(runner)
