import json

import pytest

from kvrelay.bench.shapes import SHAPES
from kvrelay.checkpoint.config import ExpertGroups, MoEConfig, Shard
from kvrelay.checkpoint.families import read_config, read_fields
from kvrelay.protocol.errors import CheckpointError, StartupError

QWEN = SHAPES["qwen3-30b-a3b"]


def test_the_30b_has_its_published_sizes():
    config = read_fields(QWEN)
    embeddings = config.parameters - config.layer_parameters
    assert config.parameters == pytest.approx(30.5e9, rel=0.002)
    assert embeddings + config.parameters_read(1) == pytest.approx(3.35e9, rel=0.002)
    assert config.parameters_read(10_000) == config.layer_parameters
    assert config.sharded(Shard(1, 4)).experts.width == 192


@pytest.mark.parametrize("change", [{"num_experts": 0}, {"mlp_only_layers": list(range(48))}])
def test_a_qwen_may_have_no_experts_at_all(change):
    assert read_fields(QWEN | change).experts is None


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"num_experts_per_tok": 129}, "`num_experts_per_tok` is 129, of 128"),
        ({"num_experts_per_tok": 0}, "experts.per_token"),
        ({"num_experts": 513}, "at most 512"),
        ({"moe_intermediate_size": "wide"}, "experts.width"),
        ({"decoder_sparse_step": 0}, "`decoder_sparse_step` must be at least 1"),
        ({"hidden_act": "gelu"}, "`hidden_act` must be 'silu'"),
    ],
)
def test_what_cannot_be_run_is_named(change, complaint, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN | change))
    with pytest.raises(CheckpointError, match=complaint):
        read_config(tmp_path)


@pytest.mark.parametrize(
    "groups", [ExpertGroups(5, 2, 1), ExpertGroups(12, 4, 2), ExpertGroups(3, 4, 1), ExpertGroups(6, 1, 1)]
)
def test_groups_must_be_even_and_leave_enough_to_choose_from(groups):
    with pytest.raises(ValueError, match="to choose"):
        MoEConfig(layers=(0,), count=12, per_token=3, width=8, groups=groups)


def test_every_rank_must_get_some_of_the_width():
    with pytest.raises(StartupError, match="width 6 cannot be split over 4 ranks"):
        MoEConfig(layers=(0,), count=2, per_token=1, width=6).sharded(Shard(0, 4))
