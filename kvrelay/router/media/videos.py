"""Samples a video or an animated image into frames, as SmolVLM's processor does."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np
from PIL import Image, ImageSequence

from kvrelay.router.media import pictures
from kvrelay.router.media.jobs import MAX_FILE_FRAMES, Unfit
from kvrelay.router.media.recipes import TileRecipe
from kvrelay.router.media.tiling import as_tile

_UNTIMED_MILLISECONDS = 100  # how long browsers show a frame that has no duration


def sampled(file: bytes, recipe: TileRecipe) -> tuple[list[bytes], list[float], float]:
    """Samples a video or an animated image: a tile per sampled frame, their timestamps, and the duration in seconds."""
    if image := pictures.opened(file):
        (count, fps), read_frames = _measure_animation(image), partial(_frames_of_animation, image)
    else:
        from kvrelay.router.media import containers  # animations need no FFmpeg

        (count, fps), read_frames = containers.measure_video(file), partial(containers.frames_of, file)
    if count > MAX_FILE_FRAMES:
        raise Unfit(f"has over {MAX_FILE_FRAMES} frames")
    if not (count and fps):
        raise Unfit("has no frames, or no frame rate")
    indices = chosen(count, fps, recipe)
    if not (tiles := [as_tile(frame, recipe) for frame in read_frames(indices)]):
        raise Unfit("has no frame that can be decoded")
    return tiles, [index / fps for index in indices[: len(tiles)]], count / fps


def chosen(count: int, fps: float, recipe: TileRecipe) -> list[int]:
    """The frames to sample, evenly spread as by SmolVLM's processor. A long video loses a second at each end."""
    seconds, first, last = count / fps, 0, count - 1
    if seconds - 2 > recipe.max_frames * recipe.fps and int(fps) < min(last, int(count - fps)):
        first, last = int(fps), min(last, int(count - fps))
    taken = max(1, min(round(recipe.fps * seconds), recipe.max_frames))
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
        yield pictures.as_shown(image)
