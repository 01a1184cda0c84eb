"""One layer's experts, split over ranks, against the blocks of `transformers` that have shared experts."""

import pytest
import torch

from chaos.live.models import TINY
from kvrelay.checkpoint.config import ExpertGroups, ModelConfig, MoEConfig, Shard
from kvrelay.checkpoint.files import weight_files
from kvrelay.checkpoint.parallel_config import ParallelConfig
from kvrelay.checkpoint.rope import RopeConfig
from kvrelay.checkpoint.saved_model import Checkpoint
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.moe_block import DEFAULT_MOE_NAMES, GRANITE_MOE_NAMES, moe_block
from kvrelay.engine.layers.ops import TORCH_OPS
from kvrelay.engine.layers.parallel import ParallelGroups, TensorParallelGroup
from kvrelay.engine.sizing import choose_sizes
from kvrelay.engine.weights.loader import WeightRegistry, open_weight_loader
from kvrelay.settings import NodeSettings
from tests.support.models import random_model

DEEPSEEK = {
    "first_k_dense_replace": 0,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 22,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "num_key_value_heads": 4,
}
OURS = {"layers": (0,), "count": 12, "per_token": 3, "width": 22, "shared_width": 44}
BLOCKS = {
    "deepseek_v2": (
        DEEPSEEK | {"topk_method": "group_limited_greedy"},
        MoEConfig(**OURS, groups=ExpertGroups(4, 2, 1), normalized=False, scale=2.5),
    ),
    "deepseek_v3": (
        DEEPSEEK,
        MoEConfig(**OURS, groups=ExpertGroups(4, 2, 2), scoring="sigmoid", biased=True, scale=2.5),
    ),
    "granitemoeshared": (
        {"num_local_experts": 12, "num_experts_per_tok": 3, "intermediate_size": 22, "shared_intermediate_size": 50},
        MoEConfig(**OURS | {"shared_width": 50}),
    ),
}


def summed_over(ranks, family, folder, files, x):
    fields = {name: value for name, value in TINY.items() if name in ModelConfig.__struct_fields__}
    config = ModelConfig(
        model_type=family, code="", head_dim=16, rope=RopeConfig(), experts=BLOCKS[family][1], **fields
    )
    sizes, total = choose_sizes(NodeSettings(device="cpu"), config, ParallelConfig()), 0
    for shard in (Shard(rank, ranks) for rank in range(ranks)):
        with open_weight_loader(saved := Checkpoint(folder, config, files), sizes, WeightRegistry(), 0) as weights:
            parts = LayerFactory(saved, weights, TORCH_OPS, ParallelGroups(TensorParallelGroup(shard)), sizes)
            total += moe_block(
                parts, "model.layers.0", 0, GRANITE_MOE_NAMES if "granite" in family else DEFAULT_MOE_NAMES
            )(x, None).sum(0)
    return total


@pytest.mark.parametrize("family", BLOCKS)
@torch.no_grad()
def test_the_ranks_outputs_add_up_to_the_block(family, tmp_path):
    model, x = random_model(family, num_hidden_layers=1, **BLOCKS[family][0]), torch.randn(1, 200, 64) / 2
    model.set_experts_implementation("eager")  # the grouped GEMM takes no odd widths
    layer = model.model.layers[0]
    if family == "deepseek_v3":
        layer.mlp.gate.e_score_correction_bias.normal_(0, 0.3)
    model.save_pretrained(tmp_path)
    expected = layer.block_sparse_moe(x) + layer.shared_mlp(x) if "granite" in family else layer.mlp(x)
    for ranks in (1, 4):
        ours = summed_over(ranks, family, tmp_path, weight_files(tmp_path), x[0])
        torch.testing.assert_close(ours, expected[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["deepseek_v3", "granitemoeshared"])
def test_random_weights_are_the_same_however_they_are_split(family, tmp_path):
    x = 10 * torch.randn(20, 64)
    torch.testing.assert_close(*(summed_over(ranks, family, tmp_path, [], x) for ranks in (1, 4)))
