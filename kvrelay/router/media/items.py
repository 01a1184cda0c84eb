"""How a request gives a medium, in a chat's content part or in `/generate`'s fields."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from kvrelay.protocol.errors import MalformedRequest, RequestError

Kind = Literal["image", "video", "audio"]
KINDS: tuple[Kind, ...] = "image", "video", "audio"

NO_MEDIA: dict[str, tuple[object, ...]] = {f"{kind}_data": ([],) for kind in KINDS}  # for routes that would drop them

MAX_FRAMES = 64  # of a video, as the model sees it
MAX_PROMPT_ITEMS = 64
MAX_REQUEST_ITEMS = 256

Frames = Annotated[list[str], Meta(min_length=1, max_length=MAX_FRAMES)]
Side = Annotated[int, Meta(ge=1, le=64)]


class Item(Struct, frozen=True, forbid_unknown_fields=True):
    """Where a media item comes from. A file is a data URL, bare base64, or a URL on one of the --media-hosts."""

    url: str | None = None  # a file
    detail: Literal["auto", "low", "high"] | None = None  # low does not split an image into tiles
    frames: Frames | None = None  # a video as one image file per frame
    fps: Annotated[float, Meta(ge=0.001, le=1000)] | None = None  # the rate of those frames
    feature: str | None = None  # a .npy file of the encoder's output
    grid: tuple[Side, Side] | None = None  # the rows and columns of the tiles that an image's features are of
    format: Literal["precomputed_embedding"] | None = None


@dataclass(frozen=True, slots=True)
class Medium:
    """One image, video or audio clip of a request."""

    kind: Kind
    field: str  # its place in the request body, for errors
    item: Item

    def __post_init__(self) -> None:
        source, is_image, is_video = self.item, self.kind == "image", self.kind == "video"
        if [source.url, source.frames, source.feature].count(None) != 2 or (source.frames and not is_video):
            raise self.fault(f"needs exactly one of `url`{', `frames`' * is_video} and `feature`")
        applies = {
            "detail": is_image and source.url is not None,
            "fps": is_video and source.url is None,
            "grid": is_image and source.feature is not None,
            "format": source.feature is not None,
        }
        for name in applies:
            if getattr(source, name) is not None and not applies[name]:
                raise self.fault(f"has no use for `{name}`")

    def fault(self, text: str) -> RequestError:
        return RequestError(f"`{self.field}` {text}")


class MediaFields(Struct, kw_only=True):
    """SGLang's media fields. Each takes an item or a list of items. In a batch, a list has one entry per prompt."""

    image_data: Any = None
    video_data: Any = None
    audio_data: Any = None
    modalities: list[Literal["image", "multi-images", "video", "audio"] | None] = []  # redundant with the fields

    def media(self, prompts: int, is_batch: bool) -> list[list[Medium]]:
        """The media of each prompt."""
        if "video" in self.modalities and not self.video_data:
            raise RequestError("`modalities` cannot make a video of images; list its frames in `video_data`")
        columns = (
            _items_per_prompt(modality, getattr(self, f"{modality}_data"), prompts, is_batch) for modality in KINDS
        )
        found, count = list[list[Medium]](), 0
        for images, videos, clips in zip(*columns, strict=True):
            found.append([*images, *videos, *clips])
            if (count := count + len(found[-1])) > MAX_REQUEST_ITEMS:
                raise found[-1][-1].fault(f"is beyond the limit of {MAX_REQUEST_ITEMS} media in a request")
        return found


def shapes_of(modality: Kind) -> tuple[Any, ...]:
    """The types that a field of `MediaFields` really takes, for the OpenAPI description."""
    if modality == "video":
        return str, Item, list[str | Item | list[str | Item | Frames] | None]
    return str, Item, list[str | Item | list[str | Item] | None]


def _items_per_prompt(modality: Kind, value: object, prompts: int, is_batch: bool) -> Iterable[list[Medium]]:
    name = f"{modality}_data"
    if not is_batch or not isinstance(value, list) or not value:
        return [_items_of_prompt(modality, name, value)] * prompts
    if len(value) != prompts:
        raise RequestError(f"`{name}` has {len(value)} entries for {prompts} prompts")
    return (_items_of_prompt(modality, f"{name}[{index}]", each) for index, each in enumerate(value))


def _items_of_prompt(modality: Kind, name: str, value: object) -> list[Medium]:
    if not isinstance(value, list):
        return [] if value is None else [_parse_item(modality, name, value)]
    if modality != "video" and len(value) == 1 and isinstance(value[0], list):  # as if it were a batch of one
        name, value = f"{name}[0]", value[0]
    if len(value) > MAX_PROMPT_ITEMS:
        raise RequestError(f"`{name}` has {len(value)} items; the limit for a prompt is {MAX_PROMPT_ITEMS}")
    return [_parse_item(modality, f"{name}[{index}]", each) for index, each in enumerate(value)]


def _parse_item(modality: Kind, name: str, value: Any) -> Medium:
    if isinstance(value, str):
        return Medium(modality, name, Item(value))
    try:
        is_frames = modality == "video" and isinstance(value, list)
        return Medium(modality, name, msgspec.convert({"frames": value} if is_frames else value, Item))
    except msgspec.ValidationError as error:
        raise MalformedRequest(f"`{name}`: {str(error)[:400]}") from None
