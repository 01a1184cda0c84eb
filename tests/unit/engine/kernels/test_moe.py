import pytest
import torch

from kvrelay.checkpoint.config import ExpertGroups, MoEConfig
from kvrelay.engine.devices import HOPPER
from kvrelay.engine.kernels import moe_gemm
from kvrelay.engine.kernels.moe_routing import queue_tokens, route_tokens
from kvrelay.engine.kernels.moe_tiles import gather_tiles
from kvrelay.engine.layers import moe as plain
from kvrelay.engine.layers.fused_weight import FusedWeight
from kvrelay.engine.layers.moe import ExpertLoadCounter
from kvrelay.engine.quantization import FP8, Fp8Tensor, dequantized, quantize
from kvrelay.protocol.errors import StartupError
from tests.support.fake_cuda import exact_fp8_casts
from tests.support.group_weights import FORMATS, exact, random_weight
from tests.unit.engine.kernels.helpers import LONG_ON_A_CPU


def experts(count, per_token, width, **more):
    return MoEConfig(layers=(0,), count=count, per_token=per_token, width=width, **more)


CLAMPED = plain.ClampedSwiGLU(alpha=1.702, limit=1.5)
V3 = {"scoring": "sigmoid", "biased": True, "scale": 2.5}
SHAPES = {
    "plain": experts(6, 2, 40),
    "deepseek-v2": experts(15, 4, 32, groups=ExpertGroups(5, 2, 1), normalized=False, scale=16.0, shared_width=64),
    "deepseek-v3": experts(12, 3, 32, groups=ExpertGroups(3, 2, 2), shared_width=32, **V3),
    "groups-fill-the-lanes": experts(16, 3, 32, groups=ExpertGroups(4, 2, 2), **V3),
}
PUBLISHED = {  # with the hidden size
    "qwen3-30b-a3b": (experts(128, 8, 768), 2048),
    "deepseek-v2-lite": (experts(64, 6, 1408, normalized=False, shared_width=2816), 2048),
    "deepseek-v3-on-8-ranks": (experts(256, 8, 256, groups=ExpertGroups(8, 4, 2), shared_width=256, **V3), 7168),
}


def experts_of(matrices):
    return [plain.ExpertWeights(FusedWeight(gate_up), FusedWeight([down])) for *gate_up, down in matrices]


def row_fp8_twin(matrix):
    """Row FP8, which also quantizes its input. A block-FP8 matrix must have one group a row."""
    return Fp8Tensor(matrix.values.view(FP8), matrix.scales.flatten(), torch.float32)


class Layer:
    """The kernels, beside plain torch in float32."""

    def __init__(
        self,
        shape,
        hidden,
        device,
        dtype,
        fp8=False,
        weight_format=None,
        activation="silu",
        shared_gate=False,
        limit=None,
    ):
        def draw(outputs, inputs):
            return (torch.randn(outputs, inputs, device=device) / inputs**0.5).to(dtype)

        torch.manual_seed(0)
        bias = torch.randn(shape.count, device=device) / 5 - 0.6 if shape.biased else None  # some scores are negative
        self.router, sizes = plain.MoEGate(draw(shape.count + shared_gate, hidden), bias), (shape.width, hidden)
        options, gate_up = plain.ExpertOptions(activation, limit=limit), [sizes] * (1 if activation == "relu2" else 2)
        if activation == CLAMPED:
            self.router = self.router._replace(logit_bias=draw(shape.count, 1)[:, 0])
            biases = (draw(shape.count, size) * size**0.5 for size in (2 * shape.width, hidden))
            options, gate_up = plain.ExpertOptions(activation, *biases), [(2 * shape.width, hidden)]
        elif activation == "gelu":
            self.router = self.router._replace(expert_scales=draw(shape.count, 1)[:, 0])
        drawn = [[draw(*each) for each in (*gate_up, sizes[::-1])] for _ in range(shape.count + shape.shared_experts)]
        weights = [list(map(quantize, each)) if fp8 else each for each in drawn]
        if weight_format:
            weights = [[random_weight(weight_format, *m.shape, device, dtype) for m in each] for each in drawn]
        wide = [list(map(row_fp8_twin if fp8 else exact, each)) for each in weights]
        self.load_counter, self.plain_load_counter = ExpertLoadCounter(shape, device), ExpertLoadCounter(shape, device)
        self.ours = moe_gemm.triton_moe(shape, self.router, experts_of(weights), self.load_counter, 0, options)
        self.plain = plain.torch_moe(shape, self.router, experts_of(wide), self.plain_load_counter, 0, options)
        self.draw = lambda rows: draw(rows, hidden) * hidden**0.5

    def run(self, x, padding=0, **routing):
        self.load_counter.real_rows = torch.tensor([len(x)], dtype=torch.int32, device=x.device)
        return self.ours(torch.cat([x, x.new_full((padding, x.shape[1]), torch.nan)]), None, **routing)[:, : len(x)]

    def errors(self, x, padding=0, **routing):
        ours, expected = self.run(x, padding, **routing).float().sum(0), self.plain(x.float(), None, **routing)[0]
        return (ours - expected).norm(dim=1) / expected.norm(dim=1)


@pytest.mark.parametrize(
    ("name", "rows", "hidden", "dtype"),
    [
        ("plain", 1, 512, "float32"),
        ("plain", 40, 96, "float16"),
        ("deepseek-v2", 9, 96, "float32"),
        ("deepseek-v3", 20, 96, "float32"),
        pytest.param("deepseek-v3", 300, 256, "float16", marks=pytest.mark.long),
    ],
    indirect=["dtype"],
)
def test_the_kernels_equal_torch_and_leave_padding_out(name, rows, hidden, device, dtype):
    layer = Layer(SHAPES[name], hidden, device, dtype)
    assert layer.errors(layer.draw(rows), padding=3).max() < (1e-5 if dtype == torch.float32 else 0.002)
    assert layer.load_counter.counts.equal(layer.plain_load_counter.counts)


def test_a_last_row_of_the_router_weighs_the_shared_experts(device):
    layer = Layer(experts(4, 2, 32, shared_width=64), 256, device, torch.float32, shared_gate=True)
    assert layer.errors(layer.draw(3), padding=1).max() < 1e-5


@pytest.mark.parametrize(
    ("activation", "weight_format", "width", "hidden"),
    [("gelu", None, 40, 96), ("relu2", None, 40, 64), (CLAMPED, None, 40, 64), (CLAMPED, "mxfp4", 224, 224)],
)
def test_other_activations_with_their_biases_and_scales_equal_torch(activation, weight_format, width, hidden, device):
    layer = Layer(experts(3, 2, width), hidden, device, torch.float32, False, weight_format, activation)
    assert layer.errors(layer.draw(2), padding=1).max() < 1e-5


@pytest.mark.parametrize("given", [None, [[3, 0], [2, 2], [1, 3]]], ids=["top-k", "hash"])
def test_the_routing_and_the_limit_of_deepseek_v4_equal_torch(given, device):
    layer = Layer(experts(4, 2, 32, scoring="sqrtsoftplus", biased=not given), 64, device, torch.float32, limit=0.5)
    given_ids = given and torch.tensor(given, dtype=torch.float32, device=device)
    assert layer.errors(layer.draw(3), padding=1, given_ids=given_ids).max() < 1e-5


def test_tiles_loaded_through_descriptors_equal_torch(device, monkeypatch):
    monkeypatch.setattr(moe_gemm, "compute_capability_major", lambda _: HOPPER)
    layer = Layer(SHAPES["plain"], 64, device, torch.float32)
    assert layer.errors(layer.draw(3), padding=1).max() < 1e-5


@pytest.mark.parametrize("card", ["sm90"], indirect=True)
def test_wide_tiles_for_long_queues_equal_torch(card, device, monkeypatch):
    """One program loops over both experts' tiles."""
    monkeypatch.setattr(moe_gemm, "_LONG_QUEUE", 70)
    monkeypatch.setattr(moe_gemm, "sm_count", lambda _: 1)
    layer = Layer(experts(2, 1, 128), 64, device, torch.float16)
    assert layer.errors(layer.draw(140), padding=1).max() < 0.002


@pytest.mark.parametrize("activation", ["silu", CLAMPED])
def test_fp8_is_rounded_as_in_torch(activation, device):
    layer = Layer(SHAPES["plain"], 64, device, torch.float16, fp8=True, activation=activation)
    with exact_fp8_casts():
        assert layer.errors(layer.draw(5)).max() < 0.02


@pytest.mark.parametrize(
    ("weight_format", "dtype"),
    [("nvfp4", "float16"), *(pytest.param(name, "float32", marks=LONG_ON_A_CPU) for name in FORMATS)],
    indirect=["dtype"],
)
def test_group_quantized_experts_equal_their_dequantized_twins(weight_format, device, dtype):
    layer = Layer(experts(3, 2, 32), 160, device, dtype, weight_format=weight_format)
    assert layer.errors(layer.draw(2), padding=1).max() < (1e-5 if dtype == torch.float32 else 0.002)


@pytest.mark.parametrize("card", ["sm90"], indirect=True)
def test_block_fp8_experts_take_long_queues_in_fp8(card, device, monkeypatch):
    monkeypatch.setattr(moe_gemm, "choose_block_m", lambda *_: 128)
    layer = Layer(experts(2, 1, 64), 64, device, torch.float16, fp8=True, weight_format="block-fp8")
    with exact_fp8_casts():
        assert layer.errors(layer.draw(3)).max() < 0.02


def test_a_split_down_gemm_adds_its_bias_and_counts_its_tokens_once(device, monkeypatch):
    monkeypatch.setattr(moe_gemm, "_SPLIT_STEPS", 2)
    monkeypatch.setattr(moe_gemm, "sm_count", lambda _: 132)
    layer = Layer(experts(3, 2, 192), 64, device, torch.float32, False, "mxfp4", CLAMPED)
    x = layer.draw(2)
    assert layer.errors(x, padding=1).max() < 1e-5
    assert layer.load_counter.counts.equal(layer.plain_load_counter.counts)
    assert len(layer.run(x)) == 2 * 2


@pytest.mark.parametrize("fp8", [False, True])
def test_gathered_tiles_hold_each_entry_once_with_its_expert_and_its_weight(fp8, device):
    ids = torch.tensor([[3, 0]] * 17 + [[1, 3]] * 2 + [[2, 2]], device=device)  # the last row is padding
    x, weights = torch.randn(20, 2080, device=device).half(), torch.rand(20, 2, device=device)
    x, counts = quantize(x) if fp8 else x, torch.zeros(2, 4, dtype=torch.int64, device=device)
    tiles, table = gather_tiles(x, queue_tokens(4, ids, weights, ids.new_tensor([19]).int()), 16, counts)
    assert table.experts[:5].tolist() == [0, 0, 1, 3, 3]
    [places] = (table.targets[: 5 * 16] >= 0).nonzero(as_tuple=True)
    slots, rows = table.targets[places] // 20, table.targets[places] % 20
    assert sorted(table.targets[places].tolist()) == [*range(19), *range(20, 39)]
    assert table.experts[places // 16].tolist() == ids[rows, slots].tolist()
    assert table.topk_weights[places].equal(weights[rows, slots])
    assert dequantized(tiles)[places].equal(dequantized(x)[rows])
    assert counts.tolist() == [[17, 2, 0, 19], [1, 1, 0, 1]]


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1500, 8192])
def test_many_experts_with_long_queues_give_the_same_bits_every_time(rows, device):
    """The Gluon kernel finds its first tile by a sum over more experts than a warp has threads."""
    layer = Layer(experts(128, 4, 128), 256, device, torch.bfloat16, weight_format="block-fp8")
    x = layer.draw(rows)
    assert layer.errors(x).quantile(0.99) < 0.1
    first = layer.run(x)
    assert all(layer.run(x).equal(first) for _ in range(300))


def test_a_token_of_nans_still_goes_to_as_many_experts(device):
    layer = Layer(SHAPES["deepseek-v3"], 32, device, torch.float32)
    x, real_rows = layer.draw(2).fill_(torch.nan), torch.tensor([2], dtype=torch.int32, device=device)
    assert route_tokens(SHAPES["deepseek-v3"], x, layer.router, real_rows).lengths.sum() == 2 * (3 + 1)


def test_routing_in_the_shape_of_deepseek_v3_equals_torch(device):
    shape, x = PUBLISHED["deepseek-v3-on-8-ranks"][0], torch.randn(3, 64, device=device)
    router = plain.MoEGate(torch.randn(256, 64, device=device) / 8, torch.randn(256, device=device) / 5)
    queues = route_tokens(shape, x, router, x.new_tensor([3]).int())
    ids, weights, _ = plain.route_rows(shape, router, x, None)
    assert queues.lengths[:256].equal(ids.flatten().bincount(minlength=256).int())
    torch.testing.assert_close(queues.topk_weights[:, :8], weights)


def test_a_group_whose_two_best_experts_tie_counts_both(device):
    """The second group's best expert is better than any of the first, but its best two are worse."""
    shape = experts(6, 2, 32, groups=ExpertGroups(2, 1, 2), **V3)
    bias, x = torch.tensor([2.0, 0, 2, 3, 0, 0], device=device), torch.zeros(1, 32, device=device)
    queues = route_tokens(shape, x, plain.MoEGate(x.repeat(6, 1), bias), bias.new_ones(1, dtype=torch.int32))
    assert queues.lengths.tolist() == [1, 0, 1, 0, 0, 0]


def test_a_ragged_hidden_size_is_refused(device):
    with pytest.raises(StartupError, match="multiple of 32, not 48"):
        Layer(SHAPES["plain"], 48, device, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("card", "fp8"), [(None, False), (None, True), ("sm80", False), ("sm89", True)], indirect=["card"]
)
@pytest.mark.parametrize("name", PUBLISHED)
def test_every_tiling_equals_torch_and_gives_the_same_bits_each_time(name, card, fp8, device):
    layer = Layer(*PUBLISHED[name], device, torch.bfloat16, fp8)
    for rows in (1, 30, 130, 250, 500, 1000, 8190):
        x = layer.draw(rows)
        errors = layer.errors(x, padding=2)
        assert errors.isfinite().all()
        assert errors.quantile(0.998) < (0.05 if fp8 else 0.008)  # a tie for the last slot may fall either way
        assert layer.run(x, 2).equal(layer.run(x, 2))


@pytest.mark.gpu
@pytest.mark.parametrize("card", [None, "sm80"], indirect=True)
@pytest.mark.parametrize("weight_format", FORMATS)
def test_every_tiling_of_group_quantized_experts_equals_torch(weight_format, card, device):
    layer = Layer(experts(16, 4, 768, shared_width=768), 2048, device, torch.bfloat16, weight_format=weight_format)
    for rows in (1, 50, 100, 1000):
        errors = layer.errors(layer.draw(rows), padding=2)
        assert errors.isfinite().all()
        assert errors.quantile(0.99) < (0.07 if weight_format == "block-fp8" else 0.015)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("activation", "limit", "weight_format", "size"),
    [(CLAMPED, None, "mxfp4", 2880), ("relu2", None, "nvfp4", 256), ("gelu", 0.5, "block-fp8", 256)],
)
def test_quantized_experts_take_every_activation_in_any_batch(activation, limit, weight_format, size, device):
    layer = Layer(experts(5, 2, size), size, device, torch.bfloat16, False, weight_format, activation, limit=limit)
    for rows in (1, 100, 3000):
        x = layer.draw(rows)
        errors = layer.errors(x, padding=2)
        assert errors.isfinite().all()
        assert errors.quantile(0.98) < (0.1 if weight_format == "block-fp8" else 0.015)
        assert layer.run(x, 2).equal(layer.run(x, 2))
