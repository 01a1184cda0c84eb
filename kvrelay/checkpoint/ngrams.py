"""The config of Qwen4's n-gram embeddings, which it calls per-layer embeddings (PLE), and the sizes of their tables."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import count, islice
from typing import Annotated

from msgspec import Meta, Struct

from kvrelay.checkpoint.field_types import PositiveInt

_STATE_ALIGNMENT = 64  # values


class NGramConfig(Struct, frozen=True, kw_only=True):
    """Field names are those of `config.json`. Each order from 2 up has heads, and each head its own rows of a table."""

    ple_layer_ids: tuple[PositiveInt, ...]  # counted from 1. Each of these layers has a table.
    ple_embed_dim: PositiveInt  # of all heads together
    eos_token_id: Annotated[int, Meta(ge=0)]  # no n-gram reaches back beyond this token
    ple_conv_kernel_size: Annotated[int, Meta(ge=2, le=16)] = 4
    ngram_size: Annotated[int, Meta(ge=2, le=8)] = 3  # the highest order, and the convolution's dilation
    heads_per_ngram: Annotated[int, Meta(gt=0, le=64)] = 8
    ngram_vocab_size_base: Annotated[int, Meta(ge=2, le=2**30)] = 20_000_000
    make_ngram_vocab_size_divisible_by: PositiveInt = 128
    split_ngram_parts: Annotated[int, Meta(gt=0, le=2**14)] = 512  # the tensors that a table is saved in
    seed: int = 1234  # of the hash

    def __post_init__(self) -> None:
        if self.ple_embed_dim % self.heads:
            raise ValueError(f"`ple_embed_dim` must be a multiple of the {self.heads} n-gram heads")

    @property
    def heads(self) -> int:
        return (self.ngram_size - 1) * self.heads_per_ngram

    @property
    def conv_reach(self) -> int:
        """How many tokens back the convolution reads."""
        return (self.ple_conv_kernel_size - 1) * self.ngram_size

    def state_values(self, channels: int) -> int:
        """A layer's recurrent state: the last inputs of its convolution, and then the last tokens and padding."""
        return self.conv_reach * channels + _STATE_ALIGNMENT

    def head_sizes(self, table: int) -> tuple[int, ...]:
        """The rows of each head of a table. They are consecutive primes, which go on from one table to the next."""
        of_all_tables = _primes(self.ngram_vocab_size_base, len(self.ple_layer_ids) * self.heads)
        return of_all_tables[table * self.heads : (table + 1) * self.heads]

    def table_shape(self, table: int) -> tuple[int, int]:
        rows = sum(self.head_sizes(table))
        return rows + -rows % self.make_ngram_vocab_size_divisible_by, self.ple_embed_dim // self.heads

    def saved_parts(self, table: int) -> Iterator[range]:
        """The rows of each tensor that a table is saved in."""
        rows = range(self.table_shape(table)[0])
        size = -(-len(rows) // self.split_ngram_parts)
        return (rows[start : start + size] for start in rows[::size])


@lru_cache
def _primes(least: int, wanted: int) -> tuple[int, ...]:
    primes = (n for n in count(least) if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))
    return tuple(islice(primes, wanted))
