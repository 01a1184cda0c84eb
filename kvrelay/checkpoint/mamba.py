"""The config of a Mamba-2 layer, and how its state is sliced for tensor parallelism."""

import math
from typing import Self

import msgspec
from msgspec import Struct

from kvrelay.checkpoint.config import Shard
from kvrelay.checkpoint.field_types import PositiveInt
from kvrelay.protocol.errors import StartupError

_MAX_TP_SIZE = 8  # that a Mamba-2 state is sliced for


def count_slices(heads: int, groups: int) -> int:
    """The number of slices that a Mamba-2 state is cut into for tensor parallelism. None has heads of two groups."""
    return math.lcm(groups, math.gcd(heads, _MAX_TP_SIZE))


class MambaConfig(Struct, frozen=True, kw_only=True):
    """The shape of a Mamba-2 layer. Field names are those of `config.json`, without `mamba_`.

    A slice has the SSM states of some heads, and the convolution state for them and for their group's B and C. As each
    slice has its own copy of the latter, a state is the same bytes at any tensor-parallel size.
    """

    n_heads: PositiveInt
    d_head: PositiveInt
    d_state: PositiveInt
    n_groups: PositiveInt  # of heads, which share B, C and the norm
    d_conv: int
    conv_bias: bool
    proj_bias: bool
    slices: PositiveInt

    def __post_init__(self) -> None:
        if not 2 <= self.d_conv <= 8:
            raise ValueError(f"`mamba_d_conv` must be from 2 to 8, not {self.d_conv}")
        if self.n_heads % self.n_groups:
            raise ValueError(f"`mamba_n_groups` must divide `mamba_n_heads`, and {self.n_groups} does not")

    @property
    def inner_size(self) -> int:
        """The size of all heads together."""
        return self.n_heads * self.d_head

    @property
    def in_proj_size(self) -> int:
        """The outputs of `in_proj`: a token's gate, x, B, C and time steps, in this order."""
        return 2 * self.inner_size + 2 * self.n_groups * self.d_state + self.n_heads

    @property
    def conv_channels(self) -> int:
        """The channels of one slice's convolution: x, B and C."""
        return self.inner_size // self.slices + 2 * self.d_state

    @property
    def state_values(self) -> tuple[int, int]:
        """The sizes of one slice's SSM state, [head, d_head, d_state], and convolution state, [d_conv - 1, channel]."""
        return self.inner_size // self.slices * self.d_state, (self.d_conv - 1) * self.conv_channels

    def sharded(self, shard: Shard) -> Self:
        if self.slices % shard.tp_size or (self.n_groups % shard.tp_size and shard.tp_size % self.n_groups):
            raise StartupError(
                f"{self.n_heads} Mamba heads in {self.n_groups} groups cannot be split over {shard.tp_size} ranks"
            )
        heads, groups = self.n_heads // shard.tp_size, len(shard.kv_heads(self.n_groups))
        return msgspec.structs.replace(self, n_heads=heads, n_groups=groups, slices=self.slices // shard.tp_size)
