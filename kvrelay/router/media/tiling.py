"""Cuts an image into the tiles of Idefics3, pixel for pixel as its processor in `transformers` does with Pillow."""

from math import ceil

import numpy as np
from PIL import Image

from kvrelay.router.media.recipes import TileRecipe


def tiles_of(image: Image.Image, recipe: TileRecipe, splits: bool) -> tuple[list[bytes], tuple[int, int] | None]:
    """Row by row, and then the whole image as one; with the rows and columns, if it is cut."""
    side = recipe.encoder.image_size
    short = int(_shorter_side(image, recipe.longest_edge))
    image = _resized(image, recipe.longest_edge, max(1, short + short % 2), recipe)
    if not (splits and recipe.do_image_splitting):
        return [as_tile(image, recipe)], None
    long = side * ceil(recipe.longest_edge / side)
    image = _resized(image, long, side * max(1, ceil(int(_shorter_side(image, long)) / side)), recipe)
    rows, columns = image.height // side, image.width // side
    if rows == columns == 1:
        return [as_tile(image, recipe)], None
    corners = [(x * side, y * side) for y in range(rows) for x in range(columns)]
    parts = [image.crop((x, y, x + side, y + side)) for x, y in corners]
    return [as_tile(each, recipe) for each in (*parts, image)], (rows, columns)


def as_tile(image: Image.Image, recipe: TileRecipe) -> bytes:
    """The `Piece.data` of a tile: each channel's scale and offset in float32, and then the pixels in 8-bit RGB."""
    side, deviations = recipe.encoder.image_size, np.array(recipe.image_std)
    scales = np.array([recipe.rescale_factor / deviations, np.array(recipe.image_mean) / -deviations], "<f4")
    return scales.tobytes() + image.resize((side, side), recipe.resample).tobytes()


def _shorter_side(image: Image.Image, longer: int) -> float:
    """Two formulas for one number, as its rounding decides a pixel."""
    ratio = image.width / image.height
    return longer / ratio if ratio >= 1 else longer * ratio


def _resized(image: Image.Image, longer: int, shorter: int, recipe: TileRecipe) -> Image.Image:
    return image.resize((longer, shorter) if image.width >= image.height else (shorter, longer), recipe.resample)
