"""Kernels run on the GPU if there is one, and else under Triton's interpreter, which has no bfloat16."""

import pytest
import torch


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
