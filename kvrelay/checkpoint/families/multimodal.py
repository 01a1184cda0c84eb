"""Configs of the multimodal families: Idefics3 and SmolVLM for images and video, and Qwen2-Audio for audio."""

import msgspec

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.families import llama
from kvrelay.checkpoint.hf_config import (
    ConfigFields,
    ConfigReader,
    require,
    require_plain_decoder,
    resolve_aliases,
    with_defaults,
)
from kvrelay.checkpoint.media_encoders import AudioEncoderConfig, MediaEncoderConfig, VisionEncoderConfig

# What is nested in a config is often saved without the fields that have their defaults.
_TEXT_SHAPE = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_TEXT: dict[str, ConfigFields] = {
    "llama": {"vocab_size": 32_000, "intermediate_size": 11_008, "max_position_embeddings": 2048},
    "qwen2": {"vocab_size": 151_936, "intermediate_size": 22_016, "max_position_embeddings": 32_768},
}
_VISION = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16}
_VISION_INPUT = {"image_size": 224, "patch_size": 32}
_AUDIO_ALIASES = {
    "hidden_size": "d_model",
    "intermediate_size": "encoder_ffn_dim",
    "num_hidden_layers": "encoder_layers",
    "num_attention_heads": "encoder_attention_heads",
}


def _text_config(saved: ConfigFields, family: str) -> ModelConfig:
    require_plain_decoder(nested := dict(saved.get("text_config") or {}))
    text = with_defaults(nested, model_type=family)
    if (family := text["model_type"]) not in _TEXT:
        raise ValueError(f"the `model_type` in `text_config` must be {' or '.join(_TEXT)}, not {family!r}")
    shared = "dtype", "torch_dtype", "tie_word_embeddings", "quantization_config"
    outer = with_defaults({name: saved.get(name) for name in shared})
    return llama.READERS[family](_TEXT_SHAPE | _TEXT[family] | text | outer | {"architectures": ()})


def _with_encoder(
    text: ModelConfig, saved: ConfigFields, fields: ConfigFields, kind: type[MediaEncoderConfig]
) -> ModelConfig:
    encoder = msgspec.convert(fields | {"family": saved["model_type"], "output_size": text.hidden_size}, kind)
    if encoder.placeholder >= text.vocab_size:
        raise ValueError(f"the token that stands for media, {encoder.placeholder}, is outside the vocabulary")
    return msgspec.structs.replace(text, media_encoder=encoder)


def _idefics3(saved: ConfigFields) -> ModelConfig:
    defaults = _VISION | _VISION_INPUT | {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
    vision, scale = with_defaults(dict(saved.get("vision_config") or {}), **defaults), saved.get("scale_factor", 2)
    require(vision, num_channels=3)
    if (side := vision["image_size"] // vision["patch_size"]) % scale:
        raise ValueError(f"`scale_factor` {scale} does not divide a side of {side} patches")
    vision |= {"placeholder": saved.get("image_token_id", 128_257), "scale_factor": scale}
    if saved.get("text_config") is None:
        saved = saved | {"text_config": {"rms_norm_eps": 1e-5}}
    return _with_encoder(
        _text_config(saved, "llama"), saved, vision | {"positions": side**2, "merged": scale**2}, VisionEncoderConfig
    )


def _qwen2_audio(saved: ConfigFields) -> ModelConfig:
    audio = with_defaults(resolve_aliases(dict(saved.get("audio_config") or {}), **_AUDIO_ALIASES))
    require(audio, model_type="qwen2_audio_encoder")
    fields = {
        "placeholder": saved.get("audio_token_id", saved.get("audio_token_index", 151_646)),
        "hidden_size": audio.get("d_model", 1280),
        "intermediate_size": audio.get("encoder_ffn_dim", 5120),
        "num_hidden_layers": audio.get("encoder_layers", 32),
        "num_attention_heads": audio.get("encoder_attention_heads", 20),
        "hidden_act": audio.get("activation_function", "gelu"),
        "layer_norm_eps": 1e-5,
        "positions": audio.get("max_source_positions", 1500),
        "merged": 2,
        "num_mel_bins": audio.get("num_mel_bins", 128),
    }
    return _with_encoder(_text_config(saved, "qwen2"), saved, fields, AudioEncoderConfig)


READERS: dict[str, ConfigReader] = {"idefics3": _idefics3, "smolvlm": _idefics3, "qwen2_audio": _qwen2_audio}
