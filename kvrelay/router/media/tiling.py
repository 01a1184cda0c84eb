"""Splits an image into tiles with the Idefics3 processor of `transformers`."""

import numpy as np
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from kvrelay.router.media.recipes import TileRecipe


def tiles_of(image: Image.Image, recipe: TileRecipe, splits: bool) -> tuple[list[bytes], tuple[int, int] | None]:
    """The tiles row by row and then the whole image as one; and the grid's rows and columns, if it is split.

    The processor does not normalize: pixels travel as 8-bit values, a quarter of the size, and the node scales them.
    """
    processor = Idefics3ImageProcessorPil(
        size={"longest_edge": recipe.longest_edge},
        max_image_size={"longest_edge": recipe.encoder.image_size},
        resample=recipe.resample,
        do_image_splitting=splits and recipe.do_image_splitting,
        do_rescale=False,
        do_normalize=False,
        do_pad=False,
    )
    output = processor(image, return_row_col_info=True)
    tiles = [_pack_tile(tile.transpose(1, 2, 0).tobytes(), recipe) for tile in output["pixel_values"][0]]
    [[rows]], [[columns]] = output["rows"], output["cols"]
    return tiles, (rows, columns) if rows else None


def as_tile(frame: Image.Image, recipe: TileRecipe) -> bytes:
    """A video frame, resized to one tile.

    SmolVLM's video processor needs torch. The image processor copies a frame into NumPy and back, which nearly doubles
    the time for a 4K frame, and all of a video's frames must fit into `JOB_SECONDS`.
    """
    side = recipe.encoder.image_size
    return _pack_tile(frame.resize((side, side), recipe.resample).tobytes(), recipe)


def _pack_tile(pixels: bytes, recipe: TileRecipe) -> bytes:
    """The data of a tile's piece: each channel's scale and offset in float32, and then the pixels in 8-bit RGB."""
    deviations = np.array(recipe.image_std)
    scales = np.array([recipe.rescale_factor / deviations, np.array(recipe.image_mean) / -deviations], "<f4")
    return scales.tobytes() + pixels
