"""What a router sends its media workers, and gets back: the model's processor settings, jobs and their limits."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from kvrelay.checkpoint.field_types import PositiveInt
from kvrelay.checkpoint.files import read_json
from kvrelay.checkpoint.hf_config import ConfigFields, require, with_defaults
from kvrelay.checkpoint.media_encoders import (
    AudioEncoderConfig,
    ImageEncoderConfig,
    MediaEncoderConfig,
    VisionEncoderConfig,
)
from kvrelay.checkpoint.towers import GEMMA4_FEATURES
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.sampling_params import MediaPiece
from kvrelay.router.media.inputs import MAX_FRAMES, MediaSource, Modality

MAX_PIXELS = 2**26  # of an image or a frame, as its header says
MAX_FILE_FRAMES = 2**15  # of a video, before it is sampled
JOB_SECONDS = 30
MEMORY_GIB = 2

_LONGEST_EDGE = 4096  # as in `transformers`, whatever the files say
_BILINEAR, _BICUBIC = 2, 3
_CLIP_PIXELS = {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}
_UNNORMALIZED = {"image_mean": (0, 0, 0), "image_std": (1, 1, 1)}
_PROCESSOR_DEFAULTS: dict[str, ConfigFields] = {
    "qwen": _CLIP_PIXELS,
    "gemma3": {"resample": _BILINEAR},
    "gemma4": _UNNORMALIZED | {"do_normalize": False},
    "gemma4_unified": _UNNORMALIZED | {"do_normalize": False},
    "pixtral": _CLIP_PIXELS,
}

_Positive = Annotated[float, Meta(gt=0)]
MediaForm = Literal["file", "frames", "features"]


class PixelConfig(Struct, frozen=True, kw_only=True, tag=True):
    """How a processor resamples and normalizes pixels."""

    resample: Annotated[int, Meta(ge=0, le=5)] = 1  # as Pillow numbers its filters
    rescale_factor: float = 1 / 255
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[_Positive, _Positive, _Positive] = (0.5, 0.5, 0.5)


class WholeImageProcessorConfig(PixelConfig, frozen=True, kw_only=True):
    """The settings of a processor that resizes an image to a grid of features. Each family has one of the limits."""

    encoder: ImageEncoderConfig
    min_pixels: PositiveInt = 56**2  # Qwen's
    max_pixels: PositiveInt = 1280 * 28**2
    max_soft_tokens: PositiveInt = 280  # Gemma 4's
    longest_edge: PositiveInt = 1024  # Pixtral's


class ImageProcessorConfig(PixelConfig, frozen=True, kw_only=True):
    """The settings of an Idefics3 or SmolVLM processor, for images and video."""

    encoder: VisionEncoderConfig
    longest_edge: PositiveInt  # to which an image is resized before it is split
    do_image_splitting: bool = True
    fps: _Positive = 1.0  # at which a video is sampled
    max_frames: PositiveInt = MAX_FRAMES


class AudioProcessorConfig(Struct, frozen=True, kw_only=True, tag=True):
    """The settings of a Whisper feature extractor."""

    encoder: AudioEncoderConfig
    sampling_rate: PositiveInt = 16_000
    hop_length: PositiveInt = 160  # samples from one frame to the next
    n_fft: PositiveInt = 400

    @property
    def max_samples(self) -> int:
        return 2 * self.encoder.positions * self.hop_length


ProcessorConfig = WholeImageProcessorConfig | ImageProcessorConfig | AudioProcessorConfig


class MediaJob(Struct, frozen=True):
    """One media item for a worker process to decode."""

    config: ProcessorConfig
    modality: Modality
    form: MediaForm
    files: list[str | int]  # base64, or an index into `fetched`
    fetched: list[bytes]
    options: MediaSource  # without its files
    salt: str  # part of the cache key, so that a quick answer does not tell one tenant what another has sent


class DecodedMedia(Struct, frozen=True):
    """A worker's answer: the encoder's inputs for one media item, or an error."""

    pieces: list[MediaPiece] = []  # not yet placed in the prompt: all start at 0
    text: str | None = None  # the placeholders that replace the item's tag, if known
    error: str = ""  # what is wrong with the item, worded to follow its field's name

    @property
    def size(self) -> int:
        return sum(len(piece.data) for piece in self.pieces)


class InvalidMedia(Exception):
    """A media item cannot be used. The message is worded to follow its field's name, like `DecodedMedia.error`."""


def read_processor_config(folder: Path, encoder: MediaEncoderConfig) -> ProcessorConfig:
    """Reads and validates the settings of the model's processor. Missing files, as with random weights, mean defaults.

    `AutoProcessor` cannot do this: SmolVLM's imports torch, and a router must start without the `media` extra. So the
    router sends these settings to the workers, which build the image processor from them.
    """
    try:
        if isinstance(encoder, ImageEncoderConfig):
            return _read_whole_image_config(folder, encoder)
        if isinstance(encoder, VisionEncoderConfig):
            return _read_image_config(folder, encoder)
        return _read_audio_config(folder, encoder)
    except (ValueError, TypeError, KeyError) as error:
        raise StartupError(f"the processor in {folder} is not supported: {error}") from error


def _read_whole_image_config(folder: Path, encoder: ImageEncoderConfig) -> WholeImageProcessorConfig:
    own = _read_settings(folder, "image_processor", "preprocessor_config.json")
    saved: ConfigFields = {"resample": _BICUBIC} | _PROCESSOR_DEFAULTS[encoder.tower] | own
    size, limits = with_defaults(dict(saved.get("size", {}))), ConfigFields()
    require(saved, do_resize=True, do_center_crop=False, do_pan_and_scan=False)
    if encoder.tower == "qwen":
        require(saved, patch_size=encoder.patch_size, merge_size=encoder.merge_size)
        limits = with_defaults({"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")})
    elif encoder.tower == "pixtral":
        limits = {"longest_edge": size["longest_edge"]} if size else {}
    elif encoder.fixed_side:
        require(size, **dict.fromkeys(("height", "width"), encoder.fixed_side * encoder.feature_pixels))
    elif saved.get("max_soft_tokens", GEMMA4_FEATURES[0]) not in GEMMA4_FEATURES:
        raise ValueError(f"`max_soft_tokens` must be one of {GEMMA4_FEATURES}")
    saved |= {} if saved.get("do_rescale", True) else {"rescale_factor": 1}
    saved |= {} if saved.get("do_normalize", True) else _UNNORMALIZED
    return msgspec.convert(limits | saved | {"encoder": msgspec.to_builtins(encoder)}, WholeImageProcessorConfig)


def _read_image_config(folder: Path, encoder: VisionEncoderConfig) -> ImageProcessorConfig:
    saved = _read_settings(folder, "image_processor", "preprocessor_config.json")
    video = saved | _read_settings(folder, "video_processor", "video_preprocessor_config.json")
    tile = {"longest_edge": encoder.image_size}
    require(saved, do_resize=True, do_rescale=True, do_normalize=True, max_image_size=tile)
    edge = saved["size"]["longest_edge"] if "size" in saved else 4 * encoder.image_size
    sampling = with_defaults({"fps": video.get("fps"), "max_frames": video.get("num_frames")})
    sampling |= with_defaults(dict(video.get("video_sampling", {})))
    sampling["max_frames"] = min(sampling.get("max_frames", MAX_FRAMES), MAX_FRAMES)
    settled = {"encoder": msgspec.to_builtins(encoder), "longest_edge": min(edge, _LONGEST_EDGE)}
    return msgspec.convert(saved | sampling | settled, ImageProcessorConfig)


def _read_audio_config(folder: Path, encoder: AudioEncoderConfig) -> AudioProcessorConfig:
    saved = _read_settings(folder, "feature_extractor", "preprocessor_config.json")
    require(saved, feature_size=encoder.num_mel_bins, dither=0, padding_value=0)
    return msgspec.convert(saved | {"encoder": msgspec.to_builtins(encoder)}, AudioProcessorConfig)


def _read_settings(folder: Path, part: str, own_file: str) -> ConfigFields:
    """The saved settings of one part of a processor: from `processor_config.json`, or from the part's older file."""
    paths = folder / "processor_config.json", folder / own_file
    whole, own = (read_json(path, ConfigFields) if path.exists() else {} for path in paths)
    return with_defaults(dict(whole.get(part) or own))
