"""The parallel config: how a node's ranks divide a model, and one rank's coordinates among them."""

from dataclasses import dataclass, replace
from typing import Literal, Self, TypeVar

import msgspec

from kvrelay.checkpoint.config import ModelConfig, MoEConfig, Shard
from kvrelay.checkpoint.hf_config import TransformersBackendConfig
from kvrelay.checkpoint.stages import Stage, split_layers
from kvrelay.protocol.errors import StartupError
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
    spare_experts: int = 0  # slots of each layer, over all ranks, for further copies of experts

    @classmethod
    def of(cls, ranks: RankSettings) -> Self:
        return cls(tp=ranks.tp, dp=ranks.dp, pp=ranks.pp, rank=ranks.rank)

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

    def rank_name(self, replica_rank: int | None = None) -> str:
        """What logs and errors call this rank, or another of its replica."""
        name = f"rank {self.replica_rank if replica_rank is None else replica_rank}"
        return f"{name} of replica {self.dp_rank}" if self.dp > 1 else name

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
        local = config.sharded(self.shard)
        return self._with_whole_experts(local, config) if self.dp > 1 else local

    def expert_slots(self, experts: int) -> int:
        """The experts of a layer that each rank holds. Slots that an uneven division leaves over are spare too."""
        return -(-(experts + self.spare_experts) // self.ep)

    def local_experts(self, whole: MoEConfig) -> MoEConfig:
        """The shape of this rank's routed experts, under expert parallelism."""
        slots = self.expert_slots(whole.count)
        return msgspec.structs.replace(
            whole, count=slots, per_token=min(slots, whole.per_token), groups=None, shared_width=0
        )

    def _with_whole_experts(self, sliced: _Config, whole: ModelConfig) -> _Config:
        if isinstance(whole, TransformersBackendConfig) or not (whole.experts and sliced.experts):
            raise StartupError(
                f"--dp divides the experts of a built-in MoE family, which {whole.model_type} is not; "
                "for more copies of this model, start more nodes"
            )
        if self.pp > 1:
            raise StartupError("--dp cannot go with --pp on one node")
        if self.spare_experts > (most := (self.ep - 1) * whole.experts.count):
            raise StartupError(f"--spare-experts must be at most {most}, which gives every rank every expert")
        experts = msgspec.structs.replace(self.local_experts(whole.experts), shared_width=sliced.experts.shared_width)
        local = msgspec.structs.replace(sliced, experts=experts)
        if not (quantization := whole.quantization):
            return local
        # The mean size of a weight changes with the share of the experts, if other layers are in another format.
        removed = (sliced.layer_parameters - local.layer_parameters) * quantization.scheme.bytes_per_weight
        stored_bytes = max(0, quantization.stored_bytes * sliced.layer_parameters - removed) / local.layer_parameters
        return msgspec.structs.replace(
            local, quantization=msgspec.structs.replace(quantization, stored_bytes=stored_bytes)
        )
