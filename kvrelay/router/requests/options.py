"""The sampling options that every route takes, and their limits."""

import re
import secrets
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.extras import MAX_CHOICES, Count, Penalty, Shaping
from kvrelay.protocol.messages import Sampling
from kvrelay.router.grammars import Constraints
from kvrelay.router.requests.defaults import Defaults, MinP, RepetitionPenalty, Temperature, TopK, TopP
from kvrelay.router.text.tokenizer import Tokenizer

MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_STOP_PATTERNS = 16
MAX_PATTERN_CHARACTERS = 256
MAX_BIASES = 1024
MAX_CUSTOM_PARAMS_BYTES = 2**14

Stop = Annotated[str, Meta(max_length=MAX_STOP_CHARACTERS)]
Pattern = Annotated[str, Meta(max_length=MAX_PATTERN_CHARACTERS)]

_PLUG_IN_NAME = re.compile(r"[\w.-]{1,256}")
_NO_LOGITS_PROCESSING = Shaping()


class Options(Constraints, kw_only=True):
    """The sampling options that every route accepts. An option left as None takes the model's default."""

    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    temperature: Temperature | None = None
    do_sample: bool = True  # as in TGI, false is greedy
    top_p: TopP | None = None
    top_k: TopK | None = None
    min_p: MinP | None = None
    seed: int | None = None
    repetition_penalty: RepetitionPenalty | None = None
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    logit_bias: Annotated[dict[int, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=MAX_BIASES)] = {}
    custom_logit_processor: str | None = None
    custom_params: dict[str, Any] = {}
    min_new_tokens: Count | None = None
    min_tokens: Count | None = None  # vLLM's name for the same
    stop: Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)] | None = None
    stop_regex: Pattern | Annotated[list[Pattern], Meta(max_length=MAX_STOP_PATTERNS)] = []
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_STOPS)] = []
    ignore_eos: bool = False
    no_stop_trim: bool = False
    include_stop_str_in_output: bool = False  # vLLM's name for the same
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # either way, a `tokenizers` tokenizer adds none
    stream_interval: Annotated[int, Meta(ge=1)] = 1

    @property
    def stops(self) -> list[str]:
        return _listed(self.stop)

    @property
    def stop_patterns(self) -> list[str]:
        return _listed(self.stop_regex)

    @property
    def fewest_tokens(self) -> int:
        return self.min_new_tokens or self.min_tokens or 0

    def check(self, tokenizer: Tokenizer) -> None:
        """Validates what the fields' types cannot express."""
        if self.stop_token_ids:
            check_ids(self.stop_token_ids, "`stop_token_ids`", tokenizer)
        if self.logit_bias:
            check_ids(list(self.logit_bias), "`logit_bias`", tokenizer)
        if self.min_tokens and self.min_tokens != self.fewest_tokens:
            raise RequestError("`min_tokens` and `min_new_tokens` are one option, and they differ")
        if self.stops or self.stop_patterns:
            tokenizer.require_text("`stop`" if self.stops else "`stop_regex`")
        if self.custom_logit_processor and not _PLUG_IN_NAME.fullmatch(self.custom_logit_processor):
            raise RequestError("`custom_logit_processor` is the name of an installed plug-in; code is never run")
        if self.custom_params and not self.custom_logit_processor:
            raise RequestError("`custom_params` needs a `custom_logit_processor` to read it")
        if self.custom_params and len(msgspec.json.encode(self.custom_params)) > MAX_CUSTOM_PARAMS_BYTES:
            raise RequestError(f"`custom_params` may take at most {MAX_CUSTOM_PARAMS_BYTES} bytes as JSON")

    def sampling(self, max_new_tokens: int, defaults: Defaults, tokenizer: Tokenizer) -> Sampling:
        """The parameters for the nodes. A missing seed is chosen here, so that every node samples alike."""
        temperature = defaults.temperature if self.temperature is None else self.temperature
        top_p = defaults.top_p if self.top_p is None else self.top_p
        top_k = defaults.top_k if self.top_k is None else self.top_k
        if not (top_p and self.do_sample):  # greedy, which nodes know as a temperature of 0
            temperature, top_p = 0.0, 1.0
        return Sampling(
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k if 0 < top_k < tokenizer.vocab_size else 0,
            min_p=defaults.min_p if self.min_p is None else self.min_p,
            seed=secrets.randbits(64) if self.seed is None else self.seed % 2**64,
            stop_ids=frozenset(self.stop_token_ids).union(() if self.ignore_eos else tokenizer.eos_ids),
        )

    def stops_or_default(self, defaults: Defaults) -> list[str]:
        return _listed(defaults.stop_strings) if self.stop is None and not self.ignore_eos else self.stops

    def shaping(self, defaults: Defaults, default_min_tokens: int) -> Shaping | None:
        """The logit bias, penalties, minimum length and custom logit processor, or None if the request needs none."""
        has_minimum = self.min_new_tokens is not None or self.min_tokens is not None
        params = Shaping(
            bias=defaults.bias | self.logit_bias,
            repetition_penalty=self.repetition_penalty or defaults.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            processor=self.custom_logit_processor or None,
            processor_params=msgspec.json.encode(self.custom_params),
            min_new_tokens=self.fewest_tokens if has_minimum else default_min_tokens,
        )
        return None if params == _NO_LOGITS_PROCESSING else params


def _listed(value: str | list[str] | None) -> list[str]:
    """The non-empty strings of an option that takes one or several. A blank form field sends an empty string."""
    return list(filter(None, [value] if isinstance(value, str) else value)) if value else []


def check_ids(ids: list[int], where: str, tokenizer: Tokenizer) -> None:
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < tokenizer.vocab_size:
            raise RequestError(
                f"token id {token} in {where} is outside the vocabulary, 0 to {tokenizer.vocab_size - 1}"
            )
