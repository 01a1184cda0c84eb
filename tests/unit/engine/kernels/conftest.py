"""Kernels run on the GPU if there is one, and else under Triton's interpreter, which has no bfloat16."""

from contextlib import nullcontext
from functools import partialmethod
from unittest.mock import patch

import pytest
import torch
import triton

from kvrelay.engine.kernels import pdl
from tests.unit.engine.kernels.helpers import as_generation


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(params=["float32", "float16", pytest.param("bfloat16", marks=pytest.mark.gpu)])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture
def assert_close(dtype):
    """Compares with a float32 reference, allowing a few roundings to `dtype`."""
    tolerance = max(2e-5, 2 * torch.finfo(dtype).eps)
    return lambda actual, expected: torch.testing.assert_close(actual.float(), expected, rtol=tolerance, atol=tolerance)


@pytest.fixture
def card(request, device, monkeypatch):
    """With a parameter such as "sm80", the kernels take that card's paths, and a GPU runs code compiled as for it."""
    if not (architecture := getattr(request, "param", None)):
        yield
        return
    if device.type == "cuda":
        if torch.cuda.get_device_capability() < divmod(int(architecture[2:]), 10):
            pytest.skip(f"needs {architecture} or later")
        monkeypatch.setattr(triton.JITFunction, "run", partialmethod(triton.JITFunction.run, arch=architecture))
    no_pdl = patch.object(pdl, "compute_capability_major", lambda _: 0)  # the interpreter has none
    with as_generation(int(architecture[2:-1])), no_pdl if device.type == "cpu" else nullcontext():
        yield
