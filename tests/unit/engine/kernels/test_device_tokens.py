"""The kernels on the tokens that stay on the device equal their torch operations, within one block and over several."""

import pytest
import torch

from kvrelay.engine.kernels.ops import TRITON_OPS
from kvrelay.engine.layers.ops import TORCH_OPS
from kvrelay.scheduler.step import ACCEPTED_BASE, NO_TOKEN

pytestmark = pytest.mark.parametrize("rows", [2, 300])


def random_ints(low, high, *shape, device):
    return torch.randint(low, high, shape, dtype=torch.int32, device=device)


def test_placeholders_are_replaced_and_all_tokens_are_clamped(rows, device):
    tokens, pending = random_ints(-50, 50, rows, device=device), random_ints(NO_TOKEN, 9, 50, device=device)
    assert TRITON_OPS.read_tokens(tokens, pending, 7).equal(TORCH_OPS.read_tokens(tokens, pending, 7))


@pytest.mark.parametrize("most", [1, 7])
def test_draft_tokens_are_accepted_up_to_the_first_that_fails(rows, most, device):
    inputs, ours = (random_ints(0, 2, size, device=device) for size in (rows, 2 * ACCEPTED_BASE))
    rules, expected = random_ints(0, 8, rows, device=device).clamp_(max=2), ours.clone()
    TRITON_OPS.keep_accepted(inputs, rules, ours, most)
    TORCH_OPS.keep_accepted(inputs, rules, expected, most)
    assert ours.equal(expected)


def test_patches_take_the_value_for_the_accepted_count(rows, device):
    accepted, ours = random_ints(0, 4, 9, device=device), random_ints(0, 9, 1 + 7 * rows, device=device)
    patches = ours[1 + rows :].view(rows, 6)
    patches[:, 0] = torch.randperm(rows)
    expected = ours.clone()
    TORCH_OPS.apply_patches(accepted, expected, patches)
    TRITON_OPS.apply_patches(accepted, ours, patches)
    assert ours.equal(expected)
