"""Runs the GPU's executor, CUDA graphs and kernels on a CPU: Triton interprets the kernels, and a graph is a recording.

This shows what a replay would get wrong because a value was fixed at capture, or came from the host. It says nothing
about streams, cuDNN, or the kernels that need Hopper.
"""

import gc
import time
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock, patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

_SYNCHRONIZING_OPS = (
    "aten.item",
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "unique",
    "bincount",
    "equal",
    "lift_fresh",
)


class FakeCudaGraph(TorchDispatchMode):
    replays = 0

    def capture_begin(self, *_):
        from triton.runtime.interpreter import InterpretedFunction

        def launch(kernel, *arguments, run=InterpretedFunction.run, **options):
            self._launches.append(partial(run, kernel, *arguments, **options))
            with _disable_current_modes():
                self._launches[-1]()

        assert not gc.isenabled(), "the collector could free another graph, which CUDA forbids during a capture"
        self._launches, self._capturing = [], ExitStack()
        self._capturing.enter_context(patch.object(InterpretedFunction, "run", launch))
        self._capturing.enter_context(self)

    def capture_end(self):
        self._capturing.close()

    def replay(self):
        FakeCudaGraph.replays += 1
        for launch in self._launches:
            launch()

    def __torch_dispatch__(self, operation, _types, arguments=(), options=None):
        assert not any(name in str(operation) for name in _SYNCHRONIZING_OPS), f"a CUDA graph cannot hold {operation}"
        call = partial(operation, *arguments, **options or {})
        result = call()
        given = {each.untyped_storage().data_ptr() for each in _tensors((arguments, options))}
        new = [each.untyped_storage().data_ptr() not in given for each in _tensors(result)]

        def again():
            for kept, fresh, is_new in zip(_tensors(result), _tensors(call()), new, strict=True):
                if is_new:
                    kept.copy_(fresh)

        self._launches.append(again)
        return result


class SyncDetector(TorchDispatchMode):
    """Stands in for `torch.cuda.set_sync_debug_mode`."""

    def set(self, mode):
        self.__enter__() if mode == "error" else self.__exit__(None, None, None)

    def __torch_dispatch__(self, operation, _types, arguments=(), options=None):
        if any(name in str(operation) for name in _SYNCHRONIZING_OPS):
            raise RuntimeError(f"{operation} waits for the device")
        return operation(*arguments, **options or {})


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


@contextmanager
def as_on_a_gpu():
    """For engines that are loaded and run within. It is slow, so give them few sequences and small steps."""
    tiles_for_some_drafts = patch("kvrelay.engine.kernels.attention.verify.MIN_SAVED_KEYS", 300)
    if torch.cuda.is_available():
        with tiles_for_some_drafts:
            yield
        return
    from kvrelay.engine.kernels.ops import TRITON_OPS

    card, before = SimpleNamespace(multi_processor_count=2, major=8), FakeCudaGraph.replays
    with (
        _with_the_gpu_executor(),
        patch.multiple(torch.cuda, CUDAGraph=FakeCudaGraph, get_device_properties=lambda _: card),
        patch("torch.cuda.set_sync_debug_mode", SyncDetector().set),
        patch("kvrelay.engine.executor._LAUNCH_SECONDS", None),  # two threads cannot use the interpreter at once
        patch("kvrelay.engine.model_runner._ops", lambda _: TRITON_OPS),
        patch("kvrelay.engine.kernels.attention.decode.PROGRAMS", 4),
        patch("kvrelay.engine.kernels.attention.shared_prefix.PROGRAMS", 4),
        tiles_for_some_drafts,
    ):
        yield
    assert FakeCudaGraph.replays > before


def exact_fp8_casts():
    """Triton's interpreter drops the carry when it rounds to FP8. Within this context it rounds as a GPU does."""
    from triton.runtime import interpreter

    def convert(values, source, target, rounding, original=interpreter._convert_float):
        if not target.is_fp8():
            return original(values, source, target, rounding)
        return torch.from_numpy(values.copy()).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    return patch.object(interpreter, "_convert_float", convert)


@contextmanager
def without_streams():
    """The GPU's executor alone, with the CPU's layers and no CUDA graphs."""
    if torch.cuda.is_available():
        yield
        return
    with _with_the_gpu_executor(), patch("kvrelay.engine.executor.GpuExecutor._prepare"):
        yield


class _Event:
    """Work on a CPU is over once it has been launched."""

    def __init__(self, **_):
        self.synchronize = self.wait = self.query = lambda *_: True

    def record(self, stream=None):
        self._at = time.monotonic()

    def elapsed_time(self, end):
        return 1000 * (end._at - self._at)


@contextmanager
def _with_the_gpu_executor():
    from kvrelay.engine.executor import GpuExecutor

    idle = {name: Mock() for name in ("default_stream", "set_device", "synchronize", "graph_pool_handle")}
    idle |= {"Stream": type("Stream", (Mock,), {}), "Event": _Event}  # others' annotations need classes
    with (
        patch.multiple(torch.cuda, stream=nullcontext, **idle),
        patch("kvrelay.engine.executor.CpuExecutor", GpuExecutor),
    ):
        yield
