import pytest
import torch

from kvrelay.engine.group_tensor import CODE_BITS, pack
from kvrelay.engine.layers.fused_weight import FusedWeight


@pytest.mark.parametrize("code_type", CODE_BITS)
def test_codes_come_back_as_they_were_packed(code_type):
    codes = torch.randint(2 ** CODE_BITS[code_type], (5, 96), dtype=torch.uint8)
    packed = pack(codes, torch.ones(5, 2), code_type=code_type, group_size=64, dtype=torch.float32)
    assert (packed.shape, packed.values.nbytes) == ((5, 96), 5 * 12 * CODE_BITS[code_type])
    assert packed.codes().equal(codes)
    assert packed.map(lambda each: each[1:3]).codes().equal(codes[1:3])


@pytest.mark.parametrize(
    ("code_type", "code", "scales", "more", "expected"),
    [
        ("int4", 3, torch.tensor([[0.5, 2.0]]).half(), {}, [-2.5, -10]),
        ("int4", 3, torch.tensor([[0.5, 2.0]]), {"zeros": torch.tensor([[1, 15]])}, [1, -24]),
        ("int8", 255, torch.tensor([[1.0, -1.0]]).bfloat16(), {}, [127, -127]),
        ("fp4", 0b1101, torch.tensor([[126, 130]], dtype=torch.uint8), {}, [-1.5, -24]),
        ("fp4", 1, torch.tensor([[448, 3]]).to(torch.float8_e4m3fn), {"row_scales": torch.tensor([0.5])}, [112, 0.75]),
        ("fp8", 0x7E, torch.tensor([[1.0, 0.25]]), {}, [448, 112]),
    ],
)
def test_each_group_is_dequantized_with_its_own_scale(code_type, code, scales, more, expected):
    packed = pack(torch.full((1, 96), code), scales, code_type=code_type, group_size=64, dtype=torch.float32, **more)
    assert packed.dequantize().tolist() == [[expected[0]] * 64 + [expected[1]] * 32]


@pytest.mark.parametrize(("columns", "groups", "message"), [(48, 3, "multiple of 32"), (64, 3, r"shape \(2, 4\)")])
def test_shapes_that_do_not_fit_are_refused(columns, groups, message):
    with pytest.raises(ValueError, match=message):
        pack(torch.zeros(2, columns), torch.ones(2, groups), code_type="int4", group_size=16, dtype=torch.float32)


def test_shards_are_read_back_from_a_wider_interleaved_weight():
    def draw():
        codes, zeros = torch.randint(16, (8, 64)), torch.randint(16, (8, 2))
        more = {"zeros": zeros, "row_scales": torch.rand(8)}
        return pack(codes, torch.rand(8, 2), code_type="int4", group_size=32, dtype=torch.float32, **more)

    gate, up = draw(), draw()
    fused = FusedWeight([gate, up])
    fused.move_into(fused.matrix.new_empty(32, 96), run=4)
    whole = fused.matrix.dequantize()
    assert whole[4:8, :64].equal(up.dequantize()[:4])
    assert not whole[16:].any() and not whole[:, 64:].any()
    for slot, shard in zip(fused.slots, (gate, up), strict=True):
        assert all(map(torch.equal, slot.get().tensors(), shard.tensors()))
