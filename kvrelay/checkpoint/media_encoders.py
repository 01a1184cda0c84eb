"""The configs of a multimodal model's encoders: for image tiles, for audio, and for whole images."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

from kvrelay.checkpoint.field_types import PositiveInt
from kvrelay.protocol.sampling_params import SCALES_BYTES, MediaPiece

_KEPT_ROWS = 2**14  # in a node's encoder cache
_IMAGE_BLOCK_ROWS = 64  # the unit in which that cache holds whole images
_BATCH_POSITIONS = 2**14  # the most that a media encoder computes at once


class _EncoderConfig(Struct, frozen=True, kw_only=True, tag=True):
    """A multimodal encoder: transformer layers with bidirectional attention within each piece of media.

    A piece is an image tile or a stretch of audio. Its encoded rows replace the embeddings of placeholder tokens.
    """

    family: str  # the checkpoint's `model_type`
    placeholder: Annotated[int, Meta(ge=0)]  # the id of the tokens that the encoder's rows replace
    output_size: PositiveInt  # the text model's hidden size
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    hidden_act: Literal["gelu", "gelu_pytorch_tanh"]
    layer_norm_eps: float
    positions: PositiveInt  # the most that one piece has
    merged: PositiveInt  # how many positions are merged into one row

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(
                f"its encoder cannot split {self.hidden_size} values into {self.num_attention_heads} heads"
            )

    @property
    def max_rows(self) -> int:
        """The most rows that one piece is encoded into."""
        return self.positions // self.merged

    @property
    def feature_size(self) -> int:
        """The values of an encoded row."""
        return self.output_size

    @property
    def block_rows(self) -> int:
        """The rows in a block of the encoder cache. A piece takes whole blocks."""
        return self.max_rows

    @property
    def cache_blocks(self) -> int:
        return max(2 * -(-self.max_rows // self.block_rows), _KEPT_ROWS // self.block_rows)

    @property
    def parameters(self) -> int:
        layer = 4 * self.hidden_size + 2 * self.intermediate_size
        return self.hidden_size * (self.num_hidden_layers * layer + self.positions + self._outer_width)

    def pieces_per_batch(self, step_tokens: int) -> int:
        return max(1, min(_BATCH_POSITIONS, 2 * step_tokens) // self.positions)

    def working_values(self, step_tokens: int) -> int:
        """Twice a batch's peak activations, as for the text model, plus the rows in the encoder cache and in a step."""
        widest = 2 * self.intermediate_size + 6 * self.hidden_size
        rows = self.cache_blocks * self.block_rows + 4 * (self.max_rows + step_tokens)
        return 2 * self.pieces_per_batch(step_tokens) * self.positions * widest + rows * self.feature_size

    def accepts(self, pieces: list[MediaPiece], prompt_tokens: int) -> bool:
        """Whether the pieces have valid sizes, and lie within the prompt without overlapping."""
        limits = [*(piece.start for piece in pieces[1:]), prompt_tokens]
        return all(piece.end <= limit and self._fits(piece) for piece, limit in zip(pieces, limits, strict=True))

    def _fits(self, piece: MediaPiece) -> bool:
        if piece.grid:
            return False
        if piece.is_encoded:
            return piece.rows <= self.max_rows and len(piece.data) == 4 * piece.rows * self.output_size
        return self._rows_of(len(piece.data)) == piece.rows

    @property
    def _outer_width(self) -> int:
        """The parameters of the input and output projections together, divided by `hidden_size`."""
        raise NotImplementedError

    def _rows_of(self, size: int) -> int | None:
        """The rows that a piece of `size` bytes is encoded into, or None if no piece has that size."""
        raise NotImplementedError


# The encoders' tags are hashed into fingerprints, so they must not change.
class VisionEncoderConfig(_EncoderConfig, frozen=True, kw_only=True, tag="TileEncoder"):
    """A vision encoder for square tiles. A position is a patch of pixels, and a square of patches makes a row."""

    image_size: PositiveInt
    patch_size: PositiveInt
    scale_factor: PositiveInt

    @property
    def _outer_width(self) -> int:
        return 3 * self.patch_size**2 + self.merged * self.output_size

    def _rows_of(self, size: int) -> int | None:
        return self.max_rows if size == SCALES_BYTES + 3 * self.image_size**2 else None


class AudioEncoderConfig(_EncoderConfig, frozen=True, kw_only=True, tag="SoundEncoder"):
    """An audio encoder for log-mel spectrograms. A position is two frames, and also sees the frame after them."""

    num_mel_bins: PositiveInt

    @property
    def _outer_width(self) -> int:
        return 3 * (self.num_mel_bins + self.hidden_size) + self.output_size

    def _rows_of(self, size: int) -> int | None:
        positions, rest = divmod(size - 4 * self.num_mel_bins, 8 * self.num_mel_bins)
        return None if rest or positions > self.positions else positions // self.merged


class ImageEncoderConfig(_EncoderConfig, frozen=True, kw_only=True, tag=True):
    """A vision tower of `transformers`, which takes a whole image as one piece and gives a grid of features."""

    tower: Literal["qwen", "gemma3", "gemma4", "gemma4_unified", "pixtral"]
    source: str  # the wrapper's fields that the tower is built from, as JSON
    patch_size: PositiveInt
    tower_parameters: PositiveInt
    hidden_act: Literal["gelu"] = "gelu"  # the tower reads this and the next from `source`
    layer_norm_eps: float = 0.0
    num_hidden_layers: Annotated[int, Meta(ge=0)]
    fixed_side: PositiveInt | None = None  # of the grid, if every image is resized to one square
    deepstack: int = 0  # further features of each row, which are added to the outputs of the text model's first layers
    mrope_section: tuple[int, int, int] | None = None  # M-RoPE's frequencies for time, height and width
    bidirectional: Literal["all", "local"] | None = None  # the text layers in which a token sees all of its image
    pad_token_id: Annotated[int, Meta(ge=0)] = 0  # the token whose per-layer embeddings an image's rows get

    @property
    def feature_size(self) -> int:
        return self.output_size * (1 + self.deepstack)

    @property
    def block_rows(self) -> int:
        return _IMAGE_BLOCK_ROWS

    @property
    def parameters(self) -> int:
        return self.tower_parameters

    @property
    def merge_size(self) -> int:
        """The side in patches of the square that makes one feature."""
        return math.isqrt(self.merged)

    @property
    def feature_pixels(self) -> int:
        """The side of that square in pixels."""
        return self.merge_size * self.patch_size

    def tokens_of(self, grid: tuple[int, int]) -> int:
        """The tokens from an image's first feature to its last. Pixtral has one between any two lines."""
        return grid[0] * grid[1] + (grid[0] - 1) * (self.tower == "pixtral")

    def pieces_per_batch(self, step_tokens: int) -> int:
        return 1

    def working_values(self, step_tokens: int) -> int:
        """Pixtral also makes a mask for all pairs of patches, of which attention takes an aligned copy."""
        return super().working_values(step_tokens) + 2 * self.positions**2 * (self.tower == "pixtral")

    def _fits(self, piece: MediaPiece) -> bool:
        if piece.is_encoded or not piece.grid or (self.fixed_side and set(piece.grid) != {self.fixed_side}):
            return False
        size = SCALES_BYTES + 3 * piece.features * self.feature_pixels**2
        return piece.features <= self.max_rows and (piece.rows, len(piece.data)) == (self.tokens_of(piece.grid), size)


MediaEncoderConfig = VisionEncoderConfig | AudioEncoderConfig | ImageEncoderConfig
