"""Model shapes for `--shape`: a folder with a well-known model's config and a generated tokenizer, but no weights."""

import itertools
import json
import string
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:{{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

SHAPES: dict[str, dict[str, Any]] = {
    "llama-8b": {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 128_256,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "dtype": "bfloat16",
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500_000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "max_position_embeddings": 40_960,
        "rms_norm_eps": 1e-6,
        "dtype": "bfloat16",
        "rope_parameters": {"rope_type": "default", "rope_theta": 1_000_000.0},
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "deepseek-v2-lite": {
        "model_type": "deepseek_v2",
        "architectures": ["DeepseekV2ForCausalLM"],
        "vocab_size": 102_400,
        "hidden_size": 2048,
        "intermediate_size": 10_944,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": None,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "max_position_embeddings": 163_840,
        "rms_norm_eps": 1e-6,
        "dtype": "bfloat16",
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 10_000.0,
            "factor": 40.0,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "mscale": 0.707,
            "mscale_all_dim": 0.707,
            "original_max_position_embeddings": 4096,
        },
        "first_k_dense_replace": 1,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1408,
        "norm_topk_prob": False,
        "routed_scaling_factor": 1.0,
        "topk_method": "greedy",
        "n_group": 1,
        "topk_group": 1,
    },
    "granite-4-h-micro": {
        "model_type": "granitemoehybrid",
        "architectures": ["GraniteMoeHybridForCausalLM"],
        "vocab_size": 100_352,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "shared_intermediate_size": 8192,
        "num_local_experts": 0,
        "num_hidden_layers": 40,
        "layer_types": ["full_attention" if layer % 10 == 5 else "linear_attention" for layer in range(40)],
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "mamba_n_heads": 64,
        "mamba_d_state": 128,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "dtype": "bfloat16",
        "tie_word_embeddings": True,
        "embedding_multiplier": 12.0,
        "attention_multiplier": 1 / 64,
        "residual_multiplier": 0.22,
        "logits_scaling": 8.0,
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "architectures": ["GptOssForCausalLM"],
        "vocab_size": 201_088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 24,
        "layer_types": ["sliding_attention", "full_attention"] * 12,
        "sliding_window": 128,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "swiglu_limit": 7.0,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "dtype": "bfloat16",
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 150_000.0,
            "factor": 32.0,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
        "quantization_config": {
            "quant_method": "mxfp4",
            "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
        },
    },
    "gemma-4-31b": {
        "model_type": "gemma4_text",
        "architectures": ["Gemma4ForCausalLM"],
        "vocab_size": 262_144,
        "hidden_size": 5376,
        "intermediate_size": 21_504,
        "num_hidden_layers": 60,
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 10,
        "sliding_window": 1024,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "head_dim": 256,
        "num_global_key_value_heads": 4,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
        "max_position_embeddings": 262_144,
        "dtype": "bfloat16",
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 10_000.0},
            "full_attention": {"rope_type": "proportional", "rope_theta": 1_000_000.0, "partial_rotary_factor": 0.25},
        },
    },
}


def _qwen3_5(family: str, architecture: str, **text: Any) -> dict[str, Any]:
    """The text model in its multimodal wrapper, as published. vLLM knows no other form of it."""
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    shared = {
        "model_type": f"{family}_text",
        "vocab_size": 248_320,
        "num_attention_heads": 16,
        "head_dim": 256,
        "full_attention_interval": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "mamba_ssm_dtype": "float32",  # or vLLM would keep the states in 16 bits
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-6,
        "dtype": "bfloat16",
        "rope_parameters": rope | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
    }
    return {
        "model_type": family,
        "architectures": [architecture],
        "dtype": "bfloat16",
        "text_config": shared | text,
        "vision_config": {"deepstack_visual_indexes": [], "out_hidden_size": text["hidden_size"]},
    }


SHAPES["qwen3.5-9b"] = _qwen3_5(
    "qwen3_5",
    "Qwen3_5ForConditionalGeneration",
    hidden_size=4096,
    intermediate_size=12_288,
    num_hidden_layers=32,
    num_key_value_heads=4,
)
SHAPES["qwen3.6-35b-a3b"] = _qwen3_5(
    "qwen3_5_moe",
    "Qwen3_5MoeForConditionalGeneration",
    hidden_size=2048,
    num_hidden_layers=40,
    num_key_value_heads=2,
    num_experts=256,
    num_experts_per_tok=8,
    moe_intermediate_size=512,
    shared_expert_intermediate_size=512,
)
# The same work, but a token's embedding outweighs all layers. The model repeats itself, so suffix lookup finds drafts.
_ECHO_CONFIG = {
    "model_type": "granite",
    "architectures": ["GraniteForCausalLM"],
    "tie_word_embeddings": True,
    "embedding_multiplier": 10_000.0,
}
SHAPES["llama-8b-echo"] = SHAPES["llama-8b"] | _ECHO_CONFIG | {"attention_multiplier": 128**-0.5}
# With RoPE in every layer, SmolLM3 computes what Llama does. It has no built-in file.
SHAPES["llama-8b-transformers"] = SHAPES["llama-8b"] | {
    "model_type": "smollm3",
    "architectures": ["SmolLM3ForCausalLM"],
    "no_rope_layers": [1] * 32,
    "tie_word_embeddings": False,
}


def _compressed_tensors(layout: str, inputs: dict[str, Any] | None = None, **weights: Any) -> dict[str, Any]:
    groups = {"group_0": {"targets": ["Linear"], "weights": {"symmetric": True} | weights, "input_activations": inputs}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, "ignore": ["lm_head"]}


_FP8: dict[str, Any] = {"type": "float", "num_bits": 8}
# Each is a whole `quantization_config`, so that other servers can draw random weights for the same folder.
# Unless it names its layers, vLLM looks for them in the weight files, and then quantizes none.
_FORMATS: dict[str, dict[str, Any]] = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
    | {"modules_in_block_to_quantize": [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]},
    "fp8": _compressed_tensors(
        "float-quantized", _FP8 | {"strategy": "token", "dynamic": True}, strategy="channel", **_FP8
    ),
    "fp8-block": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
    | {"modules_to_not_convert": ["lm_head"]},
    "int8": _compressed_tensors("pack-quantized", type="int", num_bits=8, strategy="channel"),
    "nvfp4": _compressed_tensors(
        "nvfp4-pack-quantized", type="float", num_bits=4, strategy="tensor_group", group_size=16
    ),
    "mxfp4": _compressed_tensors("mxfp4-pack-quantized", type="float", num_bits=4, strategy="group", group_size=32),
}
_FORMATS_BY_SHAPE = {"llama-8b": [*_FORMATS], "qwen3-30b-a3b": ["gptq", "fp8-block"], "gemma-4-31b": ["fp8"]}
SHAPES |= {
    f"{shape}-{name}": SHAPES[shape] | {"quantization_config": _FORMATS[name]}
    for shape, names in _FORMATS_BY_SHAPE.items()
    for name in names
}
_QWEN3_5_UNQUANTIZED = [
    f"model.language_model.layers.{layer}.{module}"
    for layer in range(40)
    for module in ("mlp.gate", "mlp.shared_expert_gate", *(f"linear_attn.in_proj_{x}" for x in ("a", "b", "ba")))
]
SHAPES["qwen3.6-35b-a3b-fp8-block"] = SHAPES["qwen3.6-35b-a3b"] | {
    "quantization_config": _FORMATS["fp8-block"] | {"modules_to_not_convert": ["lm_head", *_QWEN3_5_UNQUANTIZED]}
}


def write_shape(name: str, folder: Path) -> Path:
    version = {"transformers_version": "5.17.0"}  # or `transformers` warns of an old Mistral tokenizer bug
    (folder / "config.json").write_text(json.dumps(SHAPES[name] | version))
    write_tokenizer(SHAPES[name].get("text_config", SHAPES[name])["vocab_size"], folder)
    (folder / "chat_template.jinja").write_text(_CHAT_TEMPLATE)
    return folder


def write_tokenizer(vocab_size: int, folder: Path) -> None:
    """Writes a byte-level BPE tokenizer: all 256 bytes, then short words. It costs as much as a real one."""
    space, letters = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}", string.ascii_lowercase  # byte-level BPE's space
    words = (space + "".join(word) for size in itertools.count(1) for word in itertools.product(letters, repeat=size))
    tokens = list(itertools.islice(itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words), vocab_size))
    merges = [(word[:-1], word[-1]) for word in tokens[256:]]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
