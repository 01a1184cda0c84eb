import pytest
import torch

from kvrelay.engine.kernels.linear import few_rows


@pytest.mark.parametrize(("rows", "outputs"), [(1, 128), (16, 64), (5, 4096)])
def test_a_product_of_few_rows_equals_torch(rows, outputs, device, dtype, assert_close):
    if dtype == torch.float32:
        outputs = min(outputs, 128)  # the wider block fits into shared memory only in 16 bits
    x, weight = torch.randn(rows, 512, device=device, dtype=dtype), torch.randn(outputs, 512, device=device) / 20
    assert_close(few_rows(x, weight.to(dtype)), x.float() @ weight.to(dtype).float().T)
