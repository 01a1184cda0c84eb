"""A sequence as its router tracks it over all attempts, so that another node can continue it after a failure."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from kvrelay.protocol.desired_state import WeightsVersion
from kvrelay.protocol.directory import Fingerprint
from kvrelay.protocol.messages import AttemptTiming, RefusalStatus, SequenceUpdate
from kvrelay.protocol.sampling_params import SamplingParams, SequenceOptions
from kvrelay.router.routing.prefix_index import PromptHashes

_STALE_SECONDS = 1.0


class FailedPair(NamedTuple):
    """The incarnations of an attempt that failed. If it was not the hand-off's fault, it is the decode node alone."""

    decode: str
    prefill: str | None


@dataclass(slots=True)
class AttemptRecord:
    """One attempt, for logs and traces. Its times are on the dispatcher's clock."""

    room: int
    decode: str  # the nodes' ids
    prefill: str | None
    started: float
    timing: AttemptTiming | None = None  # once it has brought a token
    first_token: float | None = None
    ended: float | None = None
    failure: str | None = None  # why it failed, or was declined


@dataclass(eq=False, slots=True)
class RoutedSequence:
    """One sequence, over all its attempts."""

    prompt: list[int]
    sampling: SamplingParams
    priority: int = 0
    options: SequenceOptions | None = None
    request: int = 0  # as in `Submit`
    is_internal: bool = False  # the router's own, such as a health check, which is never shed
    delivered: list[int] = field(default_factory=list)
    cached_tokens: int = 0
    fingerprint: Fingerprint | None = None  # of the node that began the answer: no other model may go on with it
    weights: WeightsVersion | None = None  # and no other version
    failures: list[FailedPair] = field(default_factory=list)  # since its last token, so a long stream can move often
    declined: dict[str, int] = field(default_factory=dict)  # HTTP status, by the node that would not take it
    attempt_records: list[AttemptRecord] = field(default_factory=list)
    held_since: float | None = None  # when the load shedder first made it wait
    awaited: str = ""  # the decode node that it then waits for
    prefixes: PromptHashes = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.prefixes = PromptHashes(self.prompt, self.options)

    @property
    def is_admitted(self) -> bool:
        """Whether a node has taken the sequence before, so that no full queue may refuse it."""
        return bool(self.delivered or self.failures or self.weights)

    def remaining(self) -> tuple[list[int], SamplingParams]:
        """The prompt and parameters of the next attempt, in which the delivered tokens are part of the prompt.

        Sampling noise depends on the seed and position alone, so the tokens that follow are unchanged.
        """
        if not self.delivered:
            return self.prompt, self.sampling
        left = self.sampling.max_new_tokens - len(self.delivered)
        return self.prompt + self.delivered, msgspec.structs.replace(self.sampling, max_new_tokens=left)

    def is_plausible(self, update: SequenceUpdate) -> bool:
        """Checks an update's length: a node sends at least one token, and finishes when it reaches the limit."""
        left = self.sampling.max_new_tokens - len(self.delivered)
        if not left:
            return bool(update.finish) and not update.tokens
        return 0 < len(update.tokens) <= (left if update.finish else left - 1)

    def deliver(
        self, update: SequenceUpdate, fingerprint: Fingerprint, weights: WeightsVersion | None = None
    ) -> SequenceUpdate:
        """Records an update, and returns it with the cached token count of the attempt that began the answer."""
        if not self.delivered:
            self.cached_tokens, self.fingerprint, self.weights = update.cached_tokens, fingerprint, weights
        self.delivered += update.tokens
        self.failures.clear()
        self.declined.clear()
        if update.cached_tokens == self.cached_tokens:
            return update
        return msgspec.structs.replace(update, cached_tokens=self.cached_tokens)

    def decline(self, node: str, status: int, waited: float, well: Container[str] = ()) -> None:
        """Records a refusal that costs no attempt, and forgets the earlier ones that may be out of date.

        After a wait, the nodes that were full or leaving before it may be so no longer. Those in `well` have reported
        as much during it, however short it was.
        """
        if waited > _STALE_SECONDS:
            self.declined = {
                other: before for other, before in self.declined.items() if before == RefusalStatus.QUARANTINED
            }
        self.declined = {
            other: why for other, why in self.declined.items() if why != RefusalStatus.LEAVING or other not in well
        }
        self.declined[node] = status

    def fail(self, failure: FailedPair) -> None:
        self.failures.append(failure)
        self.declined.clear()
