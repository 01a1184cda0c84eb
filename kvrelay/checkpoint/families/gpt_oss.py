"""The config of gpt-oss."""

from typing import Self

import msgspec

from kvrelay.checkpoint.config import ModelConfig, MoEConfig, Shard
from kvrelay.checkpoint.field_types import PositiveFloat
from kvrelay.checkpoint.hf_config import (
    ConfigFields,
    ConfigReader,
    bool_fields,
    build_config,
    resolve_aliases,
    sliding_window_fields,
    with_defaults,
)
from kvrelay.checkpoint.quantization import MXFP4

_DEFAULTS = {
    "vocab_size": 201_088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "max_position_embeddings": 131_072,
    "rope_theta": 150_000.0,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_MXFP4_GROUP = 32


class GptOssConfig(ModelConfig, frozen=True, kw_only=True):
    experts: MoEConfig
    swiglu_alpha: float = 1.702
    swiglu_limit: PositiveFloat = 7.0

    @property
    def quantizes_only_experts(self) -> bool:
        """OpenAI's MXFP4 checkpoints keep attention in 16 bits."""
        return self.quantization is not None and self.quantization.method == "mxfp4"

    def expert_columns(self, shard: Shard) -> range:
        """A rank's part of an expert's width. It has whole MXFP4 groups, unless there are too few for all ranks."""
        groups, rest = divmod(self.experts.width, _MXFP4_GROUP)
        if rest or not Shard(shard.tp_size - 1, shard.tp_size).part(groups):
            return shard.part(self.experts.width)
        part = shard.part(groups)
        return range(part.start * _MXFP4_GROUP, part.stop * _MXFP4_GROUP)

    def sharded(self, shard: Shard) -> Self:
        local = super().sharded(shard)
        experts = msgspec.structs.replace(local.experts, width=len(self.expert_columns(shard)))
        return msgspec.structs.replace(local, experts=experts)


def _gpt_oss(saved: ConfigFields) -> GptOssConfig:
    given = with_defaults(resolve_aliases(saved, num_experts="num_local_experts"), **_DEFAULTS)
    fields: ConfigFields = {"rope_parameters": _YARN} | given
    experts = {
        "layers": list(range(fields["num_hidden_layers"])),
        "count": fields["num_local_experts"],
        "per_token": fields["num_experts_per_tok"],
        "width": fields["intermediate_size"],
    }
    windows = sliding_window_fields(fields, lambda layer: layer % 2 == 0)
    config = build_config(
        fields, GptOssConfig, code="gpt_oss", experts=experts, **bool_fields(fields, "attention_bias") | windows
    )
    return _with_stored_bytes(config)


def _with_stored_bytes(config: GptOssConfig) -> GptOssConfig:
    """Counts the attention in 16 bits, also where there are no files to measure."""
    if not (config.quantization and config.quantizes_only_experts):
        return config
    share = config.mlp_parameters / config.layer_parameters
    stored_bytes = share * MXFP4.bytes_per_weight + (1 - share) * 2
    return msgspec.structs.replace(
        config, quantization=msgspec.structs.replace(config.quantization, stored_bytes=stored_bytes)
    )


READERS: dict[str, ConfigReader] = {"gpt_oss": _gpt_oss}
