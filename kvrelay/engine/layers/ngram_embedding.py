"""Qwen4's n-gram embedding, which some layers add to the residual streams before their first block.

Each head hashes the n-gram that ends at a token to a row of a table. The rows give a value, and a key for each stream.
A stream gets the value under a gate, which compares the stream with its key, and a dilated convolution of the same.
"""

from collections.abc import Callable
from itertools import accumulate
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.families.qwen4 import Qwen4NGramConfig
from kvrelay.checkpoint.files import strip_model_prefix
from kvrelay.checkpoint.ngrams import NGramConfig
from kvrelay.engine.batch import splitmix64
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.gated_residual import BlockOutput, stream_norm, stream_ops
from kvrelay.engine.layers.history import History
from kvrelay.engine.layers.recurrent import shifted
from kvrelay.engine.quantization import dequantized
from kvrelay.engine.weights.loader import ShardSpec, WeightAlias
from kvrelay.engine.weights.sources import NGRAM_HASH_TENSORS
from kvrelay.protocol.errors import CheckpointError

_SEED_STEP, _SPLITMIX_STEP = 10_007, 0x9E3779B97F4A7C15  # from one table's seed to the next, and between its draws
_MIN_SCORE = 1e-6


class NGramEmbedding:
    """Ranks split the table by rows, and each holds all of the rest. Nothing is held quantized."""

    def __init__(self, factory: LayerFactory, name: str, config: Qwen4NGramConfig, table: int) -> None:
        weights, ngrams, width = factory.weights, config.ngrams, config.hc_count * config.hidden_size
        self._ngrams, self._tp_group, self._table_rows = ngrams, factory.tp_group, ngrams.table_shape(table)[0]
        self._history = factory.metadata_builder(History, History)
        self._multipliers, self._head_sizes, self._head_starts = _hash(factory, f"{name}.ple_embedding", ngrams, table)
        self._table = _load_table(factory, f"{name}.ple_embedding.ngram_embedding", ngrams, table)
        self._keys = weights.load(f"{name}.key_proj.weight", (width, ngrams.ple_embed_dim))
        self._value = weights.load(f"{name}.value_proj.weight", (config.hidden_size, ngrams.ple_embed_dim))
        self._norms = [stream_norm(factory, f"{name}.norm_{each}", config) for each in ("query", "key", "conv")]
        taps = weights.load(f"{name}.conv1d.weight", (width, 1, ngrams.ple_conv_kernel_size))
        self._taps = weights.derived(lambda each: each[:, 0].T.float().contiguous(), taps)
        self._add_and_norm, _ = stream_ops(factory)

    def add_to(self, streams: Tensor, before: BlockOutput | None, tokens: Tensor, cache: Tensor) -> None:
        """Adds the block before and then the embedding to `streams`. `cache` is [page, value]."""
        ngrams, (query_norm, key_norm, conv_norm) = self._ngrams, self._norms
        conv_values = ngrams.conv_reach * self._taps.shape[1]
        embedded = self._look_up(tokens, cache[:, conv_values : conv_values + ngrams.ngram_size - 1])
        queries = self._add_and_norm(streams, before, query_norm)
        keys = self._add_and_norm(functional.linear(embedded, self._keys).view_as(streams), None, key_norm)
        scores = keys.mul_(queries).sum(2, keepdim=True, dtype=torch.float32) * streams.shape[2] ** -0.5
        gates = (scores.abs().clamp_(min=_MIN_SCORE).sqrt_() * scores.sign()).sigmoid_()
        gated = gates.to(streams.dtype) * functional.linear(embedded, self._value)[:, None]
        del queries, keys

        normed = self._add_and_norm(gated, None, conv_norm).flatten(1)
        conv_states = cache[:, :conv_values].unflatten(1, (ngrams.conv_reach, -1))
        convolved = normed * self._taps[-1]
        for earlier, tap in zip(
            self._history.advance(normed, conv_states, ngrams.ngram_size), self._taps, strict=False
        ):
            convolved.addcmul_(earlier, tap)
        streams += gated.add_(functional.silu(convolved, inplace=True).view_as(gated))

    def _look_up(self, tokens: Tensor, last_tokens: Tensor) -> Tensor:
        """A state has its tokens' ids less that of EOS, so that a sequence starts as if after an EOS."""
        eos = self._ngrams.eos_token_id
        earlier = self._history.advance((tokens - eos).float()[:, None], last_tokens[..., None])[..., 0].flip(0).long()
        earlier *= (earlier != 0).cumprod(0)
        hashed, *terms = torch.cat([tokens[None], earlier + eos]) * self._multipliers[:, None]
        by_order = torch.stack([hashed := hashed ^ each for each in terms], dim=1)
        rows = (by_order[..., None] % self._head_sizes.view(len(terms), -1)).flatten(1) + self._head_starts
        return self._tp_group.embed(rows.flatten(), self._table, self._table_rows).view(len(tokens), -1)


def _hash(factory: LayerFactory, name: str, ngrams: NGramConfig, table: int) -> list[Tensor]:
    """The odd multiplier for each token of an n-gram, the last token first, and each head's size and first row.

    They follow from the config. `transformers` uses a checkpoint's copies, so those must be the same.
    """
    weights, sizes = factory.weights, ngrams.head_sizes(table)
    seeds = [ngrams.seed + table * _SEED_STEP + n * _SPLITMIX_STEP for n in range(1, ngrams.ngram_size + 1)]
    draws = splitmix64(np.array([seed % 2**64 for seed in seeds], np.uint64)).tolist()
    bound = (2**63 - 1) // factory.config.vocab_size // 2  # so that no product overflows
    derived = [2 * (each % bound) + 1 for each in draws], [*sizes], [*accumulate(sizes[:-1], initial=0)]
    for suffix, values in zip(NGRAM_HASH_TENSORS, derived, strict=True):
        is_saved = factory.checkpoint.files and weights.source.has(saved := name + suffix)
        if is_saved and not torch.tensor(values).equal(dequantized(weights.source.read(saved, (len(values),), ()))):
            raise CheckpointError(f"{saved} does not follow from the config's `seed` and `ngram_vocab_size_base`")
        weights.registry.ignored_patterns.append(strip_model_prefix(name + suffix))
    tensors = [torch.tensor(each, device=weights.device) for each in derived]
    weights.registry.buffers += tensors
    return tensors


def _load_table(factory: LayerFactory, name: str, ngrams: NGramConfig, table: int) -> Tensor:
    """This rank's rows of a table, which is saved in parts. An update may also send it whole."""
    weights, (rows, width) = factory.weights, ngrams.table_shape(table)
    parts = {f"{name}.shard_{number}.weight": part for number, part in enumerate(ngrams.saved_parts(table))}
    extractors: dict[str, Callable[[Tensor], Tensor]] = {
        each: itemgetter(slice(part.start, part.stop)) for each, part in parts.items()
    }
    weights.registry.aliases[strip_model_prefix(f"{name}.weight")] = WeightAlias((rows, width), extractors)
    own = factory.tp_group.shard.part(rows)
    local = torch.empty(len(own), width, dtype=weights.dtype, device=weights.device)
    for part_name, part in parts.items():
        weights.registry.shapes[part_name] = shape = len(part), width
        if shared := range(max(part.start, own.start), min(part.stop, own.stop)):
            target = local[shared.start - own.start : shared.stop - own.start]
            weights.load_into(target, ShardSpec(part_name, shape, (shifted(shared, -part.start),)))
    return local
