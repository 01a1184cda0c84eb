"""One generation, as a node sees it."""

from dataclasses import dataclass, field

from kvrelay.kvcache.pool import Holding
from kvrelay.protocol.messages import FinishReason, Sampling


@dataclass(eq=False, slots=True)
class Sequence:
    room: int
    client: str  # who hears of its progress: a router, or a decode node
    tokens: list[int]  # the prompt, then the accepted output
    sampling: Sampling
    age: int  # order of arrival
    priority: int = 0
    admitted: bool = False  # by another node, so it is older than its age here says
    prompt_length: int = field(init=False)
    cached_tokens: int = 0  # of the prompt, that nobody had to compute
    finish: FinishReason | None = None

    holding: Holding | None = None
    reserved_at: float = 0.0
    denied_at: int = -1  # the pool's version when it last had no room for it
    landed: int = 0  # tokens whose KV is in its pages
    planned: int = 0  # the same, once the steps in flight are over
    span_index: int = 0  # in the last step that it was part of
    pins: int = 0  # steps and transfers that may still touch its pages
    ended: bool = False

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def max_kv_length(self) -> int:
        """The last token is sampled but never computed."""
        return self.prompt_length + self.sampling.max_new_tokens - 1

    def accept(self, token: int) -> None:
        """Every output token passes through here, whichever node sampled it."""
        self.tokens.append(token)
        if token in self.sampling.stop_ids:
            self.finish = "stop"
        elif len(self.tokens) > self.max_kv_length:
            self.finish = "length"

    def note_cached(self, tokens: int) -> None:
        """Only the first prefill counts. One after a retraction finds the sequence's own work."""
        if len(self.tokens) == self.prompt_length:
            self.cached_tokens = tokens


def precedence(sequence: Sequence) -> tuple[int, bool, int]:
    """Under pressure the lowest is served first, and retracted last."""
    return -sequence.priority, not sequence.admitted, sequence.age
