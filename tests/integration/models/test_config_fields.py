"""Every config field that `transformers` reads is applied, refused by name, or known not to change an output.

The fields are found in the installed `transformers`, so a release that reads a new one fails here until the field has
values in `TRIED` or a reason in `INERT`.
"""

import dataclasses
import json
import pkgutil
import re
from contextlib import nullcontext, suppress
from importlib import import_module

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from kvrelay.checkpoint import families
from kvrelay.checkpoint.families import read_config, read_fields
from kvrelay.checkpoint.saved_model import find_and_validate, find_checkpoint
from kvrelay.engine.layers.parallel import ParallelGroups
from kvrelay.engine.model_runner import load_models
from kvrelay.protocol.errors import CheckpointError, OperatorError, StartupError
from kvrelay.settings import NodeSettings
from tests.support.config_fields import (
    ABSENT,
    GENERIC,
    OWN,
    config_of,
    fields_read,
    library_model,
    library_outputs,
    loaded,
    our_outputs,
    rope_keys_read,
    save_weights,
    write_config,
)
from tests.support.engine import load

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MIXED = ["sliding_attention", "full_attention"]

# The values that are tried for each field. So are null and leaving the field out.
_TRIED = {
    """is_causal use_bidirectional_attention attention_bias mlp_bias tie_word_embeddings use_sliding_window
    norm_topk_prob rope_interleave mamba_conv_bias mamba_proj_bias scale_embedding is_encoder_decoder
    output_router_logits use_cache do_layer_norm_before _remove_final_layer_norm enable_bias
    layer_norm_elementwise_affine""": [True, False],
    """attention_multiplier embedding_multiplier residual_multiplier logits_scaling attn_logit_softcapping
    final_logit_softcapping""": [0.5, 3, 0],
    """rms_norm_eps layer_norm_eps routed_scaling_factor router_jitter_noise attention_dropout dropout
    activation_dropout encoder_layerdrop layerdrop""": [0.25],
    """num_hidden_layers encoder_layers num_experts_per_tok topk_group sliding_window_pattern mamba_d_conv
    mamba_expand num_channels num_labels number_of_conv_states""": [1, 3],
    "first_k_dense_replace n_shared_experts max_window_layers decoder_sparse_step": [0, 2],
    "num_key_value_heads n_group scale_factor pretraining_tp": [1, 2, 4],
    """num_attention_heads encoder_attention_heads patch_size mamba_chunk_size chunk_size attention_chunk_size
    chunk_size_feed_forward""": [8],
    "num_experts num_local_experts n_routed_experts q_lora_rank": [16, 0],
    """head_dim qk_head_dim qk_nope_head_dim qk_rope_head_dim v_head_dim kv_lora_rank image_size mamba_d_head
    mamba_d_state mamba_n_heads num_mel_bins max_source_positions query_pre_attn_scalar
    original_max_position_embeddings""": [16, 32],
    """hidden_size d_model intermediate_size encoder_ffn_dim ffn_dim moe_intermediate_size shared_intermediate_size
    max_position_embeddings""": [128],
    "hidden_act hidden_activation activation_function": ["gelu", "gelu_pytorch_tanh", "silu", "relu"],
    "image_token_id audio_token_id audio_token_index": [4],
    "full_attention_interval linear_conv_kernel_dim linear_num_key_heads linear_num_value_heads": [1, 2],
    "linear_key_head_dim linear_value_head_dim shared_expert_intermediate_size": [32],
    "hc_count indexer_compress_ratio indexer_kv_heads": [1, 2],
    "o_lora_rank hc_lowrank indexer_budget indexer_head_dim indexer_n_heads": [16, 32],
    "output_gate_type": ["sigmoid", "silu"],
    "ple_layer_ids": [[1], []],
    "conv_kernel n_groups": [1, 4],
    "mamba_head_dim mamba_num_heads ssm_state_size moe_latent_size moe_shared_expert_intermediate_size": [32],
    "mamba_hidden_act mlp_hidden_act": ["silu", "relu2"],
    "use_bias use_conv_bias": [True, False],
    "layer_norm_epsilon hc_eps": [0.25],
    "rope_theta rope_local_base_freq compress_rope_theta": [500.0],
    "text_config vision_config audio_config": [{}],
    "mlp_only_layers attn_layer_indices": [[0], [], [0, 1]],
    "layer_types layers_block_type": [MIXED, MIXED[::-1], MIXED[1:] * 2, ["attention", "mamba"], ["conv"] * 2],
    "rope_parameters rope_scaling": [LINEAR, {"type": "linear", "factor": 4.0}, {}, dict.fromkeys(MIXED, YARN)],
    "architectures": [["AnyModel"], ["AnyForSequenceClassification"]],
    "configuration_files": [["config.4.0.0.json"]],
    "id2label": [{"0": "a", "1": "b", "2": "c"}],
    "kv_sharing_modes": [["store", "reuse"]],
    "index_topk index_head_dim index_n_heads": [16, 64],
    "index_topk_freq index_skip_topk_offset num_shared_experts": [2, 1, 0],
    "index_topk_pattern": ["FS", "SF", ["full", "shared"]],
    "indexer_types": [["full", "shared"], ["shared", "full"]],
    "mlp_layer_types": [["sparse", "dense"], ["sparse"] * 2],
    "compress_rate_csa compress_rate_hca hc_mult hc_sinkhorn_iters num_hash_layers o_groups": [1, 2],
    "compress_rates": [{"compressed_sparse_attention": 2, "heavily_compressed_attention": 5}],
    "compress_ratios": [[0, 4], [128, 4, 0]],
    "expert_dtype": ["fp4"],
    "scoring_func": ["sigmoid", "softmax"],
    "rotary_dim": [8],
    "attention_k_eq_v enable_moe_block use_double_wide_mlp": [True, False],
    "num_global_key_value_heads top_k_experts swiglu_alpha swiglu_limit": [1],
    "global_head_dim hidden_size_per_layer_input vocab_size_per_layer_input": [16, 0],
    "use_qk_norm": [True, False],
    "mamba_n_groups": [1],
    "num_kv_shared_layers": [1, 0],
    "pad_token_id": [7],
    "partial_rotary_factor": [0.25, 1.0],
    "per_layer_config": [{"1": {"skip": ["mlp"]}}, {"1": {"rms_norm_eps": 0.25}}],
    "position_embedding_type": ["rope", "nope", "alibi"],
    "quantization_config": [{"quant_method": "awq"}],
    "sliding_window": [0, 1, 8, 256],
    "time_step_limit mamba_dt_limit": [[0.0, 0.05]],
    "topk_method": ["greedy", "group_limited_greedy", "noaux_tc"],
    "transformers_weights": ["other.safetensors"],
    "vocab_size": [640],
}
TRIED = {name: values for names, values in _TRIED.items() for name in names.split()}
ROPE_TRIED = {
    "rope_type": ["default", "linear", "yarn", "llama3", "dynamic", "proportional"],
    "type": ["linear"],
    "rope_theta": [500.0],
    "factor": [2, 0.5],
    "partial_rotary_factor": [0.25],
    "original_max_position_embeddings": [32],
    "low_freq_factor": [2.0],
    "high_freq_factor": [8.0],
    "beta_fast": [4.0, 0],
    "beta_slow": [2.0],
    "attention_factor": [1.5],
    "mscale": [0.5],
    "mscale_all_dim": [0.5],
    "truncate": [False],
    "short_factor": [[2.0] * 8],
    "long_factor": [[2.0] * 8],
}
INERT = {
    "It only matters in training": """gradient_checkpointing initializer_range initializer_factor init_std
        embedding_initializer_range router_aux_loss_coef z_loss_coefficient problem_type label2id ignore_index""",
    "It chooses what is returned": "output_attentions output_hidden_states return_dict num_logits_to_keep",
    "It chooses among ways to compute the same": """attn_implementation experts_implementation fusion_config dtype
        torch_dtype""",
    "It says where the model came from": "name_or_path transformers_version",
    "It names a checkpoint's own code, which `transformers` does not run by default either": "auto_map",
    "It chooses where an answer stops, and changes no logits": "bos_token_id eos_token_id",
    "It is only validated": "mtp_layer_types num_heads q_head_dim",
    "It is an argument of loading, or of other families' calls, that a config is only asked for": """gguf_file
        vision_aspect_ratio vision_feature_layer vision_feature_select_strategy""",
    "The generic path refuses states that are not `hidden_size` wide": "word_embed_proj_dim",
    "It belongs to the layers that predict further tokens": """mtp mtp_num_hidden_layers
        num_mtp_layers num_nextn_predict_layers""",
    "It is only probed for, to find a nested text model": "decoder generator text_encoder",
    "It belongs to the vision tower of Kimi K2.5 or Mistral 3, which is not loaded": """merge_kernel_size pos_emb_height
        pos_emb_time pos_emb_width projection_hidden_size projection_layer_norm_eps multimodal_projector_bias
        projector_hidden_act""",
    "It belongs to Qwen3.5's vision tower, which is not loaded": """depth in_channels num_position_embeddings
        out_hidden_size spatial_merge_size temporal_patch_size video_token_id vision_end_token_id
        vision_start_token_id""",
    "It belongs to Gemma 4's images and audio, which are refused": """attention_context_left attention_context_right
        attention_invalid_logits_value attention_logit_cap boa_token_id conv_kernel_size eoa_token_index
        gradient_clipping mm_embed_dim mm_posemb_size model_patch_size output_proj_dims pooling_kernel_size
        position_embedding_size residual_weight standardize subsampling_conv_channels use_clipped_linears""",
    "It chooses how `per_layer_config` is read and saved": """allow_global_per_layer_attribute_access
        serialize_explicit_per_layer_config""",
    "It only sets how Nemotron-H is initialized, or is declared and not used": """expand hidden_dropout mamba_dt_max
        mamba_dt_init_floor mamba_dt_min mamba_ssm_cache_dtype moe_shared_expert_overlap mtp_layers_block_type
        rescale_prenorm_residual residual_in_fp32 time_step_floor time_step_max time_step_min use_mamba_kernels""",
    "It belongs to Qwen4's n-gram embeddings, tested apart": """heads_per_ngram ngram_size ngram_vocab_size_base
        make_ngram_vocab_size_divisible_by ple_conv_kernel_size ple_embed_dim seed split_ngram_parts""",
    "It belongs to a wrapper's images, tested apart": """boi_token_id boi_token_index eoi_token_id eoi_token_index
        deepstack_visual_indexes image_token_index mm_tokens_per_image vision_use_head""",
}
INERT_NAMES = {name for names in INERT.values() for name in names.split()}


# These may be refused where the installed `transformers` does not read them: DeepSeek's own code reads the first, and
# only some releases read the others.
READ_ELSEWHERE = {"topk_method", "scoring_func", "num_kv_shared_layers", "kv_sharing_modes"}
# Wrappers whose vision towers are skipped, or are built by `transformers` from the same fields
TEXT_ONLY = {"gemma3", "gemma4", "gemma4_unified", "qwen3_5", "qwen3_5_moe", "kimi_k25", "mistral3"}
TEXT_ONLY |= {"qwen3_vl", "qwen3_vl_moe", "qwen4", "qwen4_moe", "qwen4_exp"}
CLASSIFIER, BARE = ({"architectures": [name]} for name in ("AnyForSequenceClassification", "AnyModel"))


def name_of(path):
    return path.rpartition(".")[2]


def verdict(family, changes, folder):
    """`equal`, `refused`, `no reference` if we serve what `transformers` cannot, or else what is wrong."""
    write_config(config_of(family, changes), folder)
    (folder / "model.safetensors").unlink(missing_ok=True)
    theirs, is_large = None, False
    with suppress(Exception):  # each config and each model fails in its own way
        with torch.device("meta"):
            is_large = library_model(folder).num_parameters() > 500_000
        theirs = None if is_large else library_outputs(loaded(save_weights(folder), folder))
    try:
        if is_large:  # a size has its default, so the config is compared with the one that `transformers` would save
            whole = json.loads(AutoConfig.from_pretrained(folder).to_json_string(use_diff=False))
            return "equal" if read_config(folder).computation() == read_fields(whole).computation() else "wrong default"
        ours = our_outputs(folder)
    except OperatorError as error:
        words = re.findall(r"\w{4,}", str(changes))
        is_named = any(word in str(error).replace(str(folder), "") for word in words)
        return "refused" if is_named or theirs is None else f"refused without its name: {error}"
    if theirs is None or not all(each.isfinite().all() for each in theirs.values()):
        return "no reference"
    wrong = [name for name, each in theirs.items() if not is_close(ours.get(name), each)]
    return f"wrong {' and '.join(wrong)}" if wrong else "equal"


def is_close(ours, theirs):
    return ours is not None and ours.shape == theirs.shape and torch.allclose(ours, theirs, atol=1e-3, rtol=0)


def all_changes(family, paths):
    """One field at a time, and then the fields that only count beside a scaled rope or with another head."""
    text = "text_config." if "text_config" in config_of(family) else ""
    for path in sorted(paths):
        if name_of(path) in TRIED and not (family in TEXT_ONLY and path.startswith("vision_config.")):
            yield from ({path: value} for value in [*TRIED[name_of(path)], None, ABSENT])
    rope = f"{text}rope_parameters" + ".full_attention" * family.startswith(("gemma3", "gemma4"))
    needed = {"llama_4_scaling_beta": 0.3} if family in ("ministral3", "mistral4") else {}
    scalings = (each | needed for each in (LINEAR, YARN, YARN | {"mscale": 1.0, "mscale_all_dim": 2.0}, LLAMA3))
    if family.startswith("gemma4"):  # it has a type of its own, and no default for the base
        scalings = [LINEAR | {"rope_theta": 1e6, "rope_type": name} for name in ("linear", "proportional")]
    for scaled in scalings:
        for key, values in ROPE_TRIED.items():
            for value in [*values, None, ABSENT] if key in scaled else values:
                yield {rope: scaled, f"{rope}.{key}": value}
        for name in "original_max_position_embeddings", "partial_rotary_factor", "rope_theta", "rope_scaling":
            yield from ({rope: scaled, text + name: value} for value in TRIED[name])
    for head in CLASSIFIER, BARE:
        for name in "pad_token_id", "id2label", "num_labels", "is_causal":
            yield from (head | {text + name: value} for value in [*TRIED[name], None, ABSENT])


@pytest.mark.parametrize("family", OWN)
def test_every_field_that_transformers_reads_is_known_and_all_others_are_harmless(family, tmp_path):
    paths = fields_read(family, tmp_path)
    assert {"is_causal", "rope_theta", "hidden_size"} <= set(map(name_of, paths))
    assert {path for path in paths if name_of(path) not in {*TRIED, *INERT_NAMES}} == set()

    text = "text_config." if "text_config" in config_of(family) else ""
    plain = read_fields(config_of(family))
    strays = {name: values[0] for name, values in TRIED.items() if name not in READ_ELSEWHERE}
    strays |= {name: "stray" for name in type(plain).__struct_fields__ if name not in {*TRIED, "model_type", "dtype"}}
    unread = {text + name: value for name, value in strays.items() if text + name not in paths}
    assert [path for path, value in unread.items() if read_fields(config_of(family, {path: value})) != plain] == []


def test_every_family_of_our_own_and_every_key_of_a_rope_is_tried():
    modules = (import_module(each.name) for each in pkgutil.iter_modules(families.__path__, f"{families.__name__}."))
    assert {name for module in modules for name in module.READERS} == {*OWN, "kimi_k2"}, "which has no reference"
    assert rope_keys_read() == set(ROPE_TRIED)


@pytest.mark.long
@pytest.mark.parametrize("family", OWN | GENERIC)
def test_every_field_gives_equal_outputs_or_is_refused_by_name(family, tmp_path):
    assert verdict(family, {}, tmp_path) == "equal"
    changes = {json.dumps(config_of(family, each)): each for each in all_changes(family, fields_read(family, tmp_path))}
    if family == "youtu":  # when it loads this family, `transformers` overwrites the padding token's embedding with 0
        changes = {key: each for key, each in changes.items() if each.get("pad_token_id") in (None, ABSENT)}
    verdicts = {str(each): verdict(family, each, tmp_path) for each in changes.values()}
    assert {name: each for name, each in verdicts.items() if each not in ("equal", "refused", "no reference")} == {}
    assert [*verdicts.values()].count("equal") > len(verdicts) / 3, "too much is refused"


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", BARE | {"is_causal": True}),
        ("qwen3", CLASSIFIER | {"pad_token_id": 7}),
        ("qwen2", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_scaling": YARN, "original_max_position_embeddings": 16}),
        ("llama", {"rope_scaling": LLAMA3, "rope_scaling.original_max_position_embeddings": ABSENT}),
        ("llama", {"partial_rotary_factor": 0.5}),
        ("mixtral", {"num_experts": 16}),
        ("deepseek_v3", {"num_local_experts": 16}),
        ("bamba", {"mamba_conv_bias": None}),
        ("qwen2_audio", {"audio_token_id": 4, "audio_config.num_attention_heads": 8}),
        ("opt", {"_remove_final_layer_norm": True}),
    ],
)
def test_a_field_is_applied_as_in_transformers(family, changes, tmp_path):
    assert verdict(family, changes, tmp_path) == "equal"


@pytest.mark.parametrize(
    ("family", "changes", "name"),
    [
        ("qwen3", BARE | {"is_causal": False}, "is_causal"),
        *((family, {"is_causal": False}, "is_causal") for family in OWN | GENERIC),
        *((family, {"text_config.is_causal": False}, "is_causal") for family in ("gemma3", "smolvlm", "qwen2_audio")),
        ("gemma", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("llama", {"per_layer_config": {"1": {"skip": ["mlp"]}}}, "per_layer_config"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"attention_chunk_size": 8}, "attention_chunk_size"),
        ("llama", {"rope_scaling": YARN, "partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ("llama", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("llama", {"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
        ("qwen3", {"architectures": ["Qwen3ForTokenClassification"]}, "architectures"),
        ("qwen3", {"rope_parameters": {"full_attention": LINEAR}}, "rope_parameters"),
        ("mixtral", {"layer_types": MIXED}, "layer_types"),
        ("granite", {"attention_multiplier": 0}, "attention_multiplier"),
        ("gemma3_text", {"rope_scaling": {"type": "linear", "factor": 8.0}}, "rope_type"),
        ("gemma3_text", {"rope_scaling": YARN | {"truncate": False}}, "truncate"),
    ],
)
def test_a_field_is_refused_by_name_from_the_config_alone(family, changes, name, tmp_path):
    write_config(config_of(family, changes), tmp_path)
    with pytest.raises(CheckpointError, match=rf"not supported: .*`[$.]*{name}`"):
        read_config(tmp_path)


def test_a_draft_model_is_held_to_the_same_rule(tmp_path):
    for name, changes in {"model": {}, "draft": {"is_causal": False}}.items():
        (tmp_path / name).mkdir()
        write_config(config_of("llama", changes), tmp_path / name)
    settings = NodeSettings(model=str(tmp_path / "model"), draft_model=str(tmp_path / "draft"), load_format="dummy")
    with pytest.raises(CheckpointError, match=r"draft/config\.json is not supported: `is_causal`"):
        find_and_validate(settings)


@pytest.mark.long
def test_the_generic_path_hands_on_every_field_that_a_family_declares():
    """Only the fields that choose what a call returns are held back."""
    shared, held_back, served = {each.name for each in dataclasses.fields(PreTrainedConfig)}, set(), 0
    for family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - OWN.keys():
        declared = {each.name for each in dataclasses.fields(CONFIG_MAPPING[family])} - shared
        with suppress(Exception):  # many are refused
            saved = json.loads(CONFIG_MAPPING[family]().to_json_string(use_diff=False))
            held_back |= declared & saved.keys() - json.loads(read_fields(saved).source).keys()
            served += 1
    assert served > 50
    assert held_back <= {"output_router_logits", "output_attentions"}


def with_tensors(family, changes, folder, edit):
    write_config(config_of(family, changes), folder)
    kind, file = save_weights(folder), folder / "model.safetensors"
    tensors = load_file(file)
    save_file(tensors | edit(tensors), file, {"format": "pt"})
    return kind


@pytest.mark.parametrize(("family", "is_served"), [("llama", False), ("olmo2", True)])
def test_a_head_that_is_saved_beside_a_tied_embedding_is_not_skipped(family, is_served, tmp_path):
    def check(change):
        kind = with_tensors(family, tied, tmp_path, lambda saved: {"lm_head.weight": change(saved[embedding])})
        assert is_close(our_outputs(tmp_path)["prefill"], library_outputs(loaded(kind, tmp_path))["prefill"])

    def with_another_last_row(rows):
        return torch.cat([rows[:-1], -rows[-1:]])

    tied, embedding = {"tie_word_embeddings": True}, "model.embed_tokens.weight"
    check(torch.clone)
    with nullcontext() if is_served else pytest.raises(CheckpointError, match="set `tie_word_embeddings` to false"):
        check(with_another_last_row)


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_an_update_does_not_skip_such_a_head_either(family, tmp_path):
    tied = {"tie_word_embeddings": True}
    with_tensors(family, tied, tmp_path, lambda saved: {"lm_head.weight": saved["model.embed_tokens.weight"].clone()})
    sizes = load(tmp_path, device="cpu", kv_tokens=256)[2]
    resident = load_models(find_checkpoint(str(tmp_path)), None, sizes, ParallelGroups()).weights
    resident.check_checkpoint(find_checkpoint(str(tmp_path)))
    with_tensors(family, tied, tmp_path, lambda saved: {"lm_head.weight": -saved["model.embed_tokens.weight"]})
    for attempt in resident.check_checkpoint, resident.load_checkpoint:
        with pytest.raises(CheckpointError, match="set `tie_word_embeddings` to false"):
            attempt(find_checkpoint(str(tmp_path)))


def test_a_model_with_an_adapter_in_its_folder_is_refused(tmp_path):
    write_config(config_of("llama"), tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(CheckpointError, match=r"has an adapter_config\.json.*--lora"):
        read_config(tmp_path)


def test_heads_that_do_not_form_groups_are_refused(tmp_path):
    assert verdict("mistral", {"num_key_value_heads": 3}, tmp_path) == "refused"


def test_fp8_kv_is_refused_for_any_family_whose_keys_have_a_large_bias(tmp_path):
    name, settings = "model.layers.1.self_attn.k_proj.bias", {"device": "cpu", "kv_tokens": 256}
    with_tensors("llama", {"attention_bias": True}, tmp_path, lambda _: {})
    load(tmp_path, kv_dtype="fp8", **settings)
    with_tensors("llama", {"attention_bias": True}, tmp_path, lambda _: {name: -100 * torch.eye(32)[5]})
    load(tmp_path, **settings)
    with pytest.raises(StartupError, match=f"--kv-dtype fp8 .* {name} reaches 100"):
        load(tmp_path, kv_dtype="fp8", **settings)
