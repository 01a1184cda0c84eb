"""Puts a rank's engine together: its shard of the model, its KV pool and the runner for its device."""

from dataclasses import replace
from importlib import import_module
from typing import NamedTuple

import torch

from kvrelay.checkpoint.saved import Saved
from kvrelay.engine.device_work import DeviceWork
from kvrelay.engine.kv_memory import Allocate, KvMemory
from kvrelay.engine.layers.ops import TORCH_OPS, Ops
from kvrelay.engine.layers.parallel import TensorGroup
from kvrelay.engine.layers.parts import Parts
from kvrelay.engine.lora.parts import AdaptedParts
from kvrelay.engine.media.encoding import load_encoding
from kvrelay.engine.models import Model
from kvrelay.engine.runner import CpuRunner, Runner
from kvrelay.engine.sizing import Sizes
from kvrelay.engine.weights import open_weights
from kvrelay.protocol.errors import StartupError


class Engine(NamedTuple):
    model: Model
    memory: KvMemory
    runner: Runner


def load_engine(saved: Saved, draft: Saved | None, sizes: Sizes, ranks: TensorGroup, allocate: Allocate) -> Engine:
    try:
        model = load_model(saved, sizes, ranks)
        drafter = load_model(draft, replace(sizes, adapters=None), TensorGroup()) if draft else None
        encoding = load_encoding(saved, sizes, ranks)
        memory = KvMemory.allocate(saved.config, ranks.shard, sizes, allocate, draft.config if draft else None)
        return Engine(model, memory, make_runner(DeviceWork(model, drafter, memory, sizes, encoding)))
    except torch.OutOfMemoryError as error:
        raise StartupError(f"too little memory on {sizes.device}: lower --kv-tokens or --step-tokens") from error


def load_model(saved: Saved, sizes: Sizes, ranks: TensorGroup) -> Model:
    build = import_module(f"kvrelay.engine.models.{saved.config.code}").build
    kind = AdaptedParts if sizes.adapters else Parts
    with open_weights(saved.files, saved.config.sharded(ranks.shard), sizes) as weights:
        model: Model = build(kind(saved, weights, _ops(sizes.device), ranks, sizes))
    torch.cuda.empty_cache()  # what the fused matrices were built from
    return model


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
