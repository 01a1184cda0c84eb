"""What every part knows of the encoder that turns a model's images or sounds into rows of its prompt."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from kvrelay.checkpoint.numbers import Size
from kvrelay.protocol.media import SCALES_BYTES, Piece

_KEPT_ROWS = 2**14
_BATCH_POSITIONS = 2**14


class _Encoder(Struct, frozen=True, kw_only=True, tag=True):
    """A multimodal encoder: transformer layers with bidirectional attention within each piece of media.

    A piece is an image tile or a stretch of audio. Its encoded rows replace the embeddings of placeholder tokens.
    """

    family: str  # the checkpoint's `model_type`
    placeholder: Annotated[int, Meta(ge=0)]  # the id of the tokens that the encoder's rows replace
    output_size: Size  # the text model's hidden size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    hidden_act: Literal["gelu", "gelu_pytorch_tanh"]
    layer_norm_eps: float
    positions: Size  # the most that one piece has
    merged: Size  # how many positions are merged into one row

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(
                f"its encoder cannot split {self.hidden_size} values into {self.num_attention_heads} heads"
            )

    @property
    def most_rows(self) -> int:
        """The most rows that one piece is encoded into."""
        return self.positions // self.merged

    @property
    def places(self) -> int:
        """How many encoded pieces a node's encoder cache holds."""
        return max(2, _KEPT_ROWS // self.most_rows)

    @property
    def parameters(self) -> int:
        layer = 4 * self.hidden_size + 2 * self.intermediate_size
        return self.hidden_size * (self.num_hidden_layers * layer + self.positions + self._outer_width)

    def pass_pieces(self, step_tokens: int) -> int:
        return max(1, min(_BATCH_POSITIONS, 2 * step_tokens) // self.positions)

    def working_values(self, step_tokens: int) -> int:
        """Twice a batch's peak activations, as for the text model, plus the rows in the encoder cache and in a step."""
        widest = 2 * self.intermediate_size + 6 * self.hidden_size
        rows = (self.places + 4) * self.most_rows + 4 * step_tokens
        return 2 * self.pass_pieces(step_tokens) * self.positions * widest + rows * self.output_size

    def takes(self, pieces: list[Piece], prompt_tokens: int) -> bool:
        """Whether the pieces have valid sizes, and lie within the prompt without overlapping."""
        limits = [*(piece.start for piece in pieces[1:]), prompt_tokens]
        return all(piece.end <= limit and self._fits(piece) for piece, limit in zip(pieces, limits, strict=True))

    def _fits(self, piece: Piece) -> bool:
        if piece.is_encoded:
            return piece.rows <= self.most_rows and len(piece.data) == 4 * piece.rows * self.output_size
        return self._rows_of(len(piece.data)) == piece.rows

    @property
    def _outer_width(self) -> int:
        """The parameters of the input and output projections together, divided by `hidden_size`."""
        raise NotImplementedError

    def _rows_of(self, size: int) -> int | None:
        """The rows that a piece of `size` bytes is encoded into, or None if no piece has that size."""
        raise NotImplementedError


class TileEncoder(_Encoder, frozen=True, kw_only=True, tag="TileEncoder"):  # the tag is hashed into fingerprints
    """A vision encoder for square tiles. A position is a patch of pixels, and a square of patches makes a row."""

    image_size: Size
    patch_size: Size
    scale_factor: Size

    @property
    def _outer_width(self) -> int:
        return 3 * self.patch_size**2 + self.merged * self.output_size

    def _rows_of(self, size: int) -> int | None:
        return self.most_rows if size == SCALES_BYTES + 3 * self.image_size**2 else None


class SoundEncoder(_Encoder, frozen=True, kw_only=True, tag="SoundEncoder"):  # the tag is hashed into fingerprints
    """An audio encoder for log-mel spectrograms. A position is two frames, and also sees the frame after them."""

    num_mel_bins: Size

    @property
    def _outer_width(self) -> int:
        return 3 * (self.num_mel_bins + self.hidden_size) + self.output_size

    def _rows_of(self, size: int) -> int | None:
        positions, rest = divmod(size - 4 * self.num_mel_bins, 8 * self.num_mel_bins)
        return None if rest or positions > self.positions else positions // self.merged


MediaEncoder = TileEncoder | SoundEncoder
