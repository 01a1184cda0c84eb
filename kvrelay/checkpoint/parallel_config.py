"""The parallel config: how a node's ranks divide a model, and one rank's coordinates among them."""

from dataclasses import dataclass, replace
from typing import Literal, Self, TypeVar

from kvrelay.checkpoint.config import ModelConfig, Shard
from kvrelay.checkpoint.stages import Stage, split_layers
from kvrelay.settings import RankSettings

Axis = Literal["dp", "pp", "tp"]
_AXES: tuple[Axis, ...] = "dp", "pp", "tp"  # from the slowest to the fastest in the numbering of ranks

_Config = TypeVar("_Config", bound=ModelConfig)


@dataclass(frozen=True, slots=True)
class ParallelConfig:
    """The sizes of data, pipeline and tensor parallelism (DP, PP and TP), and the number of one rank in its node.

    A replica is the `pp * tp` consecutive ranks that share a scheduler, and compute the same sequences. With several
    replicas, the experts are divided among all ranks of a stage (expert parallelism, EP).
    """

    tp: int = 1
    dp: int = 1
    pp: int = 1
    rank: int = 0

    @classmethod
    def of(cls, ranks: RankSettings) -> Self:
        return cls(tp=ranks.tp, pp=ranks.pp, rank=ranks.rank)

    def __str__(self) -> str:
        """The layout, as in "DP 4, TP 2"."""
        return ", ".join(f"{axis.upper()} {size}" for axis in _AXES if (size := getattr(self, axis)) > 1) or "TP 1"

    @property
    def size(self) -> int:
        return self.dp * self.replica_size

    @property
    def replica_size(self) -> int:
        return self.pp * self.tp

    @property
    def replica_rank(self) -> int:
        """This rank's number within its replica. Number 0 runs the step loop."""
        return self.rank % self.replica_size

    @property
    def dp_rank(self) -> int:
        return self.rank // self.replica_size

    @property
    def pp_rank(self) -> int:
        return self.replica_rank // self.tp

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp

    @property
    def ep(self) -> int:
        """The ranks that each hold some whole experts. 1 if every rank has a tensor-parallel slice of every expert."""
        return self.dp * self.tp if self.dp > 1 else 1

    @property
    def ep_rank(self) -> int:
        return (self.dp_rank * self.tp + self.tp_rank) % self.ep

    @property
    def shard(self) -> Shard:
        return Shard(self.tp_rank, self.tp)

    def groups(self, *axes: Axis) -> list[list[int]]:
        """The members of each process group along these axes: the ranks whose other coordinates are equal."""
        groups: dict[tuple[int, ...], list[int]] = {}
        for each in (replace(self, rank=rank) for rank in range(self.size)):
            others = tuple(getattr(each, f"{axis}_rank") for axis in _AXES if axis not in axes)
            groups.setdefault(others, []).append(each.rank)
        return list(groups.values())

    def stage(self, config: ModelConfig, draft: ModelConfig | None = None) -> Stage | None:
        """This rank's stage, if there are several. They count backwards, so that the step loop is with the sampler."""
        return Stage.of(config, self.pp - 1 - self.pp_rank, self.pp, draft) if self.pp > 1 else None

    def rank_config(self, config: _Config) -> _Config:
        """This rank's shard of all layers, as if that were a whole model. It raises if the model cannot be split."""
        split_layers(config, self.pp)
        return config.sharded(self.shard)
