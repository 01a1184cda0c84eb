"""Decides whether a sequence that a node has failed is tried again, and from where it goes on."""

from dataclasses import dataclass, field

import msgspec

from kvrelay.protocol.directory import Fingerprint
from kvrelay.protocol.messages import Sampling, Update

MAX_ATTEMPTS = 4


@dataclass(eq=False, slots=True)
class Course:
    """One sequence, over all its attempts."""

    prompt: list[int]
    sampling: Sampling
    delivered: list[int] = field(default_factory=list)
    cached_tokens: int = 0
    fingerprint: Fingerprint | None = None  # of the node that began the answer: no other model may go on with it
    avoided: set[str] = field(default_factory=set)  # the nodes that have failed it, one for each attempt

    def rest(self) -> tuple[list[int], Sampling]:
        """Delivered tokens become prompt. The noise depends on the position alone, so what follows is unchanged."""
        left = self.sampling.max_new_tokens - len(self.delivered)
        return self.prompt + self.delivered, msgspec.structs.replace(self.sampling, max_new_tokens=left)

    def deliver(self, update: Update, fingerprint: Fingerprint) -> Update:
        if not self.delivered:
            self.cached_tokens, self.fingerprint = update.cached_tokens, fingerprint
        self.delivered += update.tokens
        if update.cached_tokens == self.cached_tokens:
            return update
        return msgspec.structs.replace(update, cached_tokens=self.cached_tokens)

    def may_retry_without(self, node: str) -> bool:
        self.avoided.add(node)
        return len(self.avoided) < MAX_ATTEMPTS

    @property
    def is_last_attempt(self) -> bool:
        """It goes without a prefill node, as there is then least to go wrong."""
        return len(self.avoided) == MAX_ATTEMPTS - 1
