"""How far back a layer looks that does not keep every token, and so which pages of the tail pool a sequence needs."""

from typing import NamedTuple

_DECODED_AHEAD = 17  # tokens in flight, with the most draft tokens
_STATES_OF_A_STREAM = 3  # the last whole page's, the growing one, and the next
_STATES_OF_A_PROMPT = 7  # the first two, two for each step in flight, and one where the prompt leaves the cache


class Reach(NamedTuple):
    """Which pages of the state pool a sequence needs at each position.

    With a `window`, the layers have sliding-window attention. Without one they are recurrent (SSM), and a page holds
    the state after its last computed token.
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

    def first_kept(self, length: int) -> int:
        """The first page that a sequence keeps: enough for another to resume from its last whole page."""
        return self.first(length // self.page_size * self.page_size)

    def written(self, start: int, end: int, checkpoint: int) -> list[int]:
        """The pages that a span fills. A recurrent state is kept only where some sequence is likely to resume."""
        pages = range(start // self.page_size, -(-end // self.page_size))
        if self.window:
            return list(pages)
        return [page for page in {checkpoint, end // self.page_size - 1, pages[-1]} if page in pages]

    def quota(self, pages: int, is_prompt: bool) -> int:
        """The most state pages that a sequence of that many KV pages holds at one time."""
        if not self.window:
            return min(pages, _STATES_OF_A_PROMPT if is_prompt else _STATES_OF_A_STREAM)
        ahead = max(_DECODED_AHEAD, 2 * self.step_tokens * is_prompt)
        return min(pages, -(-(self.window + ahead) // self.page_size) + 2)
