"""Cache groups: the layers of a model that keep the same positions, and so share one pool of pages.

Group 0 keeps KV for every token, in the main pool. Each other group has a *state pool*, and keeps only what a sequence
needs to continue: a sliding window of one size, or recurrent states. A sequence can resume from the prefix cache only
where every group has that, which is likely only at its *checkpoints*.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kvrelay.checkpoint.config import CacheSpec

MAX_STATE_CHECKPOINTS = 20  # states that one span writes: the resumable ones of `Checkpoints.of_prompt`, and its last

_SPECULATED_AHEAD = 34  # tokens in two steps in flight, with the most draft tokens
# The tokens at the end of a chat's prompt that its next turn may lack, such as an empty block of reasoning.
_GENERATION_PROMPT_TOKENS = 4
# Where a shared prefix may end, in 64ths of a prompt and the most useful first: sixteenths, and two near the end.
_GUESSED_ENDS = (60, 32, 48, 16, 56, 63, 40, 24, 8, 62, 52, 44, 36, 28, 20, 12)
_MAX_TENTATIVE = 4
_TOKENS_PER_FINE = 256  # a prompt's new tokens for each fine checkpoint, so that writing states adds little time


class RetentionPolicy(NamedTuple):
    """The retention policy of a state pool: which of its pages a sequence needs at each position.

    With a `window`, the layers have sliding-window attention. Without one they are recurrent, and a page holds one
    state. It has the index of the KV page with the last token that the state has seen.
    """

    page_size: int
    step_tokens: int
    window: int | None = None
    steps_in_flight: int = 2
    speculates: bool = True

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
        ahead = max(_SPECULATED_AHEAD * self.speculates, self.steps_in_flight * (self.step_tokens if is_prompt else 1))
        # It keeps the window before its last whole page, and has up to a page of tokens after that.
        behind, after = -(-(self.window - 1) // self.page_size), -(-(self.page_size - 1 + ahead) // self.page_size)
        return min(pages, behind + after)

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
    # Guesses, the most useful first. Unless a prompt resumes from one, they are evicted before the likely ones.
    tentative: tuple[int, ...] = ()
    fine: tuple[int, ...] = ()  # between the tentative ones, and evicted before those

    @classmethod
    def of_prompt(
        cls, tokens: list[int], resumed: int, shared: int, page_size: int, stop_ids: frozenset[int] = frozenset()
    ) -> "Checkpoints":
        """The checkpoints of a prompt that resumes after `resumed` pages, and has `shared` in common with the cache.

        The next turn of a conversation resumes at the prompt's end, and a third use of a shared prefix where this
        prompt leaves the cache. For a second use, the prefix's end has to be guessed. Chats share whole messages, which
        end with one of the `stop_ids`: the first new one, such as a system prompt, or all but the last. For other
        prompts, there are checkpoints along the way, and the more the longer they are.
        """
        ends = {max(0, len(tokens) - lacking) // page_size for lacking in (1, _GENERATION_PROMPT_TOKENS)}
        likely, start = frozenset({resumed, shared, *ends}), shared * page_size
        messages = (start + 1 + np.isin(tokens[start:], [*stop_ids]).nonzero()[0]).tolist() if stop_ids else []
        guesses = *messages[:-1][:1], *messages[-2:-1], *(len(tokens) * end // 64 for end in _GUESSED_ENDS)
        distinct = dict.fromkeys(position // page_size for position in guesses)
        new = tuple(pages for pages in distinct if pages > shared and pages not in likely)[: len(_GUESSED_ENDS)]
        return cls(likely, new[:_MAX_TENTATIVE], new[_MAX_TENTATIVE:][: (len(tokens) - start) // _TOKENS_PER_FINE])

    @property
    def guessed(self) -> tuple[int, ...]:
        return self.tentative + self.fine
