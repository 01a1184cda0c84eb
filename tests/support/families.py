"""Small random models of the MoE, DeepSeek, Gemma and Mamba families, and of some for the Transformers backend."""

from copy import deepcopy

import pytest
import torch

from tests.support.models import VOCAB, random_model

_QWEN3_MOE = {
    "family": "qwen3_moe",
    "head_dim": 32,
    "num_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
}
MOE_FAMILIES = {
    "mixtral": {"family": "mixtral"},
    "qwen3": _QWEN3_MOE | {"norm_topk_prob": True},
    "qwen3-partly-dense": _QWEN3_MOE | {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "granite": {
        "family": "granitemoe",
        "num_experts_per_tok": 4,
        "tie_word_embeddings": True,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.25,
        "logits_scaling": 2.0,
    },
}

_MLA = {"kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 16}
_DEEPSEEK_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
}
_DEEPSEEK_GROUPS = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
DEEPSEEK_V2 = {"family": "deepseek_v2", "num_key_value_heads": 4, "q_lora_rank": None, **_MLA, **_DEEPSEEK_EXPERTS}
DEEPSEEK_V3 = DEEPSEEK_V2 | _DEEPSEEK_GROUPS | {"family": "deepseek_v3", "q_lora_rank": 48}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 64}
DEEPSEEK_DENSE = {"first_k_dense_replace": 2}
DEEPSEEK_MODELS = {
    "v2-lite": DEEPSEEK_V2 | {"rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    "v2": DEEPSEEK_V2
    | _DEEPSEEK_GROUPS
    | {"q_lora_rank": 48, "topk_method": "group_limited_greedy", "rms_norm_eps": 0.01},
    "v2-dense-biased": DEEPSEEK_V2 | DEEPSEEK_DENSE | {"attention_bias": True, "mlp_bias": True},
    "v3": DEEPSEEK_V3 | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}},
    "v3-biased-in-halves": DEEPSEEK_V3 | {"attention_bias": True, "rope_interleave": False, "norm_topk_prob": False},
}
DEEPSEEK_PAGE_BYTES = 16 * 2 * (32 + 16) * 4  # tokens, layers, latent and rotated key, float32

_SMALL_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 24, "num_hidden_layers": 3}
_GEMMA3 = _SMALL_GEMMA | {
    "sliding_window_pattern": 3,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "final_logit_softcapping": 5.0,
}
GEMMA_FAMILIES = {
    "gemma2": {"family": "gemma2", "attn_logit_softcapping": 4.0, "final_logit_softcapping": 5.0} | _SMALL_GEMMA,
    "gemma3": {"family": "gemma3_text"} | _GEMMA3,
}

_GEMMA4 = {"family": "gemma4_text", "head_dim": 16, "global_head_dim": 32, "sliding_window": 24}
_GEMMA4 |= {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 5.0, "initializer_range": 0.1}
_LOCAL_AND_GLOBAL = ["sliding_attention", "full_attention"]
GEMMA4_MODELS = {
    "31b": _GEMMA4 | {"num_hidden_layers": 3, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "26b": _GEMMA4
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32},
    "e2b": _GEMMA4
    | {"num_hidden_layers": 5, "layer_types": ["sliding_attention", *_LOCAL_AND_GLOBAL * 2]}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "tie_word_embeddings": True}
    | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCAB},
}
GPT_OSS = {"family": "gpt_oss", "head_dim": 16, "sliding_window": 24, "num_local_experts": 6, "num_experts_per_tok": 2}

MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 32, "num_hidden_layers": 3}
GRANITE_HYBRID = MAMBA | {
    "family": "granitemoehybrid",
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_local_experts": 0,
    "shared_intermediate_size": 80,
    "attention_multiplier": 0.2,
}
BAMBA = MAMBA | {"family": "bamba", "attn_layer_indices": [1]}
NEMOTRON_H = {
    "family": "nemotron_h",
    "hybrid_override_pattern": "M-M*-",
    "head_dim": 32,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 32,
    "time_step_min": 1e-9,  # older releases of `transformers` raise a prompt's time steps to this
    "time_step_floor": 1e-3,
    "initializer_range": 0.1,
}
NEMOTRON_3 = NEMOTRON_H | {"hybrid_override_pattern": "MEM*E", "moe_intermediate_size": 32, "n_group": 2}
NEMOTRON_3 |= {"moe_shared_expert_intermediate_size": 64, "routed_scaling_factor": 2.5}
NEMOTRON_3_LATENT = NEMOTRON_3 | {"moe_latent_size": 32}

QWEN3_5 = {
    "family": "qwen3_5_text",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_QWEN3_5_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN3_5_MOE = QWEN3_5 | _QWEN3_5_EXPERTS | {"family": "qwen3_5_moe_text", "shared_expert_intermediate_size": 64}
QWEN3_NEXT = QWEN3_5_MOE | {"family": "qwen3_next", "mlp_only_layers": [1], "norm_topk_prob": False}
_QWEN4 = {"hc_lowrank": 12, "indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 32}
_QWEN4 |= {"hc_count": 4, "indexer_budget": 24, "indexer_compress_ratio": 4, "initializer_range": 0.15}
QWEN4 = QWEN3_5 | _QWEN4 | {"family": "qwen4_text"}
QWEN4_MOE = QWEN3_5_MOE | _QWEN4 | {"family": "qwen4_moe_text"}
QWEN4_NGRAMS = QWEN4_MOE | {"family": "qwen4_exp_text", "ple_layer_ids": [3], "eos_token_id": 7}
QWEN4_NGRAMS |= {"ngram_vocab_size_base": 50, "split_ngram_parts": 5}

LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0}
GENERIC_FAMILIES = {
    "olmo2": {},
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 256, "sliding_window": 24},
    "gpt2": {"num_key_value_heads": 4, "scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": True},
    "cohere2": {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]},
}
MORE_GENERIC_FAMILIES = {
    "gpt_neox": {"num_key_value_heads": 4, "rope_parameters": DYNAMIC},
    "opt": {"num_key_value_heads": 4, "init_std": 0.25},
    "olmo3": {"sliding_window": 24, "num_hidden_layers": 4},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "gemma": {"head_dim": 24},
    "gpt_bigcode": {"num_key_value_heads": 1},
    "granite_swa": {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen2_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    | {"shared_expert_intermediate_size": 64},
    "laguna": {"num_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "num_attention_heads_per_layer": [4, 8]},
    "minicpm3": {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 32, "v_head_dim": 16}
    | {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16},
    **{family: {} for family in ("starcoder2", "cohere", "smollm3", "phi", "stablelm", "glm4", "nemotron")},
}


def random_deepseek(**options):
    model = random_model(**options)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.1)
    return model


def random_gemma(**options):
    return random_model(attn_implementation="eager", **options)


def random_gemma4(**options):
    model = random_gemma(**deepcopy(options))
    for layer in model.model.layers:
        layer.layer_scalar.uniform_(0.5, 1.5)
    return model


@torch.no_grad()
def random_gpt_oss(**options):
    """Its biases are not zero, and its activations reach the limit that they are clamped to."""
    model = random_model(attn_implementation="eager", **GPT_OSS | options)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.normal_(0, 4 if "gate_up" in name else 0.2)
    return model


def random_hybrid(**config):
    """A hybrid whose recurrent heads remember from one token to hundreds. By default, all would forget within a few."""
    model = random_model(**config)
    if config.get("mamba_n_groups", 1) > 1 and not any(hasattr(module, "group_size") for module in model.modules()):
        pytest.skip("this transformers normalises all of Mamba's groups as one")
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.copy_(torch.linspace(-6, 1, len(parameter)))
            elif name.endswith("dt_bias"):
                parameter -= 3
            elif name.endswith("ple.conv1d.weight"):  # it starts as 0
                parameter.normal_(0, 0.3)
    return model


def random_generic(family, **options):
    options = (GENERIC_FAMILIES | MORE_GENERIC_FAMILIES).get(family, {}) | options
    return random_model(family, **{"attn_implementation": "eager", "pad_token_id": 0} | deepcopy(options))
