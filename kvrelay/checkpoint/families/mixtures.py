"""The families that are Llama but for a mixture of experts: Mixtral, Qwen3-MoE and Granite MoE."""

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.fields import Fields, Reader, convert, multipliers, present, require, windows


def _read(fields: Fields, scales: Fields | None = None, **experts: object) -> ModelConfig:
    require(fields, hidden_act="silu")
    implied = {
        "layers": list(range(fields["num_hidden_layers"])),
        "count": fields["num_local_experts"],
        "per_token": fields["num_experts_per_tok"],
        "width": fields["intermediate_size"],
    }
    settled = implied | experts
    others = windows(fields, lambda _: True) | (scales or {})
    return convert(
        fields, ModelConfig, code="llama", mlp_bias=False, experts=settled if settled["layers"] else None, **others
    )


def _mixtral(saved: Fields) -> ModelConfig:
    defaults = {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
    return _read(present(saved | {"attention_bias": False}, num_local_experts=8, num_experts_per_tok=2, **defaults))


def _granite(saved: Fields) -> ModelConfig:
    fields = present(saved | {"sliding_window": None}, num_local_experts=8, num_experts_per_tok=2)
    return _read(fields, multipliers(fields))


def _qwen3(saved: Fields) -> ModelConfig:
    window = saved.get("sliding_window", 4096) if saved.get("use_sliding_window") else None
    defaults = {"num_local_experts": saved.get("num_experts", 128), "num_experts_per_tok": 8, "num_key_value_heads": 4}
    fields = present(saved | {"sliding_window": window}, moe_intermediate_size=768, **defaults)
    dense, step = fields.get("mlp_only_layers", ()), fields.get("decoder_sparse_step", 1)
    if step < 1:
        raise ValueError(f"`decoder_sparse_step` must be at least 1, not {step}")
    layers = [n for n in range(step - 1, fields["num_hidden_layers"], step) if n not in dense]
    return _read(
        fields,
        layers=layers if fields["num_local_experts"] else [],
        width=fields["moe_intermediate_size"],
        normalized=fields.get("norm_topk_prob", False),
    )


READERS: dict[str, Reader] = {"mixtral": _mixtral, "granitemoe": _granite, "qwen3_moe": _qwen3}
