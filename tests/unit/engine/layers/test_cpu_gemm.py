import pytest
import torch

from kvrelay.engine.layers.cpu_gemm import prepack


@pytest.mark.parametrize("saved", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("size", [1e-7, 0.1, 1e5])
def test_a_prepacked_gemm_is_as_exact_as_float32_whatever_the_weight_holds(saved, size):
    x, weight = torch.randn(5, 200), size * torch.randn(70, 200)
    weight, bias = weight.to(saved).nan_to_num().float(), size * torch.randn(70)
    exact = x.double() @ weight.double().T + bias
    assert (prepack(weight, bias).gemm(x) - exact).norm() < 1e-6 * exact.norm()
