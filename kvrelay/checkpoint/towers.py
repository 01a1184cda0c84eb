"""Configs of the vision towers that multimodal wrappers have beside their text models.

A node builds a tower with the code of `transformers`. What is read here is what routers, the scheduler and the sizing
of memory need to know without it.
"""

import json
import math
from collections.abc import Callable

import msgspec

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.hf_config import ConfigFields, ConfigReader, require, resolve_aliases, with_defaults
from kvrelay.checkpoint.media_encoders import ImageEncoderConfig
from kvrelay.checkpoint.rope import rope_fields

MAX_IMAGE_FEATURES = 4096  # a larger image is scaled down, which bounds the tower's memory
GEMMA4_FEATURES = 70, 140, 280, 560, 1120  # the budgets that its processor can have

_SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "patch_size"
_PROJECTOR_FIELDS = "mm_tokens_per_image", "projector_hidden_act", "multimodal_projector_bias", "spatial_merge_size"

# From the wrapper's fields and the text model's config, the fields of an `ImageEncoderConfig`.
TowerReader = Callable[[ConfigFields, ModelConfig], ConfigFields]


def with_tower(read_text: ConfigReader, read_tower: TowerReader, image_token: int) -> ConfigReader:
    """The reader of a wrapper. Without a `vision_config`, or an image token in its vocabulary, it takes only text."""

    def read(saved: ConfigFields) -> ModelConfig:
        text = read_text(saved)
        placeholder = saved.get("image_token_id", saved.get("image_token_index", image_token))
        if saved.get("vision_config") is None or placeholder is None or placeholder >= text.vocab_size:
            return text
        # A projector reads two fields of the text model. No checkpoint has a say in which code is run.
        vision = {name: value for name, value in saved["vision_config"].items() if "_implementation" not in name}
        source = with_defaults({name: saved.get(name) for name in _PROJECTOR_FIELDS}) | {
            "vision_config": vision,
            "text_config": {"hidden_size": text.hidden_size, "rms_norm_eps": text.rms_norm_eps},
        }
        fields = read_tower(saved, text) | {
            "family": saved["model_type"],
            "placeholder": placeholder,
            "output_size": text.hidden_size,
            "source": json.dumps(source, sort_keys=True),
        }
        return msgspec.structs.replace(text, media_encoder=msgspec.convert(fields, ImageEncoderConfig))

    return read


def qwen_tower(mrope_section: tuple[int, int, int], deepstack: tuple[int, ...] | None) -> TowerReader:
    """The tower of Qwen3-VL, and without `deepstack` that of Qwen3.5. The arguments are the family's defaults."""

    def read(saved: ConfigFields, text: ModelConfig) -> ConfigFields:
        given = resolve_aliases(saved["vision_config"], num_hidden_layers="depth", num_attention_heads="num_heads")
        vision = with_defaults(given, depth=27, num_heads=16, out_hidden_size=3584, spatial_merge_size=2)
        require(vision, in_channels=3, out_hidden_size=text.hidden_size)
        sizes = _sizes(vision, 1152, 4304, vision["depth"], vision["num_heads"], 16)
        taps = () if deepstack is None else vision.get("deepstack_visual_indexes", deepstack)
        if (extra := len(set(taps) & set(range(vision["depth"])))) >= text.num_hidden_layers:
            raise ValueError("`deepstack_visual_indexes` must be fewer than the layers of the text model")
        hidden, merged = sizes["hidden_size"], vision["spatial_merge_size"] ** 2
        inputs = 3 * vision.get("temporal_patch_size", 2) * sizes["patch_size"] ** 2
        mergers = (1 + len(taps)) * merged * (merged * hidden + text.hidden_size)
        outer = hidden * (inputs + vision.get("num_position_embeddings", 2304) + mergers)
        rope = rope_fields({"max_position_embeddings": 1} | with_defaults(saved["text_config"]))
        return sizes | {
            "tower": "qwen",
            "merged": merged,
            "positions": merged * MAX_IMAGE_FEATURES,
            "tower_parameters": _layer_parameters(sizes, mlp_matrices=2) + outer,
            "deepstack": extra,
            "mrope_section": rope.get("mrope_section", mrope_section),
        }

    return read


def gemma3_tower(saved: ConfigFields, text: ModelConfig) -> ConfigFields:
    """SigLIP, whose patches are pooled into `mm_tokens_per_image` features."""
    vision = with_defaults(saved["vision_config"], image_size=224)
    require(vision, model_type="siglip_vision_model", num_channels=3)
    sizes, side = _sizes(vision, 768, 3072, 12, 12, 16), math.isqrt(features := saved.get("mm_tokens_per_image", 256))
    patches, rest = divmod(vision["image_size"], sizes["patch_size"])
    if rest or side**2 != features or patches % side:
        raise ValueError(f"`mm_tokens_per_image` {features} and `patch_size` must divide `image_size` into squares")
    outer = sizes["hidden_size"] * (3 * sizes["patch_size"] ** 2 + patches**2 + text.hidden_size)
    return sizes | {
        "tower": "gemma3",
        "merged": (patches // side) ** 2,
        "positions": patches**2,
        "tower_parameters": _layer_parameters(sizes, mlp_matrices=2) + outer,
        "fixed_side": side,
        "bidirectional": "all",
    }


def gemma4_tower(saved: ConfigFields, text: ModelConfig) -> ConfigFields:
    vision = with_defaults(saved["vision_config"], position_embedding_size=10_240, pooling_kernel_size=3)
    sizes, merged = _sizes(vision, 768, 3072, 16, 12, 16), vision["pooling_kernel_size"] ** 2
    outer = 3 * sizes["patch_size"] ** 2 + 2 * vision["position_embedding_size"] + text.hidden_size
    features = _gemma4_features(vision["position_embedding_size"] // vision["pooling_kernel_size"])
    return sizes | {
        "tower": "gemma4",
        "merged": merged,
        "positions": merged * features,
        "tower_parameters": _layer_parameters(sizes, mlp_matrices=3) + sizes["hidden_size"] * outer,
        "bidirectional": _gemma4_bidirectional(saved, default=None),
        "pad_token_id": saved["text_config"].get("pad_token_id") or 0,
    }


def gemma4_unified_tower(saved: ConfigFields, text: ModelConfig) -> ConfigFields:
    """The 12B model has no layers for images: it projects the pixels of each feature."""
    vision = with_defaults(saved["vision_config"], mm_embed_dim=3840, mm_posemb_size=1120)
    side, hidden = vision.get("patch_size", 16) * vision.get("pooling_kernel_size", 3), vision["mm_embed_dim"]
    return dict(zip(_SIZES, (hidden, 3 * side**2, 0, 1, side), strict=True)) | {
        "tower": "gemma4_unified",
        "merged": 1,
        "positions": _gemma4_features(vision["mm_posemb_size"]),
        "tower_parameters": hidden * (3 * side**2 + 2 * vision["mm_posemb_size"] + text.hidden_size),
        "bidirectional": _gemma4_bidirectional(saved, default="vision"),
    }


def pixtral_tower(saved: ConfigFields, text: ModelConfig) -> ConfigFields:
    vision = with_defaults(saved["vision_config"], image_size=1024)
    require(vision, model_type="pixtral", num_channels=3)
    require(with_defaults(saved), vision_feature_layer=-1)
    sizes, merge = _sizes(vision, 1024, 4096, 24, 16, 16), saved.get("spatial_merge_size", 2)
    side = min(-(-vision["image_size"] // (merge * sizes["patch_size"])), math.isqrt(MAX_IMAGE_FEATURES))
    hidden = sizes["hidden_size"]
    outer = hidden * (3 * sizes["patch_size"] ** 2 + merge**2 * hidden + text.hidden_size) + text.hidden_size**2
    return sizes | {
        "tower": "pixtral",
        "merged": merge**2,
        "positions": (merge * side) ** 2,
        "tower_parameters": _layer_parameters(sizes, mlp_matrices=3) + outer,
    }


def _sizes(vision: ConfigFields, *defaults: int) -> ConfigFields:
    """`defaults` are in the order of `_SIZES`."""
    return {name: vision.get(name, default) for name, default in zip(_SIZES, defaults, strict=True)}


def _layer_parameters(sizes: ConfigFields, mlp_matrices: int) -> int:
    hidden = sizes["hidden_size"]
    return int(sizes["num_hidden_layers"] * hidden * (4 * hidden + mlp_matrices * sizes["intermediate_size"]))


def _gemma4_features(positions: int) -> int:
    """The most features of an image. All may be in one line, and each needs a learned position."""
    return min(positions, GEMMA4_FEATURES[-1])


def _gemma4_bidirectional(saved: ConfigFields, default: str | None) -> str | None:
    return "local" if saved["text_config"].get("use_bidirectional_attention", default) == "vision" else None
