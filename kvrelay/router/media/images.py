"""Image and video preprocessing: decodes files with Pillow, splits images into tiles, and samples a video's frames."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from io import BytesIO
from itertools import islice

import numpy as np
from PIL import Image, ImageOps, ImageSequence, PngImagePlugin, UnidentifiedImageError
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from kvrelay.router.media.jobs import MAX_FILE_FRAMES, MAX_PIXELS, ImageProcessorConfig, InvalidMedia, PixelConfig

# Pillow knows many more, and for one of them it would run Ghostscript.
_FORMATS = "JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF"
_UNTIMED_MILLISECONDS = 100  # how long browsers show a frame that has no duration


def set_limits() -> None:
    """Makes Pillow check each header against `MAX_PIXELS` before it decodes, also those of later frames."""
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    warnings.simplefilter("error", Image.DecompressionBombWarning)
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # an editor's history can be longer than its 1 MiB


def open_image(file: bytes) -> Image.Image | None:
    """Reads an image's header. None if the file is not an image in an allowed format."""
    Image.init()
    try:
        return Image.open(BytesIO(file), formats=[name for name in _FORMATS if name in Image.OPEN])
    except UnidentifiedImageError:
        return None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InvalidMedia(f"has over {MAX_PIXELS} pixels") from None


def decode_image(file: bytes) -> Image.Image:
    if (image := open_image(file)) is None:
        raise InvalidMedia(f"is not an image in one of the formats {', '.join(_FORMATS)}")
    return to_upright_rgb(image)


def to_upright_rgb(image: Image.Image) -> Image.Image:
    """The image as a viewer would show it: upright, in 8-bit RGB, and on white."""
    image = image.copy()  # this decodes it, and leaves an animation free to go on
    with suppress(Exception):  # viewers ignore damaged EXIF data too
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # `convert` would clip these at 255
        white = 1 if image.mode == "F" else 2**16 - 1
        image = Image.fromarray(np.nan_to_num(np.asarray(image, np.float32) * (255 / white)).clip(0, 255).round())
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def split_into_tiles(
    image: Image.Image, config: ImageProcessorConfig, splits: bool
) -> tuple[list[bytes], tuple[int, int] | None]:
    """The tiles row by row and then the whole image as one; and the grid's rows and columns, if it is split.

    The processor does not normalize: pixels travel as 8-bit values, a quarter of the size, and the node scales them.
    """
    processor = Idefics3ImageProcessorPil(
        size={"longest_edge": config.longest_edge},
        max_image_size={"longest_edge": config.encoder.image_size},
        resample=config.resample,
        do_image_splitting=splits and config.do_image_splitting,
        do_rescale=False,
        do_normalize=False,
        do_pad=False,
    )
    output = processor.preprocess(image, return_row_col_info=True)
    tiles = [pack_pixels(tile.transpose(1, 2, 0).tobytes(), config) for tile in output["pixel_values"][0]]
    [[rows]], [[columns]] = output["rows"], output["cols"]
    return tiles, (rows, columns) if rows else None


def as_tile(frame: Image.Image, config: ImageProcessorConfig) -> bytes:
    """A video frame, resized to one tile.

    SmolVLM's video processor needs torch. The image processor copies a frame into NumPy and back, which nearly doubles
    the time for a 4K frame, and all of a video's frames must fit into `JOB_SECONDS`.
    """
    side = config.encoder.image_size
    return pack_pixels(frame.resize((side, side), config.resample).tobytes(), config)


def pack_pixels(pixels: bytes, config: PixelConfig) -> bytes:
    """The data of an image's piece: each channel's scale and offset in float32, and then the pixels in 8-bit RGB."""
    deviations = np.array(config.image_std)
    scales = np.array([config.rescale_factor / deviations, np.array(config.image_mean) / -deviations], "<f4")
    return scales.tobytes() + pixels


def sample_video(file: bytes, config: ImageProcessorConfig) -> tuple[list[bytes], list[float], float]:
    """Samples a video or an animated image: a tile per sampled frame, their timestamps, and the duration in seconds."""
    if image := open_image(file):
        (count, fps), read_frames = _measure_animation(image), partial(_frames_of_animation, image)
    else:
        from kvrelay.router.media import ffmpeg  # animations need no FFmpeg

        (count, fps), read_frames = ffmpeg.measure_video(file), partial(ffmpeg.decode_frames, file)
    if count > MAX_FILE_FRAMES:
        raise InvalidMedia(f"has over {MAX_FILE_FRAMES} frames")
    if not (count and fps):
        raise InvalidMedia("has no frames, or no frame rate")
    indices = frame_indices(count, fps, config)
    if not (tiles := [as_tile(frame, config) for frame in read_frames(indices)]):
        raise InvalidMedia("has no frame that can be decoded")
    return tiles, [index / fps for index in indices[: len(tiles)]], count / fps


def frame_indices(count: int, fps: float, config: ImageProcessorConfig) -> list[int]:
    """The frames to sample, evenly spread as by SmolVLM's processor. A long video loses a second at each end."""
    seconds, first, last = count / fps, 0, count - 1
    if seconds - 2 > config.max_frames * config.fps and int(fps) < min(last, int(count - fps)):
        first, last = int(fps), min(last, int(count - fps))
    taken = max(1, min(round(config.fps * seconds), config.max_frames))
    return sorted(set(np.linspace(first, last, taken, dtype=int).tolist()))


def _measure_animation(image: Image.Image) -> tuple[int, float]:
    durations = []
    for frame in islice(ImageSequence.Iterator(image), MAX_FILE_FRAMES + 1):
        frame.load()  # some formats tell a duration only then
        durations.append(frame.info.get("duration") or _UNTIMED_MILLISECONDS)
    return len(durations), 1000 * len(durations) / sum(durations)


def _frames_of_animation(image: Image.Image, indices: list[int]) -> Iterator[Image.Image]:
    for index in indices:
        image.seek(index)
        yield to_upright_rgb(image)
