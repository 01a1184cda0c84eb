from kvrelay.checkpoint.config import Shard
from kvrelay.checkpoint.parallel_config import ParallelConfig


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
