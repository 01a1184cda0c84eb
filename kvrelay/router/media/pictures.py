"""Decodes an image into what a viewer would show: upright, in 8-bit RGB, and on white."""

import warnings
from contextlib import suppress
from io import BytesIO

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from kvrelay.router.media.jobs import MAX_PIXELS, Unfit

# Pillow knows many more, and for one of them it would run Ghostscript.
_FORMATS = "JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF"


def set_limits() -> None:
    """Makes Pillow check each header against `MAX_PIXELS` before it decodes, also those of later frames."""
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    warnings.simplefilter("error", Image.DecompressionBombWarning)
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # an editor's history can be longer than its 1 MiB


def opened(file: bytes) -> Image.Image | None:
    """Reads an image's header. None if the file is not an image in an allowed format."""
    Image.init()
    try:
        return Image.open(BytesIO(file), formats=[name for name in _FORMATS if name in Image.OPEN])
    except UnidentifiedImageError:
        return None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise Unfit(f"has over {MAX_PIXELS} pixels") from None


def picture(file: bytes) -> Image.Image:
    if (image := opened(file)) is None:
        raise Unfit(f"is not an image in one of the formats {', '.join(_FORMATS)}")
    return as_shown(image)


def as_shown(image: Image.Image) -> Image.Image:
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
