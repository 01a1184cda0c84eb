"""A sequence's parameters: sampling, logit penalties, grammar, logprobs and hidden states, media, and LoRA adapter."""

from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct, field
from msgspec.structs import replace
from numpy.typing import NDArray

MAX_PIECES = 1024  # of one prompt
MAX_MEDIA_BYTES = 128 * 2**20  # of those together
SCALES_BYTES = 24  # in front of a tile's pixels


MAX_CHOICES = 128  # from one prefill
MAX_TOP_LOGPROBS = 128
MAX_CHOSEN_IDS = 128
MAX_GRAMMAR_CHARACTERS = 2**18
MAX_MAGNITUDE = 65504  # in embeddings that a request brings: finite in every type that a node computes in
MAX_BAD_WORD_TOKENS = 4096  # of all of a sequence's bad words together

# The revision of `SequenceOptions` that this release applies. A node skips the fields that it does not know, so a
# router gives a sequence only to nodes that report at least the revision that its options need. Unlike a new
# `PROTOCOL_VERSION`, a new revision leaves old and new nodes paired for all other sequences.
OPTIONS_REVISION = 2

Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]


Seed = Annotated[int, Meta(ge=0)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
ShortName = Annotated[str, Meta(max_length=256)]
_GridSide = Annotated[int, Meta(ge=1, le=2**16)]
TenantWeight = Annotated[float, Meta(ge=0.001, le=1000)]


class SamplingParams(Struct, frozen=True):
    """Sampling parameters and stop conditions of one sequence."""

    max_new_tokens: Count  # with 0, only the prompt is computed, for its logprobs or hidden states
    temperature: Annotated[float, Meta(ge=0)] = 0.0  # 0 is greedy
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Count = 0  # 0 is off
    seed: Seed = 0
    stop_ids: frozenset[int] = frozenset()
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0


class LogitsProcessorParams(Struct, frozen=True, omit_defaults=True):
    """Logit bias, penalties, a custom logit processor and bans, which are applied in this order before sampling."""

    bias: dict[Count, Annotated[float, Meta(ge=-100, le=100)]] = {}
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] = 1.0  # on the prompt's tokens too
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    processor: ShortName | None = None  # an installed plug-in
    processor_params: bytes = b"{}"  # a JSON object
    min_new_tokens: Count = 0  # until then, no stop id is sampled
    allowed_mask: bytes = b""  # if set, only these tokens are sampled; see `token_mask`
    # A word's last token is not sampled while the output ends in its other tokens.
    bad_words: Annotated[list[Annotated[list[Count], Meta(min_length=1)]], Meta(max_length=MAX_BAD_WORD_TOKENS)] = []

    @property
    def has_bans(self) -> bool:
        return bool(self.allowed_mask or self.bad_words)


def token_mask(ids: list[int] | slice, vocab_size: int) -> NDArray[np.uint8]:
    """A bitmask in which these tokens are set. Like a grammar's mask, it has whole 32-bit words."""
    bits = np.zeros(-(-vocab_size // 32) * 32, bool)
    bits[:vocab_size][ids] = True
    return np.packbits(bits, bitorder="little")


class Grammar(Struct, frozen=True):
    """A grammar for structured output."""

    text: Annotated[str, Meta(max_length=MAX_GRAMMAR_CHARACTERS)]  # as llguidance takes it
    field: ShortName  # the request field that it came from, for error messages
    # The start of the answer that the client wrote itself, at the prompt's end. The output goes on from it.
    begun: Annotated[str, Meta(max_length=MAX_GRAMMAR_CHARACTERS)] = ""
    salt: ShortName = ""  # only grammars with the same one are compiled once for both


class OutputOptions(Struct, frozen=True, omit_defaults=True):
    """Which logprobs and hidden states to return. Logprobs are the model's own, before penalties and temperature."""

    logprobs: bool = False  # of the output
    prompt_from: Annotated[int, Meta(ge=1)] | None = None  # the first token of the prompt that is scored
    top: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    ids: Annotated[list[Count], Meta(max_length=MAX_CHOSEN_IDS)] = []  # scored at every position
    states_from: Count | None = None  # the first position whose hidden state is read
    # A row for each position; or rows that add up to the sum of those; or each through the classification head.
    states: Literal["each", "summed", "classified"] = "each"
    ranks: bool = False  # each scored token of the prompt also has its rank in the vocabulary, from 1

    @property
    def row(self) -> np.dtype[np.void]:
        """The dtype of one position's logprobs: its own token's, the top ones in falling order, and those of `ids`."""
        top, ids = (self.top,), (len(self.ids),)
        return np.dtype([("own", "<f4"), ("top", "<f4", top), ("chosen", "<f4", ids), ("top_ids", "<i4", top)])

    @property
    def prompt_row(self) -> np.dtype[np.void]:
        return np.dtype([*self.row.descr, ("rank", "<i4")]) if self.ranks else self.row


class MediaPiece(Struct, frozen=True, array_like=True):
    """An image or a tile of one, a video frame or an audio clip: decoded, checked, and as an encoder takes it.

    It stands for consecutive tokens of the prompt. Those keep the placeholder's id, and so are real tokens.
    """

    start: Annotated[int, Meta(ge=0, le=2**31 - 1)]
    rows: Annotated[int, Meta(ge=1, le=2**31 - 1)]
    digest: Annotated[bytes, Meta(min_length=32, max_length=32)]  # SHA-256 of what follows, for the cache keys
    is_encoded: bool  # true if `data` is already the encoder's output, as float32 rows
    # An image: a factor and then an offset for each colour, in float32, then its pixels as RGB bytes.
    # A sound: its log-mel spectrogram, frame by frame, in float32.
    data: memoryview
    # A whole image's features, down and across. Its `rows` also count any tokens that break its lines.
    grid: tuple[_GridSide, _GridSide] | None = None

    @property
    def features(self) -> int:
        """The number of its tokens whose embeddings the encoder gives."""
        return self.grid[0] * self.grid[1] if self.grid else self.rows

    @property
    def end(self) -> int:
        return self.start + self.rows

    def blank(self) -> "MediaPiece":
        return replace(self, data=memoryview(b""))


MediaPieces = Annotated[list[MediaPiece], Meta(max_length=MAX_PIECES)]  # in the order of their positions


class SequenceOptions(Struct, frozen=True, omit_defaults=True):
    """Per-sequence options beyond plain sampling. Most sequences have none.

    Positions count from the start of the prompt, so nothing here changes when a sequence moves to another node.
    """

    output_start: Annotated[int, Meta(ge=1)]  # the length of the client's prompt; a move adds tokens behind it
    logits_params: LogitsProcessorParams | None = field(default=None, name="shaping")
    grammar: Grammar | None = None
    outputs: OutputOptions | None = field(default=None, name="wanted")
    # Input embeddings: float32 rows in place of the first tokens, whose ids are then beyond the vocabulary and serve
    # only as cache keys.
    embeds: bytes = b""
    salt: Annotated[str, Meta(max_length=1024)] = ""  # only sequences with the same one share cached pages
    media: MediaPieces = []
    adapter: ShortName = ""  # the digest of its LoRA adapter
    # Tenants share a node in proportion to their weights.
    tenant: ShortName = ""
    weight: TenantWeight = 1.0

    @property
    def revision(self) -> int:
        """The lowest `OPTIONS_REVISION` of a node that applies all of these options."""
        if any(piece.grid for piece in self.media):
            return 2
        return int(bool((self.logits_params and self.logits_params.has_bans) or (self.outputs and self.outputs.ranks)))

    @property
    def cache_scope(self) -> str:
        """Everything besides the tokens and media that changes the KV, or limits who may share it."""
        return f"{self.salt}\0{self.adapter}" if self.adapter else self.salt


class AuxOutputs(Struct, array_like=True):
    """The logprobs and hidden states that a sequence has produced since its last update."""

    output: bytes = b""  # an `OutputOptions.row` for each new token
    prompt: bytes = b""  # a `prompt_row` for each scored token of the prompt
    states: bytes = b""  # hidden states, as float32 rows

    def extend(self, later: "AuxOutputs") -> None:
        self.output += later.output
        self.prompt += later.prompt
        self.states += later.states
