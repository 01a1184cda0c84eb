"""Small random wrappers whose towers take whole images, with the inputs that `transformers` makes for them.

Of the whole processors only Gemma 3's works without torchvision. For the others, the placeholders are written here.
"""

from types import SimpleNamespace
from typing import Any, NamedTuple

import pytest
import torch
import transformers

from chaos.live.models import TINY
from kvrelay.bench.shapes import write_tokenizer
from tests.support.families import GEMMA4_MODELS, GEMMA_FAMILIES, QWEN3_5, QWEN3_5_MOE
from tests.support.media_models import LAYERS, saved_with_large_weights


class Family(NamedTuple):
    model_type: str
    text: dict
    vision: dict
    pixels: tuple[str, dict]  # the module of its PIL image processor, and the settings
    outer: dict = {}


def _mrope(*section):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [*section]}}


_QWEN_TOWER = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 4}
_QWEN_TOWER |= {"out_hidden_size": 64, "num_position_embeddings": 25}
_DEEPSTACK = _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}
_QWEN_PIXELS = "qwen2_vl", {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 5000}}
_QWEN3 = {"head_dim": 32, "num_hidden_layers": 3} | _mrope(8, 5, 3)
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_GEMMA4_TOWER = LAYERS | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 2, "position_embedding_size": 256}
_GEMMA4_PIXELS = "gemma4", {"patch_size": 2, "max_soft_tokens": 70}
_BIDIRECTIONAL = GEMMA4_MODELS["31b"] | {"use_bidirectional_attention": "vision"}
FAMILIES = {
    "qwen3_vl": Family("qwen3_vl", _QWEN3, _DEEPSTACK, _QWEN_PIXELS),
    "qwen3_vl_moe": Family("qwen3_vl_moe", _QWEN3 | _EXPERTS, _DEEPSTACK, _QWEN_PIXELS),
    "qwen3_5": Family("qwen3_5", QWEN3_5 | _mrope(2, 1, 1), _QWEN_TOWER, _QWEN_PIXELS),
    "qwen3_5_moe": Family("qwen3_5_moe", QWEN3_5_MOE | _mrope(2, 1, 1), _QWEN_TOWER, _QWEN_PIXELS),
    "gemma3": Family(
        "gemma3",
        GEMMA_FAMILIES["gemma3"],
        LAYERS | {"image_size": 48, "patch_size": 4, "vision_use_head": False},
        ("gemma3", {"size": {"height": 48, "width": 48}}),
        {"mm_tokens_per_image": 36},
    ),
    "gemma4": Family("gemma4", _BIDIRECTIONAL, _GEMMA4_TOWER | {"standardize": True}, _GEMMA4_PIXELS),
    "gemma4-e2b": Family("gemma4", GEMMA4_MODELS["e2b"], _GEMMA4_TOWER | {"use_clipped_linears": True}, _GEMMA4_PIXELS),
    "gemma4_unified": Family(
        "gemma4_unified",
        _BIDIRECTIONAL,
        {"patch_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 80},
        ("gemma4", {"patch_size": 6, "pooling_kernel_size": 1, "max_soft_tokens": 70}),  # its own needs torchvision
    ),
    "mistral3": Family(
        "mistral3",
        {"model_type": "mistral", "sliding_window": None},
        LAYERS | {"model_type": "pixtral", "image_size": 64, "patch_size": 4},
        ("pixtral", {"size": {"longest_edge": 64}, "patch_size": 4}),
    ),
}

# By image processor: the class, the tokens as the family's processor names them, and what its chat template writes
_QWEN_TOKENS = {"image_token": "<|image_pad|>", "start": "<|vision_start|>", "end": "<|vision_end|>"}
_GEMMA3_TOKENS = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
_GEMMA4_TOKENS = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
_PIXTRAL_TOKENS = {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"}
_PROCESSORS = {
    "qwen2_vl": ("Qwen2VL", _QWEN_TOKENS, "<|vision_start|><|image_pad|><|vision_end|>"),
    "gemma3": ("Gemma3", _GEMMA3_TOKENS, "<start_of_image>"),
    "gemma4": ("Gemma4", _GEMMA4_TOKENS, "<|image|>"),
    "pixtral": ("Pixtral", _PIXTRAL_TOKENS, "[IMG]"),
}
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'TAG' if part.type == 'image' else part.text }}{% endfor %}{% endif %};{% endfor %}"
)


class ImageReference(NamedTuple):
    folder: Any
    model: Any
    tokenizer: Any
    pixels: Any
    kind: str

    @property
    def tag(self):
        return _PROCESSORS[self.kind][2]

    def inputs(self, text, images):
        if self.kind == "gemma3":
            processor = transformers.Gemma3Processor(self.pixels, self.tokenizer, image_seq_length=36)
            return processor(text=text, images=images, return_tensors="pt")
        options = {"patch_size": 8} if self.kind == "pixtral" else {}
        inputs = dict(self.pixels(images, return_tensors="pt", **options))
        if self.kind == "gemma4":
            runs = [f"<|image>{'<|image|>' * int(n)}<image|>" for n in inputs.pop("num_soft_tokens_per_image")]
        elif self.kind == "pixtral":
            grids = (inputs["image_sizes"] // 8).tolist()
            runs = [("[IMG]" * x + "[IMG_BREAK]") * (y - 1) + "[IMG]" * x + "[IMG_END]" for y, x in grids]
        else:
            runs = ["<|image_pad|>" * int(n) for n in inputs["image_grid_thw"].prod(1) // 4]
        first, *rest = text.split(self.tokenizer.image_token)
        text = first + "".join(run + after for run, after in zip(runs, rest, strict=True))
        ids = torch.tensor([self.tokenizer.encode(text)])
        types = {"mm_token_type_ids": (ids == self.model.config.image_token_id).long()}
        return inputs | {"input_ids": ids} | ({} if self.kind == "pixtral" else types)

    @torch.inference_mode()
    def greedy(self, inputs, new_tokens):
        inputs = dict(inputs) | {"attention_mask": torch.ones_like(inputs["input_ids"])}
        ids = self.model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False, eos_token_id=None)
        return ids[0, inputs["input_ids"].shape[1] :].tolist()


def _with_causal_global_layers(model, arguments, inputs):
    """Gives a prompt with images the model's own masks, which `generate` uses only with a static cache, if at all."""
    if inputs.get("mm_token_type_ids") is not None:
        embeds = torch.empty(*inputs["input_ids"].shape, 0)
        inputs["attention_mask"] = model.create_masks_for_generate(
            model.config, embeds, None, None, None, inputs["mm_token_type_ids"]
        )
    return arguments, inputs


def image_model(folder, name):
    family = FAMILIES[name]
    if family.model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this release of `transformers` has no {family.model_type}")
    kind, settings = family.pixels
    prefix, tokens, tag = _PROCESSORS[kind]
    write_tokenizer(TINY["vocab_size"] - len(tokens), folder)
    tokenizer = transformers.TokenizersBackend(
        tokenizer_file=str(folder / "tokenizer.json"),
        extra_special_tokens=tokens,
        chat_template=_TEMPLATE.replace("TAG", tag),
    )
    text = {name: value for name, value in (TINY | family.text).items() if name != "family"} | {"pad_token_id": 3}
    outer = family.outer | {"image_token_id": tokenizer.image_token_id, "tie_word_embeddings": False}
    config = transformers.AutoConfig.for_model(
        family.model_type, text_config=text, vision_config=dict(family.vision), **outer
    )
    pixels = getattr(transformers, f"{prefix}ImageProcessorPil")(**settings)
    parts = SimpleNamespace(save_pretrained=lambda to: [each.save_pretrained(to) for each in (tokenizer, pixels)])
    model = saved_with_large_weights(folder, transformers.AutoModelForImageTextToText, config, parts).model
    if name == "gemma4_unified":
        model.register_forward_pre_hook(_with_causal_global_layers, with_kwargs=True)
    return ImageReference(folder, model, tokenizer, pixels, kind)
