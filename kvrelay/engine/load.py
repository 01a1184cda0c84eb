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
    """All that outlasts a pool and a runner."""

    model: Model
    draft: Model | None
    encoding: Encoding | None
    resident: Resident  # the draft's is `resident.draft`


def load_models(saved: Saved, draft: Saved | None, sizes: Sizes, ranks: TensorGroup) -> Models:
    places, of_draft = Places(ranks.shard.rank), Places()
    with enough_memory(sizes.device):
        model = load_model(saved, sizes, ranks, places)
        drafter = load_model(draft, replace(sizes, adapters=None), TensorGroup(), of_draft) if draft else None
        encoding = load_encoding(saved, sizes, ranks, places)
    drafts = Resident(draft.config, of_draft, sizes) if draft else None
    return Models(model, drafter, encoding, Resident(saved.config, places, sizes, drafts))


def load_model(saved: Saved, sizes: Sizes, ranks: TensorGroup, places: Places | None = None) -> Model:
    build = import_module(f"kvrelay.engine.models.{saved.config.code}").build
    kind = AdaptedParts if sizes.adapters else Parts
    places = places or Places(ranks.shard.rank)
    with open_weights(saved, sizes, places, saved.config.sharded(ranks.shard).parameters) as weights:
        model: Model = build(kind(saved, weights, _ops(sizes.device), ranks, sizes))
    torch.cuda.empty_cache()  # what the fused matrices were built from
    return model


@contextmanager
def enough_memory(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise StartupError(f"too little memory on {device}: lower --kv-tokens or --step-tokens") from error


# Triton is slow to import, so only a node with a GPU does it.


def _ops(device: torch.device) -> Ops:
    if device.type == "cpu":
        return TORCH_OPS
    from kvrelay.engine.kernels.ops import TRITON_OPS

    return TRITON_OPS


def make_runner(work: DeviceWork) -> Runner:
    if work.sizes.device.type == "cpu":
        return CpuRunner(work)
    from kvrelay.engine.gpu.runner import GpuRunner

    return GpuRunner(work)
