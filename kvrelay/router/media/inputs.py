"""Multimodal inputs as requests give them: a chat's content parts, and the media fields of `/generate`."""

import re
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from kvrelay.checkpoint.media_encoders import ImageEncoderConfig, MediaEncoderConfig
from kvrelay.protocol.errors import MalformedRequest, RequestError

MAX_FRAMES = 64  # of a video, as the model sees it
MAX_PROMPT_ITEMS = 64
MAX_REQUEST_ITEMS = 256

Modality = Literal["image", "video", "audio"]
MODALITIES: tuple[Modality, ...] = "image", "video", "audio"
# The empty values of the media fields, for routes that would otherwise drop media silently.
NO_MEDIA: dict[str, tuple[object, ...]] = {f"{modality}_data": ([],) for modality in MODALITIES}

# A client's prompt has one tag for each media item.
MEDIA_TAGS = {"image": "<image>", "video": "<video>", "audio": "<|AUDIO|>"}


class ImageTokens(NamedTuple):
    """The special tokens with which a family's prompts hold a whole image."""

    tag: str  # what its chat template writes for an image, and its processor replaces
    placeholder: str  # for each feature
    before: str = ""  # the first placeholder
    after: str = ""  # the last
    line_break: str = ""
    around_tag: tuple[str, str] = ("", "")  # as its chat template writes them

    def expanded(self, grid: tuple[int, int]) -> str:
        return self.before + self.line_break.join([self.placeholder * grid[1]] * grid[0]) + self.after


_GEMMA4_TOKENS = ImageTokens("<|image|>", "<|image|>", "<|image>", "<image|>")
IMAGE_TOKENS = {
    "qwen": ImageTokens("<|image_pad|>", "<|image_pad|>", around_tag=("<|vision_start|>", "<|vision_end|>")),
    "gemma3": ImageTokens("<start_of_image>", "<image_soft_token>", "\n\n<start_of_image>", "<end_of_image>\n\n"),
    "gemma4": _GEMMA4_TOKENS,
    "gemma4_unified": _GEMMA4_TOKENS,
    "pixtral": ImageTokens("[IMG]", "[IMG]", after="[IMG_END]", line_break="[IMG_BREAK]"),
}


def media_tags(encoder: MediaEncoderConfig) -> dict[str, str]:
    """The tags in this model's prompts, by modality."""
    return {"image": IMAGE_TOKENS[encoder.tower].tag} if isinstance(encoder, ImageEncoderConfig) else MEDIA_TAGS


# Until the chat template runs, a message's content is one string, with a sentinel in place of each media item.
_SENTINEL = f"\ufdd0{secrets.token_hex(8)}\ufdd0"  # random, so that no client can type it
SENTINELS = re.compile(f"{_SENTINEL}({'|'.join(MODALITIES)}){_SENTINEL}")

_PART_MODALITIES: dict[str, Modality] = {f"{each}_{form}": each for each in MODALITIES for form in ("url", "embeds")}
_PART_MODALITIES["input_audio"] = "audio"
_Frames = Annotated[list[str], Meta(min_length=1, max_length=MAX_FRAMES)]
_GridSide = Annotated[int, Meta(ge=1, le=64)]


class MediaSource(Struct, frozen=True, forbid_unknown_fields=True):
    """Where a media item comes from. A file is a data URL, bare base64, or a URL on one of the --media-hosts."""

    url: str | None = None  # a file
    detail: Literal["auto", "low", "high"] | None = None  # low gives an image fewer tokens
    frames: _Frames | None = None  # a video as one image file per frame
    fps: Annotated[float, Meta(ge=0.001, le=1000)] | None = None  # the rate of those frames
    feature: str | None = None  # a .npy file of the encoder's output
    grid: tuple[_GridSide, _GridSide] | None = None  # the rows and columns of the tiles that an image's features are of
    format: Literal["precomputed_embedding"] | None = None


@dataclass(frozen=True, slots=True)
class MediaItem:
    """One image, video or audio clip of a request."""

    modality: Modality
    field: str  # its place in the request body, for errors
    source: MediaSource

    def __post_init__(self) -> None:
        source, is_image, is_video = self.source, self.modality == "image", self.modality == "video"
        if [source.url, source.frames, source.feature].count(None) != 2 or (source.frames and not is_video):
            raise self.error(f"needs exactly one of `url`{', `frames`' * is_video} and `feature`")
        applies = {
            "detail": is_image and source.url is not None,
            "fps": is_video and source.url is None,
            "grid": is_image and source.feature is not None,
            "format": source.feature is not None,
        }
        for name in applies:
            if getattr(source, name) is not None and not applies[name]:
                raise self.error(f"has no use for `{name}`")

    def error(self, text: str) -> RequestError:
        return RequestError(f"`{self.field}` {text}")


class MediaFields(Struct, kw_only=True):
    """SGLang's media fields. Each takes an item or a list of items. In a batch, a list has one entry per prompt."""

    image_data: Any = None
    video_data: Any = None
    audio_data: Any = None
    modalities: list[Literal["image", "multi-images", "video", "audio"] | None] = []  # redundant with the fields

    def media(self, prompts: int, is_batch: bool) -> list[list[MediaItem]]:
        """The media of each prompt."""
        if "video" in self.modalities and not self.video_data:
            raise RequestError("`modalities` cannot make a video of images; list its frames in `video_data`")
        columns = (
            _items_per_prompt(modality, getattr(self, f"{modality}_data"), prompts, is_batch) for modality in MODALITIES
        )
        found, count = list[list[MediaItem]](), 0
        for images, videos, clips in zip(*columns, strict=True):
            found.append([*images, *videos, *clips])
            if (count := count + len(found[-1])) > MAX_REQUEST_ITEMS:
                raise found[-1][-1].error(f"is beyond the limit of {MAX_REQUEST_ITEMS} media in a request")
        return found


def media_field_types(modality: Modality) -> tuple[Any, ...]:
    """The types that a field of `MediaFields` really takes, for the OpenAPI description."""
    if modality == "video":
        return str, MediaSource, list[str | MediaSource | list[str | MediaSource | _Frames] | None]
    return str, MediaSource, list[str | MediaSource | list[str | MediaSource] | None]


def _items_per_prompt(modality: Modality, value: object, prompts: int, is_batch: bool) -> Iterable[list[MediaItem]]:
    name = f"{modality}_data"
    if not is_batch or not isinstance(value, list) or not value:
        return [_items_of_prompt(modality, name, value)] * prompts
    if len(value) != prompts:
        raise RequestError(f"`{name}` has {len(value)} entries for {prompts} prompts")
    return (_items_of_prompt(modality, f"{name}[{index}]", each) for index, each in enumerate(value))


def _items_of_prompt(modality: Modality, name: str, value: object) -> list[MediaItem]:
    if not isinstance(value, list):
        return [] if value is None else [_parse_item(modality, name, value)]
    if modality != "video" and len(value) == 1 and isinstance(value[0], list):  # as if it were a batch of one
        name, value = f"{name}[0]", value[0]
    if len(value) > MAX_PROMPT_ITEMS:
        raise RequestError(f"`{name}` has {len(value)} items; the limit for a prompt is {MAX_PROMPT_ITEMS}")
    return [_parse_item(modality, f"{name}[{index}]", each) for index, each in enumerate(value)]


def _parse_item(modality: Modality, name: str, value: Any) -> MediaItem:
    if isinstance(value, str):
        return MediaItem(modality, name, MediaSource(value))
    try:
        is_frames = modality == "video" and isinstance(value, list)
        return MediaItem(modality, name, msgspec.convert({"frames": value} if is_frames else value, MediaSource))
    except msgspec.ValidationError as error:
        raise MalformedRequest(f"`{name}`: {str(error)[:400]}") from None


class InputAudio(Struct):
    data: str
    format: str | None = None  # the file's own bytes say what it is


class ContentPart(Struct):
    """One part of a chat message's content."""

    type: Literal[
        "text",
        "refusal",
        "image_url",
        "video_url",
        "audio_url",
        "input_audio",
        "image_embeds",
        "video_embeds",
        "audio_embeds",
    ]
    text: str | None = None
    refusal: str | None = None
    image_url: str | MediaSource | None = None
    video_url: str | MediaSource | None = None
    audio_url: str | MediaSource | None = None
    input_audio: InputAudio | None = None
    image_embeds: str | MediaSource | None = None
    video_embeds: str | MediaSource | None = None
    audio_embeds: str | MediaSource | None = None

    def __post_init__(self) -> None:
        for name in ("text", *_PART_MODALITIES):
            if name != self.type and getattr(self, name):  # the model would never see it
                raise ValueError(f"a part of type `{self.type}` has no use for `{name}`; give that a part of its own")

    @property
    def modality(self) -> Modality | None:
        return _PART_MODALITIES.get(self.type)

    @property
    def value(self) -> str | MediaSource | InputAudio:
        value: str | MediaSource | InputAudio | None = getattr(self, self.type)
        if value is None:
            raise RequestError(f"in `messages`, a part of `content` lacks its `{self.type}`")
        return value

    def media_item(self, modality: Modality, path: str) -> MediaItem:
        value = self.value.data if isinstance(self.value, InputAudio) else self.value
        if isinstance(value, str):
            value = MediaSource(feature=value) if self.type.endswith("embeds") else MediaSource(value)
        return MediaItem(modality, f"{path}.{self.type}", value)


class TranslatedMediaPart(ContentPart, kw_only=True):
    """A media part that another API dialect has built. Its errors name the field that the client wrote."""

    field: str

    def media_item(self, modality: Modality, path: str) -> MediaItem:
        return replace(super().media_item(modality, path), field=self.field)


def sentinel_for(modality: Modality) -> str:
    return f"{_SENTINEL}{modality}{_SENTINEL}"


def join_content_parts(parts: list[ContentPart]) -> str:
    """A message's content as one string. Only adjacent texts get a line break: the template decides around media."""
    runs = groupby(parts, lambda part: part.modality)
    return "".join(
        sentinel_for(modality) * len([*run]) if modality else "\n".join(str(p.value) for p in run)
        for modality, run in runs
    )


def media_in_message(role: str, content: str | list[ContentPart] | None, path: str) -> Iterator[MediaItem]:
    for index, part in enumerate(content if isinstance(content, list) else ()):
        if modality := part.modality:
            item = part.media_item(modality, f"{path}.content[{index}]")
            if role not in ("user", "tool"):
                raise item.error("can only be in a message of the user, or in a tool's result")
            yield item
