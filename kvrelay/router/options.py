"""The sampling options that every route takes, and their limits."""

import secrets

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.messages import Sampling
from kvrelay.router.grammars import Constraints
from kvrelay.router.text.tokenizer import Tokenizer

MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024


class Options(Constraints, kw_only=True):
    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    seed: int | None = None
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    custom_logit_processor: str | None = None

    @property
    def stops(self) -> list[str]:
        """An empty string is what a blank form field sends, and means none."""
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))

    def check(self, tokenizer: Tokenizer) -> None:
        if self.temperature < 0:
            raise RequestError(f"`temperature` must be at least 0, not {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise RequestError(f"`top_p` must be above 0 and at most 1, not {self.top_p}")
        if self.top_k < -1:
            raise RequestError(f"`top_k` must be at least 1, or -1 for no limit, not {self.top_k}")
        if any(isinstance(each, list) and len(each) > MAX_STOPS for each in (self.stop, self.stop_token_ids)):
            raise RequestError(f"`stop` and `stop_token_ids` may each have at most {MAX_STOPS} entries")
        if any(len(stop) > MAX_STOP_CHARACTERS for stop in self.stops):
            raise RequestError(f"a `stop` string may have at most {MAX_STOP_CHARACTERS} characters")
        check_ids(self.stop_token_ids, "`stop_token_ids`", tokenizer)

    def for_nodes(self, max_new_tokens: int, tokenizer: Tokenizer) -> Sampling:
        """A missing seed is minted here, so that every node samples alike."""
        return Sampling(
            max_new_tokens=max_new_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k if 0 < self.top_k < tokenizer.vocab_size else 0,
            seed=secrets.randbits(64) if self.seed is None else self.seed % 2**64,
            stop_ids=frozenset(self.stop_token_ids).union(() if self.ignore_eos else tokenizer.eos_ids),
        )


def check_ids(ids: list[int], where: str, tokenizer: Tokenizer) -> None:
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < tokenizer.vocab_size:
            raise RequestError(
                f"token id {token} in {where} is outside the vocabulary, 0 to {tokenizer.vocab_size - 1}"
            )
