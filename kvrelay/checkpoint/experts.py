"""A mixture of experts: in place of one MLP a layer has many, and a router that sends each token to a few."""

from typing import Annotated, Literal, Self

import msgspec
from msgspec import Meta, Struct

from kvrelay.checkpoint.numbers import Size
from kvrelay.checkpoint.shard import Shard
from kvrelay.protocol.errors import StartupError

MOST_EXPERTS = 512  # a token's scores are ranked in registers


class Groups(Struct, frozen=True):
    """Consecutive experts form groups, and a token chooses only within its best few."""

    count: Size
    per_token: Size
    judged_by: Literal[1, 2]  # a group scores the sum of its best so many: one in DeepSeek-V2, two in V3


class Experts(Struct, frozen=True, kw_only=True):
    layers: tuple[int, ...]  # that have them
    count: Size
    per_token: Size
    width: Size  # of one, inside
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    biased: bool = False  # a saved bias is added to the scores for the choice, but not for the shares
    groups: Groups | None = None
    normalized: bool = True  # the shares of a token's experts add up to 1, before they are scaled
    scale: float = 1.0
    shared_width: Annotated[int, Meta(ge=0)] = 0  # of all the experts together that every token goes to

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
        """The shared width is cut into this many experts like the others, the last filled up with zeros."""
        return -(-self.shared_width // self.width)

    def parameters(self, hidden: int) -> int:
        """In all layers, with their routers."""
        return len(self.layers) * hidden * (self.count + 3 * (self.count * self.width + self.shared_width))

    def one_each(self, hidden: int) -> int:
        """The parameters of one expert from each layer."""
        return len(self.layers) * 3 * hidden * self.width

    def chosen(self, tokens: int) -> float:
        """How many of a layer's experts these tokens are expected to go to, if each chooses evenly and by itself."""
        return self.count * (1 - (1 - self.per_token / self.count) ** tokens)

    def unread(self, hidden: int, tokens: int) -> float:
        """The parameters that a step of these tokens is expected to have no use for."""
        return self.one_each(hidden) * (self.count - self.chosen(tokens))

    def widest(self, hidden: int) -> int:
        """The most values that they have for one token at one time."""
        return (self.per_token + self.shared) * (self.width + hidden)

    def sharded(self, shard: Shard) -> Self:
        """Every rank has a part of every expert, so all have the same work however the tokens choose."""
        if not Shard(shard.ranks - 1, shard.ranks).part(self.width):
            raise StartupError(f"experts of width {self.width} cannot be split over {shard.ranks} ranks")
        width, shared_width = len(shard.part(self.width)), len(shard.part(self.shared_width))
        return msgspec.structs.replace(self, width=width, shared_width=shared_width)
