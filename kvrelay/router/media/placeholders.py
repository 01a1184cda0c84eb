"""The placeholder text that a media item becomes in a prompt, in the format that the model was trained on."""

from datetime import timedelta

# A client's prompt has one tag for each media item.
MEDIA_TAGS = {"image": "<image>", "video": "<video>", "audio": "<|AUDIO|>"}

_BORDER = "<fake_token_around_image>"
_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_NUMBERS = f"{_SMALL} seventeen eighteen nineteen".split()
_TENS = {2: "twenty", 3: "thirty", 4: "forty", 5: "fifty", 6: "sixty"}


def image_placeholders(grid: tuple[int, int] | None, tile_rows: int) -> str:
    """The placeholders for the grid's tiles, if the image is split, and then for one tile with the whole image."""
    tile = MEDIA_TAGS["image"] * tile_rows
    whole = f"{_BORDER}<global-img>{tile}{_BORDER}"
    if grid is None:
        return whole
    lines = ("".join(f"{_BORDER}<row_{y + 1}_col_{x + 1}>{tile}" for x in range(grid[1])) for y in range(grid[0]))
    return "\n".join([*lines, "", whole])


def video_placeholders(times: list[float], seconds: float, tile_rows: int) -> str:
    count, length = _in_words(len(times)), timedelta(seconds=int(seconds))
    frames = "".join(
        f"\nFrame from {int(at) // 60:02}:{int(at) % 60:02}:{image_placeholders(None, tile_rows)}" for at in times
    )
    return f"You are provided the following series of {count} frames from a {length} [H:MM:SS] video.\n{frames}\n\n"


def audio_placeholders(rows: int) -> str:
    return MEDIA_TAGS["audio"] * rows


def _in_words(number: int) -> str:
    tens, ones = divmod(number, 10)
    return _NUMBERS[number] if tens < 2 else _TENS[tens] + f"-{_NUMBERS[ones]}" * bool(ones)
