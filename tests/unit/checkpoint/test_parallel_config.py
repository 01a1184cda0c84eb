import pytest

from kvrelay.bench.shapes import SHAPES
from kvrelay.checkpoint.config import Shard
from kvrelay.checkpoint.families import read_fields
from kvrelay.checkpoint.parallel_config import ParallelConfig
from kvrelay.protocol.errors import StartupError


def test_tensor_parallel_ranks_are_neighbours_and_replicas_are_consecutive():
    parallel = ParallelConfig(tp=2, dp=2, pp=2, rank=5)
    assert (parallel.dp_rank, parallel.pp_rank, parallel.replica_rank, parallel.shard) == (1, 0, 1, Shard(1, 2))
    assert parallel.groups("tp") == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert parallel.groups("pp") == [[0, 2], [1, 3], [4, 6], [5, 7]]
    assert parallel.groups("dp") == [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert parallel.groups("pp", "tp") == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_only_data_parallelism_divides_the_experts():
    assert [ParallelConfig(tp=2, dp=2, rank=rank).ep_rank for rank in range(4)] == [0, 1, 2, 3]
    assert (ParallelConfig(tp=2, rank=1).ep, ParallelConfig(tp=2, rank=1).ep_rank) == (1, 0)


def test_a_rank_is_sized_for_its_whole_experts_and_a_slice_of_the_shared_ones():
    config = read_fields(SHAPES["deepseek-v2-lite"])
    experts = ParallelConfig(dp=4, tp=2, spare_experts=3).rank_config(config).experts
    assert (experts.count, experts.width, experts.shared_width) == (9, 1408, 1408)


@pytest.mark.parametrize(
    ("layout", "cause"),
    [({"pp": 2}, "--dp cannot go with --pp"), ({"spare_experts": 65}, "--spare-experts must be at most 64")],
)
def test_a_data_parallel_layout_that_cannot_work_is_refused(layout, cause):
    with pytest.raises(StartupError, match=cause):
        ParallelConfig(dp=2, **layout).rank_config(read_fields(SHAPES["deepseek-v2-lite"]))
