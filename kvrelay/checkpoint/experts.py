"""A mixture of experts: in place of one MLP a layer has many, and a router that sends each token to a few."""

from typing import Annotated, Literal, Self

import msgspec
from msgspec import Meta, Struct

from kvrelay.checkpoint.numbers import Size
from kvrelay.checkpoint.shard import Shard
from kvrelay.protocol.errors import StartupError

MOST_EXPERTS = 512  # a token's scores are ranked in registers


class Groups(Struct, frozen=True):
    """Group-limited routing: consecutive experts form groups, and a token chooses only within its best groups."""

    count: Size
    per_token: Size
    judged_by: Literal[1, 2]  # a group's score is the sum of this many top scores: 1 in DeepSeek-V2, 2 in V3


class Experts(Struct, frozen=True, kw_only=True):
    """A mixture of experts (MoE): in place of one MLP a layer has many, and a router sends each token to a few."""

    layers: tuple[int, ...]  # the MoE layers; the others are dense
    count: Size
    per_token: Size
    width: Size  # the intermediate size of one expert
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    biased: bool = False  # a correction bias is added to the scores for the top-k choice, but not to the weights
    groups: Groups | None = None
    normalized: bool = True  # a token's routing weights add up to 1, before `scale`
    scale: float = 1.0
    shared_width: Annotated[int, Meta(ge=0)] = 0  # the intermediate size of all shared experts together

    def __post_init__(self) -> None:
        groups = self.groups or Groups(1, 1, 1)
        size, rest = divmod(self.count, groups.count)
        if self.count > MOST_EXPERTS:
            raise ValueError(f"it has {self.count} experts, and at most {MOST_EXPERTS} are supported")
        if rest or size < groups.judged_by or groups.per_token > groups.count:
            raise ValueError(f"{self.count} experts do not make {groups.count} groups to choose {groups.per_token} of")
        if self.per_token > size * groups.per_token:
            raise ValueError(f"`num_experts_per_tok` is {self.per_token}, of {size * groups.per_token} to choose from")

    @property
    def shared(self) -> int:
        """The shared width is cut into this many experts of the routed ones' size, the last padded with zeros."""
        return -(-self.shared_width // self.width)

    def parameters(self, hidden: int) -> int:
        """The parameters of the experts and the routers of all MoE layers."""
        return len(self.layers) * hidden * (self.count + 3 * (self.count * self.width + self.shared_width))

    def one_each(self, hidden: int) -> int:
        """The parameters of one expert from each layer."""
        return len(self.layers) * 3 * hidden * self.width

    def chosen(self, tokens: int) -> float:
        """How many of a layer's experts these tokens are expected to activate, with uniform random routing."""
        return self.count * (1 - (1 - self.per_token / self.count) ** tokens)

    def unread(self, hidden: int, tokens: int) -> float:
        """The parameters of the experts that a step of these tokens is expected not to activate."""
        return self.one_each(hidden) * (self.count - self.chosen(tokens))

    def widest(self, hidden: int) -> int:
        """The most activation values that the experts hold at once for one token."""
        return (self.per_token + self.shared) * (self.width + hidden)

    def sharded(self, shard: Shard) -> Self:
        """Every rank has a slice of every expert, so all have the same work however the tokens are routed."""
        if not Shard(shard.ranks - 1, shard.ranks).part(self.width):
            raise StartupError(f"experts of width {self.width} cannot be split over {shard.ranks} ranks")
        width, shared_width = len(shard.part(self.width)), len(shard.part(self.shared_width))
        return msgspec.structs.replace(self, width=width, shared_width=shared_width)
