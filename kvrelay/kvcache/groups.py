"""Cache groups: the layers of a model that keep the same positions, and so share one pool of pages.

Group 0 keeps KV for every token, in the main pool. Each other group has a *state pool*, and keeps only what a sequence
needs to continue: a sliding window of one size, or recurrent states. A sequence can resume from the prefix cache only
where every group has that, which is likely only at its *checkpoints*.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kvrelay.checkpoint.config import CacheSpec

MAX_STATE_CHECKPOINTS = 8  # states that one span writes: the resumable ones of `Checkpoints.of_prompt`, and its last

_DECODED_AHEAD = 17  # tokens in flight, with the most draft tokens
# The tokens at the end of a chat's prompt that its next turn may lack, such as an empty block of reasoning.
_GENERATION_PROMPT_TOKENS = 4
_TENTATIVE_SHARES = (15 / 16, 1 / 2, 3 / 4, 1 / 4)  # of a prompt, the most useful first
_MAX_TENTATIVE = 4


class RetentionPolicy(NamedTuple):
    """The retention policy of a state pool: which of its pages a sequence needs at each position.

    With a `window`, the layers have sliding-window attention. Without one they are recurrent, and a page holds one
    state. It has the index of the KV page with the last token that the state has seen.
    """

    page_size: int
    step_tokens: int
    window: int | None = None

    def first(self, position: int) -> int:
        """The first page that the token at this position reads."""
        return max(0, position - (self.window or 2) + 1) // self.page_size

    def needed(self, length: int) -> range:
        """The pages that are needed to continue after this many tokens."""
        return range(self.first(length), -(-length // self.page_size))

    def quota(self, pages: int, is_prompt: bool) -> int:
        """The pages that a sequence of that many KV pages reserves, so that none of its steps finds the pool empty."""
        if not self.window:
            return 1 + is_prompt  # the state that is updated in place, and a cached one to start from
        ahead = max(_DECODED_AHEAD, 2 * self.step_tokens * is_prompt)
        return min(pages, -(-(self.window + ahead) // self.page_size) + 2)

    def resumable(self, is_cached: Callable[[int], bool], end: int) -> int:
        """The most pages, up to `end`, after which all pages that the next token reads are cached."""
        for index in reversed(range(end)):
            if not is_cached(index):
                end = index
            elif index <= self.first(end * self.page_size):
                return end
        return 0


class CacheGroup(NamedTuple):
    """A cache group with a state pool."""

    spec: CacheSpec
    retention: RetentionPolicy
    pages: int = 0


def resumable(groups: Sequence[tuple[RetentionPolicy, Callable[[int], bool]]], end: int) -> int:
    """The most pages, up to `end`, after which all groups can resume. Each comes with a test for a cached index."""
    while (lowest := min((policy.resumable(is_cached, end) for policy, is_cached in groups), default=end)) < end:
        end = lowest
    return end


class Checkpoints(NamedTuple):
    """The positions in a prompt, in whole pages, from which later prompts may want to resume."""

    likely: frozenset[int]
    tentative: tuple[int, ...] = ()  # the most useful first; they are evicted first, unless a prompt resumes from one

    @classmethod
    def of_prompt(
        cls, tokens: list[int], resumed: int, shared: int, page_size: int, stop_ids: frozenset[int] = frozenset()
    ) -> "Checkpoints":
        """The checkpoints of a prompt that resumes after `resumed` pages, and has `shared` in common with the cache.

        The next turn of a conversation resumes at the prompt's end, and a third use of a shared prefix where this
        prompt leaves the cache. For a second use, the prefix's end has to be guessed. Chats share whole messages, which
        end with one of the `stop_ids`: the first new one, such as a system prompt, or all but the last. For other
        prompts, there are a few checkpoints along the way.
        """
        ends = {max(0, len(tokens) - lacking) // page_size for lacking in (1, _GENERATION_PROMPT_TOKENS)}
        likely, start = frozenset({resumed, shared, *ends}), shared * page_size
        messages = (start + 1 + np.isin(tokens[start:], [*stop_ids]).nonzero()[0]).tolist() if stop_ids else []
        guesses = *messages[:-1][:1], *messages[-2:-1], *(int(len(tokens) * share) for share in _TENTATIVE_SHARES)
        distinct = dict.fromkeys(position // page_size for position in guesses)
        return cls(
            likely, tuple(pages for pages in distinct if pages > shared and pages not in likely)[:_MAX_TENTATIVE]
        )
