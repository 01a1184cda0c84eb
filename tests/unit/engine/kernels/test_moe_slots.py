"""The kernels of an expert-parallel rank, beside plain torch."""

import numpy as np
import pytest
import torch

from kvrelay.checkpoint.config import MoEConfig
from kvrelay.engine.expert_parallel.dispatch import NO_SLOT, Tokens
from kvrelay.engine.expert_parallel.placement import routes
from kvrelay.engine.kernels.moe_routing import route_to_slots
from kvrelay.engine.kernels.moe_slots import SlotBuffers, TritonLocalExperts, queue_slots, sum_slots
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
    buffers = SlotBuffers.allocate(local, 3, rows + 3, torch.empty(0, hidden, dtype=dtype, device=device))
    ours = TritonLocalExperts(whole, local, experts(lambda each: each), 2, SWIGLU, buffers)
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


def test_the_buffers_keep_nothing_of_earlier_layers_and_their_zeros_are_not_written_again(device):
    local = MoEConfig(layers=(0,), count=3, per_token=3, width=32)
    whole = SlotBuffers.allocate(local, 3, 11, torch.empty(0, 40, device=device))
    whole.outputs.fill_(torch.nan)

    def run(slots):
        """Each expert's output is the row's top-k weight for it."""
        buffers, weights = whole.for_rows(len(slots)), torch.rand(slots.shape, device=device)
        queues, terms = queue_slots(slots, weights, 2, buffers.lengths)
        entries = torch.cat([queue[:length] for queue, length in zip(queues.entries, queues.lengths, strict=True)])
        buffers.outputs[entries % 3, entries // 3] = queues.topk_weights.flatten()[entries, None]
        return sum_slots(buffers, terms), (weights * ((slots >= 2) & (slots < 5))).sum(1, keepdim=True).expand(-1, 40)

    for rows in (4, 11, 2, 9, 11, 11):
        slots = torch.rand(rows, 9, device=device).topk(3).indices.int()
        slots[0], slots[1] = NO_SLOT, slots.new_tensor([4, 2, 3])
        torch.testing.assert_close(*run(slots))
    whole.outputs[0] = 1
    assert run(slots)[0][0].all()
