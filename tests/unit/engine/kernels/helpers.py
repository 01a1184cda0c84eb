"""Helpers of the kernel tests."""

import pkgutil
from contextlib import ExitStack, contextmanager
from importlib import import_module
from unittest.mock import patch

import pytest
import torch

from kvrelay.engine import kernels
from kvrelay.engine.kernels import pdl
from kvrelay.engine.kernels.gemm import GATE_INTERLEAVE

LONG_ON_A_CPU = () if torch.cuda.is_available() else pytest.mark.long  # the interpreter is slow


def interleaved(gate_then_up):
    """Interleaves the gate and up halves of a weight, its scales or its bias, as the kernels expect."""
    return gate_then_up.reshape(2, -1, GATE_INTERLEAVE.value, *gate_then_up.shape[1:]).transpose(0, 1).flatten(0, 2)


def assert_near(actual, expected, tolerance=0.008):
    """Allows a few roundings to 16 bits. Tensor cores accumulate FP8 with about that precision."""
    assert actual.shape == expected.shape
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance


@contextmanager
def as_generation(major):
    """Makes the kernels choose the code that they would on a GPU with this major compute capability."""
    with ExitStack() as stack:
        for found in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}."):
            if hasattr(module := import_module(found.name), "compute_capability_major"):
                stack.enter_context(patch.object(module, "compute_capability_major", lambda _: major))
        pdl.pdl_options.cache_clear()
        stack.callback(pdl.pdl_options.cache_clear)
        yield
