"""How a model wants its media prepared, from the files of its processor."""

from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from kvrelay.checkpoint.encoders import MediaEncoder, SoundEncoder, TileEncoder
from kvrelay.checkpoint.fields import Fields, present, require
from kvrelay.checkpoint.files import read_json
from kvrelay.checkpoint.numbers import Size
from kvrelay.protocol.errors import StartupError
from kvrelay.router.media.items import MAX_FRAMES

Positive = Annotated[float, Meta(gt=0)]

_LONGEST_EDGE = 4096  # as in `transformers`, whatever the files say


class TileRecipe(Struct, frozen=True, kw_only=True, tag=True):
    """The settings of an Idefics3 or SmolVLM processor, for images and video."""

    encoder: TileEncoder
    longest_edge: Size  # to which an image is resized before it is split
    do_image_splitting: bool = True
    resample: Annotated[int, Meta(ge=0, le=5)] = 1  # as Pillow numbers its filters
    rescale_factor: float = 1 / 255
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)
    fps: Positive = 1.0  # at which a video is sampled
    max_frames: Size = MAX_FRAMES


class SoundRecipe(Struct, frozen=True, kw_only=True, tag=True):
    """The settings of a Whisper feature extractor."""

    encoder: SoundEncoder
    sampling_rate: Size = 16_000
    hop_length: Size = 160  # samples from one frame to the next
    n_fft: Size = 400

    @property
    def most_samples(self) -> int:
        return 2 * self.encoder.positions * self.hop_length


Recipe = TileRecipe | SoundRecipe


def read_recipe(folder: Path, encoder: MediaEncoder) -> Recipe:
    """Reads and validates the settings of the model's processor. Missing files, as with random weights, mean defaults.

    `AutoProcessor` cannot do this: SmolVLM's imports torch, and a router must start without the `media` extra. So the
    router sends these settings to the workers, which build the image processor from them.
    """
    try:
        return (
            _read_image_config(folder, encoder)
            if isinstance(encoder, TileEncoder)
            else _read_audio_config(folder, encoder)
        )
    except (ValueError, TypeError, KeyError) as error:
        raise StartupError(f"the processor in {folder} is not supported: {error}") from error


def _read_image_config(folder: Path, encoder: TileEncoder) -> TileRecipe:
    saved = _read_settings(folder, "image_processor", "preprocessor_config.json")
    video = saved | _read_settings(folder, "video_processor", "video_preprocessor_config.json")
    tile = {"longest_edge": encoder.image_size}
    require(saved, do_resize=True, do_rescale=True, do_normalize=True, max_image_size=tile)
    edge = saved["size"]["longest_edge"] if "size" in saved else 4 * encoder.image_size
    sampling = present({"fps": video.get("fps"), "max_frames": video.get("num_frames")})
    sampling |= present(dict(video.get("video_sampling", {})))
    sampling["max_frames"] = min(sampling.get("max_frames", MAX_FRAMES), MAX_FRAMES)
    settled = {"encoder": msgspec.to_builtins(encoder), "longest_edge": min(edge, _LONGEST_EDGE)}
    return msgspec.convert(saved | sampling | settled, TileRecipe)


def _read_audio_config(folder: Path, encoder: SoundEncoder) -> SoundRecipe:
    saved = _read_settings(folder, "feature_extractor", "preprocessor_config.json")
    require(saved, feature_size=encoder.num_mel_bins, dither=0, padding_value=0)
    return msgspec.convert(saved | {"encoder": msgspec.to_builtins(encoder)}, SoundRecipe)


def _read_settings(folder: Path, part: str, own_file: str) -> Fields:
    """The saved settings of one part of a processor: from `processor_config.json`, or from the part's older file."""
    paths = folder / "processor_config.json", folder / own_file
    whole, own = (read_json(path, Fields) if path.exists() else {} for path in paths)
    return present(dict(whole.get(part) or own))
