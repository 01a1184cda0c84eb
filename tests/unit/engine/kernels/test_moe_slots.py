"""The kernels of an expert-parallel rank, beside plain torch."""

import numpy as np
import pytest
import torch

from kvrelay.checkpoint.config import MoEConfig
from kvrelay.engine.expert_parallel.dispatch import NO_SLOT, SumBuffer, Tokens
from kvrelay.engine.expert_parallel.placement import routes
from kvrelay.engine.kernels.moe_routing import route_to_slots
from kvrelay.engine.kernels.moe_slots import TritonLocalExperts, sum_slots
from kvrelay.engine.layers.fused_weight import FusedWeight
from kvrelay.engine.layers.moe import SWIGLU, ExpertWeights, MoEGate, route_rows, torch_experts
from kvrelay.engine.quantization import dequantized, quantize
from tests.support.fake_cuda import exact_fp8_casts
from tests.support.group_weights import random_weight


def test_rows_take_an_experts_copies_in_turn_and_padding_takes_none(device):
    shape, placement = MoEConfig(layers=(0,), count=4, per_token=2, width=32), np.array([[0, 1, 2], [2, 3, 0]])
    router, x = MoEGate(torch.randn(4, 64, device=device), None), torch.randn(7, 64, device=device) / 8
    table, counts = torch.tensor(routes(placement, 0), device=device).int(), torch.zeros(2, 4, device=device).long()
    slots, weights = route_to_slots(shape, x, router, table.new_tensor([5]), None, table, counts)
    ids, expected, _ = route_rows(shape, router, x[:5], None)
    assert slots.tolist() == [table[own, row].tolist() for row, own in enumerate(ids)] + [[NO_SLOT] * 2] * 2
    torch.testing.assert_close(weights[:5], expected)
    tokens = ids.flatten().bincount(minlength=4)
    assert counts.equal(torch.stack([tokens, tokens > 0]))


def assert_local_experts_equal_torch(device, dtype, rows, sizes, convert, tolerance):
    """The rank has slots 2 and 3 of 64. Nearly all rows choose slot 3, so its programs have to loop."""
    (width, hidden), whole = sizes, MoEConfig(layers=(0,), count=64, per_token=3, width=sizes[0])
    shapes = [sizes, sizes, sizes[::-1]]
    matrices = [
        [convert((torch.randn(*each, device=device) / each[1] ** 0.5).to(dtype)) for each in shapes] for _ in range(2)
    ]

    def experts(change):
        changed = [[*map(change, each)] for each in matrices]
        return [ExpertWeights(FusedWeight(gate_up), FusedWeight([down])) for *gate_up, down in changed]

    local = MoEConfig(layers=(0,), count=2, per_token=2, width=width)
    ours = TritonLocalExperts(whole, local, experts(lambda each: each), hidden, 2, SWIGLU, device)
    slots = torch.tensor(
        [[1, 3, 4], [3, 40, 2], [3, NO_SLOT, 0], [9, 3, 7], [NO_SLOT] * 3] * (rows // 5), device=device
    )
    x, weights = torch.randn(rows, hidden, device=device).to(dtype), torch.rand(rows, 3, device=device)
    is_here = (slots == 2) | (slots == 3)
    plain = torch_experts(experts(lambda each: dequantized(each).float()), lambda _: None, SWIGLU)
    [expected] = plain(x.float(), (slots - 2).clamp(0, 1), weights * is_here)
    x[4::5] = torch.nan  # padding may hold anything
    sums = ours.compute(Tokens(ours.prepare(x), slots.int(), weights)).float()
    assert not sums[4::5].any()
    assert ((sums - expected).norm(dim=1) / expected.norm(dim=1))[is_here.any(1)].max() < tolerance


def test_a_rank_computes_only_its_slots_however_many_rows_choose_them(device):
    assert_local_experts_equal_torch(device, torch.float32, 50, (32, 64), lambda each: each, 1e-5)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter sees the padding
def test_the_same_in_fp8(device):
    with exact_fp8_casts():
        assert_local_experts_equal_torch(device, torch.float32, 50, (32, 64), quantize, 0.15)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1000, 2000, 4000])
def test_the_same_in_block_fp8_for_all_tokens_of_many_ranks(rows, device):
    def block_fp8(like):
        return random_weight("block-fp8", *like.shape, device, like.dtype)

    assert_local_experts_equal_torch(device, torch.bfloat16, rows, (256, 512), block_fp8, 0.1)


def test_the_sum_buffer_keeps_nothing_of_earlier_layers_and_its_zeros_are_not_written_again(device):
    buffer = SumBuffer(torch.full((6, 40), torch.nan, device=device), torch.zeros(6, dtype=torch.bool, device=device))
    for rows in (4, 6, 2, 7, 6, 6):  # one step is too large for it
        outputs, slots = torch.randn(2, rows, 40, device=device), torch.randint(6, (rows, 2), device=device).int()
        slots[0] = NO_SLOT
        expected = (outputs * ((slots == 2) | (slots == 3)).T[:, :, None]).sum(0)
        torch.testing.assert_close(sum_slots(outputs, slots, range(2, 4), buffer), expected)
    buffer.rows[0] = 1
    assert sum_slots(outputs, slots, range(2, 4), buffer)[0].all()
