"""How long a model's work takes on one kind of device: all that the simulator knows of hardware."""

from bisect import bisect_left
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

Cost = Annotated[float, Meta(ge=0, le=1e4)]  # seconds
Size = Annotated[int, Meta(ge=1, le=2**30)]
Curve = Annotated[list[tuple[Size, Annotated[float, Meta(ge=1e-6, le=1e4)]]], Meta(min_length=2)]  # rows, seconds


class Work(NamedTuple):
    """The size of one step. Each span in it is a single decode token, or a prefill chunk."""

    rows: int
    context: int = 0  # tokens that the decode tokens attend to
    prefix: int = 0  # tokens before the chunks
    pairs: int = 0  # query-key pairs in the chunks; 0 if the step has no chunk

    @staticmethod
    def of(spans: list[tuple[int, int]]) -> "Work":
        """Each span is its start and its length."""
        rows = context = prefix = pairs = 0
        for start, length in spans:
            rows += length
            if length == 1:
                context += start
            else:
                prefix += start
                pairs += length * start + length * length // 2
        return Work(rows, context, prefix, pairs)


class StepTimes(Struct, frozen=True):
    """A step's time: a curve over its rows, plus a cost per unit of each other field of `StepWork`."""

    decode: Curve  # for a step with only decode tokens
    prompt: Curve  # for a step with a prefill chunk
    context: Cost
    prefix: Cost
    pair: Cost

    def __post_init__(self) -> None:
        for curve in (self.decode, self.prompt):
            if [rows for rows, _ in curve] != sorted({rows for rows, _ in curve}):
                raise ValueError("a curve's rows must rise")

    def seconds(self, work: Work) -> float:
        attention = work.context * self.context + work.prefix * self.prefix + work.pairs * self.pair
        return _along(self.prompt if work.pairs else self.decode, work.rows) + attention


class Link(Struct, frozen=True):
    """The KV transfer link between a prefill node and a decode node."""

    bytes_per_second: Annotated[float, Meta(ge=1)]
    write_seconds: Cost  # the latency of any write
    bands: Size  # groups of layers whose KV is sent while the step still runs


class Profile(Struct, frozen=True):
    """The speeds and sizes of a node with one device."""

    source: str
    steps: StepTimes
    request_seconds: Cost  # outside the steps, until the first token: HTTP, checks and messages
    request_token_seconds: Cost  # added for each prompt token
    link: Link | None
    token_bytes: Size
    pool_tokens: Size
    max_tokens: Size  # of one sequence
    page_size: Size
    step_tokens: Size
    max_sequences: Size


def _along(curve: Curve, rows: int) -> float:
    """Linear between the curve's points, constant before the first, and proportional beyond the last."""
    index = bisect_left(curve, (rows, 0))
    if index == len(curve):
        return curve[-1][1] * rows / curve[-1][0]
    (left, low), (right, high) = curve[max(0, index - 1)], curve[index]
    return low + (high - low) * (rows - left) / (right - left) if index else low
