"""Finds the config fields that `transformers` reads for a family, and compares its outputs with ours."""

import copy
import dataclasses
import inspect
import json
import re
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import numpy as np
import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig, modeling_rope_utils
from transformers.modeling_layers import GenericForSequenceClassification

from chaos.live.models import TINY
from kvrelay.checkpoint.saved_model import find_checkpoint
from kvrelay.engine.batch import HostBatch
from kvrelay.engine.layers.parallel import TensorParallelGroup
from kvrelay.engine.media_encoder import load_media_encoder
from kvrelay.engine.model_forward import ModelForward
from tests.support.deepseek_v4 import DEEPSEEK_V4, HEAVY, SPARSE
from tests.support.engine import greedy_span, load
from tests.support.models import fresh_prompt

ABSENT = "(absent)"
PROMPT = [token % 500 + 10 for token in fresh_prompt(38, seed=1)] + [7, 7]  # it ends in what a case makes padding

_TEXT = {name: value for name, value in TINY.items() if name not in ("bos_token_id", "eos_token_id")}
_TEXT |= {"max_position_embeddings": 256, "pad_token_id": 0}
_WINDOW = {"sliding_window": 12}
_QWEN = _WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_LATENTS = {"kv_lora_rank": 32, "q_lora_rank": 48, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 16}
_LATENTS |= {"num_key_value_heads": 4, "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LATENTS |= {"first_k_dense_replace": 1, "n_group": 4, "topk_group": 2}
_GEMMA = _TEXT | _WINDOW | {"head_dim": 16, "query_pre_attn_scalar": 20}
_GEMMA4_DENSE = _TEXT | _WINDOW | {"head_dim": 16, "global_head_dim": 32, "attention_k_eq_v": True}
_GEMMA4_DENSE["rope_parameters"] = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
_GEMMA4 = _GEMMA4_DENSE | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 640}
_GEMMA4 |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 16}
_DELTA = _TEXT | {"head_dim": 16, "full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 8}
_DELTA_MOE = _DELTA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DELTA_MOE |= {"shared_expert_intermediate_size": 48}
_INDEXED = _TEXT | _LATENTS | {"index_topk": 12, "index_n_heads": 24, "index_head_dim": 32}
_COMPRESSED = {"num_hidden_layers": 2, "layer_types": [SPARSE, HEAVY], "compress_rates": {SPARSE: 4, HEAVY: 8}}
_SCALED = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.3}
_QWEN4 = {"hc_lowrank": 8, "indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 16}
_QWEN4 |= {"indexer_compress_ratio": 4}
_QWEN4_TEXT = {"qwen4": _DELTA | _QWEN4, "qwen4_moe": _DELTA_MOE | _QWEN4, "qwen4_exp": _DELTA_MOE | _QWEN4}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
_VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 16, "patch_size": 4}
_AUDIO = {"d_model": 32, "encoder_ffn_dim": 48, "encoder_layers": 1, "encoder_attention_heads": 2}
_AUDIO |= {"num_mel_bins": 24, "max_source_positions": 8}
_IMAGES = {"text_config": _TEXT, "vision_config": _VISION, "image_token_id": 3}

# The `config.json` of a tiny model of each family that has code of our own, and then of some that have not.
OWN = {
    "llama": _TEXT,
    "granite": _TEXT | {"attention_multiplier": 0.2},
    "mistral": _TEXT | _WINDOW,
    "qwen2": _TEXT | _QWEN,
    "qwen3": _TEXT | _QWEN | {"head_dim": 16},
    "mixtral": _TEXT | _EXPERTS | _WINDOW,
    "granitemoe": _TEXT | _EXPERTS | {"attention_multiplier": 0.2},
    "qwen3_moe": _TEXT | _QWEN | _QWEN_EXPERTS,
    "deepseek_v2": _TEXT | _LATENTS,
    "deepseek_v3": _TEXT | _LATENTS,
    "kimi_k25": {"text_config": _TEXT | _LATENTS, "vision_config": _VISION, "tie_word_embeddings": False},
    "sarvam_mla": _TEXT | _LATENTS,
    "youtu": _TEXT | _LATENTS | {"pad_token_id": None},
    "deepseek_v32": _INDEXED,
    "deepseek_v4": _TEXT | DEEPSEEK_V4 | _COMPRESSED,
    "glm_moe_dsa": _INDEXED,
    "glm4_moe": _TEXT | _LATENTS,
    "glm4_moe_lite": _TEXT | _LATENTS,
    "minimax_m2": _TEXT | _EXPERTS | {"head_dim": 16},
    "ministral3": _TEXT | _WINDOW | {"head_dim": 16, "rope_parameters": _SCALED},
    "mistral4": _TEXT | _LATENTS | {"rope_parameters": _SCALED},
    "mistral3": {"text_config": _TEXT | _WINDOW, "vision_config": _VISION, "tie_word_embeddings": False},
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA | {"sliding_window_pattern": 2},
    "gemma3": {"text_config": _GEMMA | {"sliding_window_pattern": 2}, "vision_config": _VISION},
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4_DENSE,
    "gemma4": {"text_config": _GEMMA4, "tie_word_embeddings": False},
    "gemma4_unified": {"text_config": _GEMMA4_DENSE, "tie_word_embeddings": False},
    "gpt_oss": _TEXT | _EXPERTS | _WINDOW | {"head_dim": 16},
    "granitemoehybrid": _TEXT
    | _MAMBA
    | _EXPERTS
    | {"layer_types": ["mamba", "attention"], "position_embedding_type": "rope", "attention_multiplier": 0.2}
    | {"shared_intermediate_size": 80},
    "bamba": _TEXT | _MAMBA | {"attn_layer_indices": [1]},
    "nemotron_h": _TEXT
    | {"hybrid_override_pattern": "MEM*-", "head_dim": 16, "mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2}
    | {"ssm_state_size": 16, "chunk_size": 16, "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 48},
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA_MOE,
    "qwen3_5": {"text_config": _DELTA, "vision_config": _QWEN_VISION},
    "qwen3_5_moe": {"text_config": _DELTA_MOE, "vision_config": _QWEN_VISION},
    "qwen3_vl": {"text_config": _TEXT | {"head_dim": 16}, "vision_config": _QWEN_VISION},
    "qwen3_vl_moe": {"text_config": _TEXT | _QWEN_EXPERTS, "vision_config": _QWEN_VISION},
    "qwen3_next": _DELTA_MOE,
    **{f"{name}_text": text for name, text in _QWEN4_TEXT.items()},
    **{name: {"text_config": text, "vision_config": _QWEN_VISION} for name, text in _QWEN4_TEXT.items()},
    "idefics3": _IMAGES,
    "smolvlm": _IMAGES,
    "qwen2_audio": {"text_config": _TEXT | {"model_type": "qwen2"}, "audio_config": _AUDIO, "audio_token_index": 3},
}
GENERIC = {
    "olmo2": _TEXT,
    "gemma": _TEXT | {"head_dim": 16},
    "opt": _TEXT | {"num_key_value_heads": 4, "ffn_dim": 96, "init_std": 0.25},
}

_HEADS = {"Model": "AutoModel", "ForSequenceClassification": "AutoModelForSequenceClassification"}
_WITH_MEDIA = {"idefics3": "AutoModelForImageTextToText", "smolvlm": "AutoModelForImageTextToText"}
_WITH_MEDIA |= {"qwen2_audio": "AutoModelForSeq2SeqLM"}
_TEXT_ONLY = "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", *_QWEN4_TEXT, "kimi_k25", "mistral3"
_WRAPPERS = _WITH_MEDIA | dict.fromkeys(_TEXT_ONLY, "AutoModelForImageTextToText")
_ATTRIBUTE = re.compile(r"""config\.(\w+)\b(?!\()|attr\((?:self\.)?config, "(\w+)\"""")
_KEYWORD = re.compile(r"""kwargs(?:\.get\(|\.pop\(|\[)"(\w+)"|"(\w+)" in kwargs""")
_KEY = re.compile(r'"(\w+)" in config_dict(?!\[)')
_ROPE_KEY = re.compile(r"""rope_param\w*(?:\[layer_type\])?(?:\.get\(|\.setdefault\(|\[)"(\w+)\"""")


def config_of(family, changes=()):
    """A change is a dotted path, such as `text_config.head_dim`, and its value."""
    fields = json.loads(json.dumps((OWN | GENERIC)[family] | {"model_type": family}))
    for path, value in dict(changes).items():
        *parents, name = path.split(".")
        within = fields
        for parent in parents:
            within = within.setdefault(parent, {})
        within[name] = copy.deepcopy(value)
        if value == ABSENT:
            del within[name]
    return fields


def write_config(fields, folder):
    (folder / "config.json").write_text(json.dumps(fields))


def library_model(folder):
    """The model that `transformers` makes of the folder's config, with its weights on the current device."""
    config = AutoConfig.from_pretrained(folder)
    name = (config.architectures or ["ForCausalLM"])[0]
    kind = next((kind for end, kind in _HEADS.items() if name.endswith(end)), "AutoModelForCausalLM")
    if config.model_type == "mistral4" and kind == "AutoModelForCausalLM":  # which does not list it
        kind = "AutoModelForPreTraining"
    if kind == "AutoModelForCausalLM" or config.model_type in _WITH_MEDIA:
        kind = _WRAPPERS.get(config.model_type, kind)
    return getattr(transformers, kind).from_config(config, dtype=torch.float32, attn_implementation="eager").eval()


@torch.no_grad()
def save_weights(folder):
    """Saves random weights for the folder's config, which stays as it is, and returns the model's class."""
    text, noise = (folder / "config.json").read_text(), torch.Generator().manual_seed(0)
    model = library_model(folder)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.normal_(float(tensor.dim() == 1 and name.endswith("weight")), 0.2, generator=noise)
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder)
    (folder / "config.json").write_text(text)
    return type(model)


def loaded(kind, folder):
    """With the config class of the `model_type`, which is not the model's own if families share their code."""
    return kind.from_pretrained(
        folder, config=AutoConfig.from_pretrained(folder), dtype=torch.float32, attn_implementation="eager"
    )


@torch.no_grad()
def library_outputs(model):
    """What the model gives for `PROMPT`, and for a piece of media. Decoding reads more of a config than prefill."""
    ids = torch.tensor([PROMPT])
    outputs = {"prefill": model(input_ids=ids, use_cache=False, return_dict=True)[0][0]}
    if model.can_generate():
        kept = model(input_ids=ids[:, :-1], use_cache=True, return_dict=True).past_key_values
        last = {"input_ids": ids[:, -1:], "position_ids": torch.tensor([[len(PROMPT) - 1]])}
        outputs["decode"] = model(**last, past_key_values=kept, use_cache=True, return_dict=True).logits[0, 0]
    if model.config.model_type in _WITH_MEDIA:
        outputs |= _library_media(model)
    return outputs


def _library_media(model):
    config, seen = model.config, {}
    if config.model_type == "qwen2_audio":
        audio, placeholder, projector = config.audio_config, config.audio_token_id, model.model.multi_modal_projector
        frames, rows = _values(audio.num_mel_bins, 2 * audio.max_source_positions), audio.max_source_positions // 2
        inputs = {"input_features": frames[None], "feature_attention_mask": torch.ones(1, frames.shape[1]).long()}
    else:
        placeholder, projector, rows = config.image_token_id, model.model.connector, model.model.image_seq_len
        side = config.vision_config.image_size
        inputs = {"pixel_values": (_pixels(side).permute(2, 0, 1) / 100)[None, None]}
    ids = torch.tensor([[placeholder] * rows])
    with projector.register_forward_hook(lambda _module, _inputs, output: seen.update(media=output[0])):
        model(input_ids=ids, attention_mask=torch.ones_like(ids), return_dict=True, **inputs)
    return seen | {"placeholder": torch.tensor(placeholder)}


@torch.inference_mode()
def our_outputs(folder):
    model, memory, sizes = load(folder, dtype="float32", kv_tokens=256, step_tokens=64, device="cpu")
    config, pages, tokens = model.config, np.arange(sizes.pages, dtype=np.int32), torch.zeros(4, dtype=torch.int32)
    passes = ModelForward(model, memory.stores, tokens, tokens.clone(), torch.empty(1, config.vocab_size))
    steps = []
    for start, end in (0, len(PROMPT) - 1), (len(PROMPT) - 1, len(PROMPT)):
        span = greedy_span(sizes, PROMPT, start, end, pages)
        layout = HostBatch([span], sizes.page_size)
        layout.needs_all_rows = True
        steps.append(passes.run(layout))
    states = torch.cat(steps)
    if config.head != "tokens":
        return {
            "prefill": states[config.classified_position(PROMPT)] @ model.classifier_weight.T
            if config.labels
            else states
        }
    logits = model.compute_logits(states)
    outputs = {"prefill": logits, "decode": logits[-1]}
    if (encoder := config.media_encoder) and not config.image_encoder:
        tower = load_media_encoder(find_checkpoint(str(folder)), sizes, TensorParallelGroup()).tower
        outputs |= {"media": tower(_piece(encoder)[None], None)[0], "placeholder": torch.tensor(encoder.placeholder)}
    return outputs


def _piece(encoder):
    if encoder.family == "qwen2_audio":
        frames = torch.nn.functional.pad(_values(encoder.num_mel_bins, 2 * encoder.positions), (0, 1))
        return frames.T.flatten().view(torch.uint8)
    scales = torch.tensor([0.01] * 3 + [0] * 3).view(torch.uint8)
    return torch.cat([scales, _pixels(encoder.image_size).flatten()])


def _values(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _pixels(side):
    return (_values(side, side, 3) * 30 + 128).clamp(0, 255).to(torch.uint8)


def fields_read(family, folder):
    """The dotted paths of the fields that `transformers` reads for the family.

    These are the attributes that are asked of a config while a tiny model is loaded and run, be they set or not; the
    ones that the model's source names on any branch; and the keys that a config takes under its own or another name.
    """
    write_config(config_of(family), folder)
    kind = save_weights(folder)
    with _recording() as asked:
        library_outputs(model := loaded(kind, folder))
    nested = {
        f"{name}.": getattr(model.config, name) for name in model.config.sub_configs if getattr(model.config, name)
    }
    paths = set()
    for prefix, config in ({"": model.config} | nested).items():
        parts = {type(part) for part in model.modules() if getattr(part, "config", None) is config}
        names = {name for owner, name in asked if owner is type(config)} | _keys_taken(type(config))
        if config is model.config.get_text_config():
            sources = {*map(inspect.getmodule, parts), GenericForSequenceClassification}
            names |= {name for source in sources for name in _named(_ATTRIBUTE, source)}
        paths |= {prefix + name for name in names if _is_field(type(config), name)}
    return paths


def rope_keys_read():
    """The keys within `rope_parameters` that the shared code of `transformers` reads."""
    return _named(_ROPE_KEY, modeling_rope_utils)


@contextmanager
def _recording():
    asked, original = set(), PreTrainedConfig.__getattribute__

    def recorded(config, name):
        asked.add((type(config), name))
        return original(config, name)

    with patch.object(PreTrainedConfig, "__getattribute__", recorded):
        yield asked


def _keys_taken(kind):
    readers = kind.__post_init__, PreTrainedConfig.__post_init__, kind.convert_rope_params_to_dict
    loaders = PreTrainedConfig.get_config_dict.__func__, AutoConfig.from_pretrained.__func__
    keywords = {name for reader in readers for name in _named(_KEYWORD, reader)}
    keywords |= {name for loader in loaders for name in _named(_KEY, loader)}
    return keywords | {*kind.attribute_map, *kind.attribute_map.values()} | _declared(kind)


@cache
def _named(pattern, code):
    return {match[match.lastindex] for match in pattern.finditer(inspect.getsource(code))}


@cache
def _declared(kind):
    return {field.name for field in dataclasses.fields(kind)}


def _is_field(kind, name):
    """Methods, constants of the class and private state are not fields of a `config.json`."""
    member = inspect.getattr_static(kind, name, None)
    is_settable = isinstance(member, property) and member.fset is not None
    return name in _declared(kind) or (not name.startswith("_") and (is_settable or not hasattr(kind, name)))
