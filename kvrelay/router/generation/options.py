"""A request's sampling options: their limits, the model's defaults, and their translation to `SamplingParams`."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from kvrelay.checkpoint.files import read_json
from kvrelay.protocol.errors import RequestError, StartupError
from kvrelay.protocol.sampling_params import (
    MAX_BAD_WORD_TOKENS,
    MAX_CHOICES,
    Count,
    Grammar,
    LogitsProcessorParams,
    OutputOptions,
    Penalty,
    SamplingParams,
    token_mask,
)
from kvrelay.router.grammar import lark
from kvrelay.router.grammar.json_schema.time_limit import check_time, time_limit
from kvrelay.router.grammar.lark import Markers, SchemaInput
from kvrelay.router.grammar.structured_output import ResponseFormat, constraint_to_grammar
from kvrelay.router.grammar.vllm_options import StructuredOutputs
from kvrelay.router.media.loader import PromptMedia
from kvrelay.router.tokenizer import EmbedsPrompt, Prompt, TextPair, TokenizeOptions, Tokenizer

_CONSTRAINT_FIELDS = ("json_schema", "regex", "ebnf", "structural_tag", "response_format", "structured_outputs")


MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_STOP_PATTERNS = 16
MAX_PATTERN_CHARACTERS = 256
MAX_BIASES = 1024
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARACTERS = 256
MAX_CUSTOM_PARAMS_BYTES = 2**14

_PLUG_IN_NAME = re.compile(r"[\w.-]{1,256}")
_NO_LOGITS_PROCESSING = LogitsProcessorParams()
_BAN = -100.0  # the most negative logit bias that nodes accept

# Settings of `generation_config.json` that `transformers` applies and kvrelay does not, each with its neutral value.
_UNSUPPORTED_SETTINGS: dict[str, object] = {
    **dict.fromkeys(["num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "token_healing"], 0),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "penalty_alpha", "top_h"], 0),
    **dict.fromkeys(["begin_suppress_tokens", "force_words_ids", "constraints"], []),  # noqa: RUF024
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"]),
    **dict.fromkeys(["watermarking_config", "dola_layers", "max_time"]),
}


class StructuredOutputOptions(Struct, kw_only=True):
    """The structured output options of every generating route. At most one may be set; an empty string is unset."""

    json_schema: SchemaInput | None = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: str | dict[str, Any] | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None

    def constraint(self) -> str | None:
        """The name of the one field that is set, if any."""
        has_object = self.response_format or self.structured_outputs
        if not (self.regex or self.ebnf or has_object) and self.json_schema is self.structural_tag is None:
            return None
        given = [name for name in _CONSTRAINT_FIELDS if getattr(self, name) not in (None, "")]
        if self.response_format and self.response_format.type == "text":
            given.remove("response_format")
        if len(given) > 1:
            raise RequestError(f"only one of `{'` and `'.join(given)}` may be set")
        return given[0] if given else None

    def has_structural_tag(self) -> bool:
        is_format = self.response_format and self.response_format.type == "structural_tag"
        return bool(
            self.structural_tag or is_format or (self.structured_outputs and self.structured_outputs.structural_tag)
        )

    def has_json_schema(self) -> bool:
        """Whether a field other than `response_format` asks for JSON."""
        return self.json_schema is not None or bool(self.structured_outputs and self.structured_outputs.is_json)

    def grammar(self, markers: Markers = lark.NO_MARKERS) -> Grammar | None:
        """The constraint as a Lark grammar. That can take a second, so call this on a thread."""
        field = self.constraint()
        if self.structured_outputs:
            return self.structured_outputs.to_grammar(markers)
        return constraint_to_grammar(field, getattr(self, field), markers) if field else None


def grammars_of(batch: Sequence[StructuredOutputOptions], markers: Markers) -> list[Grammar | None]:
    """The grammar of each. They share one limit on CPU time, and equal constraints are translated once."""
    by_constraint: dict[bytes, Grammar | None] = {}
    by_id: dict[int, Grammar | None] = {}
    with time_limit():
        for options in batch:
            if id(options) not in by_id and (field := options.constraint()):
                with lark.as_request_error(field):
                    check_time()
                    key = msgspec.json.encode((field, getattr(options, field)))
                if key not in by_constraint:
                    by_constraint[key] = options.grammar(markers)
                by_id[id(options)] = by_constraint[key]
    return [by_id.get(id(options)) for options in batch]


Temperature = Annotated[float, Meta(ge=0)]
TopP = Annotated[float, Meta(ge=0, le=1)]  # 0 is greedy
TopK = Annotated[int, Meta(ge=-1)]  # -1 and 0 are off
MinP = Annotated[float, Meta(ge=0, le=1)]
RepetitionPenalty = Annotated[float, Meta(gt=0, le=2)]
_StopString = Annotated[str, Meta(max_length=MAX_STOP_CHARACTERS)]
_BadWord = Annotated[str, Meta(max_length=MAX_BAD_WORD_CHARACTERS)]
_StopPattern = Annotated[str, Meta(max_length=MAX_PATTERN_CHARACTERS)]


class SamplingDefaults(Struct, frozen=True):
    """Sampling defaults: OpenAI's values, unless the model's `generation_config.json` overrides them.

    Its `max_length` and `max_new_tokens` are ignored. Published values are far below the models' context lengths, and
    fine-tunes inherit them: Llama 3 has a `max_length` of 4,096, and Qwen's base models 2,048 new tokens.
    """

    temperature: Temperature = 1.0
    top_p: TopP = 1.0
    top_k: TopK = -1
    min_p: MinP = 0.0
    repetition_penalty: RepetitionPenalty = 1.0
    min_new_tokens: Count = 0
    min_length: Count = 0  # includes the prompt
    stop_strings: str | list[str] = []
    bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] = {}

    def min_tokens_for(self, prompt_tokens: int) -> int:
        return self.min_new_tokens or max(0, self.min_length - prompt_tokens)


class SamplingOptions(StructuredOutputOptions, kw_only=True):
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
    allowed_token_ids: list[int] = []
    bad_words: Annotated[list[_BadWord], Meta(max_length=MAX_BAD_WORDS)] = []
    min_new_tokens: Count | None = None
    min_tokens: Count | None = None  # vLLM's name for the same
    stop: _StopString | Annotated[list[_StopString], Meta(max_length=MAX_STOPS)] | None = None
    stop_regex: _StopPattern | Annotated[list[_StopPattern], Meta(max_length=MAX_STOP_PATTERNS)] = []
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
    def requested_min_tokens(self) -> int:
        return self.min_new_tokens or self.min_tokens or 0

    @property
    def has_bans(self) -> bool:
        return bool(self.allowed_token_ids or self.bad_words)

    def check(self, tokenizer: Tokenizer) -> None:
        """Validates what the fields' types cannot express."""
        if self.stop_token_ids:
            check_token_ids(self.stop_token_ids, "`stop_token_ids`", tokenizer)
        if self.logit_bias:
            check_token_ids(list(self.logit_bias), "`logit_bias`", tokenizer)
        if self.min_tokens and self.min_tokens != self.requested_min_tokens:
            raise RequestError("`min_tokens` and `min_new_tokens` are one option, and they differ")
        if self.stops or self.stop_patterns:
            tokenizer.require_text("`stop`" if self.stops else "`stop_regex`")
        if self.custom_logit_processor and not _PLUG_IN_NAME.fullmatch(self.custom_logit_processor):
            raise RequestError("`custom_logit_processor` is the name of an installed plug-in; code is never run")
        if self.custom_params and not self.custom_logit_processor:
            raise RequestError("`custom_params` needs a `custom_logit_processor` to read it")
        if self.custom_params and len(msgspec.json.encode(self.custom_params)) > MAX_CUSTOM_PARAMS_BYTES:
            raise RequestError(f"`custom_params` may take at most {MAX_CUSTOM_PARAMS_BYTES} bytes as JSON")

    def sampling_params(self, max_new_tokens: int, defaults: SamplingDefaults, tokenizer: Tokenizer) -> SamplingParams:
        """The parameters for the nodes. A missing seed is chosen here, so that every node samples alike."""
        temperature = defaults.temperature if self.temperature is None else self.temperature
        top_p = defaults.top_p if self.top_p is None else self.top_p
        top_k = defaults.top_k if self.top_k is None else self.top_k
        if not (top_p and self.do_sample):  # greedy, which nodes know as a temperature of 0
            temperature, top_p = 0.0, 1.0
        return SamplingParams(
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k if 0 < top_k < tokenizer.vocab_size else 0,
            min_p=defaults.min_p if self.min_p is None else self.min_p,
            seed=secrets.randbits(64) if self.seed is None else self.seed % 2**64,
            stop_ids=frozenset(self.stop_token_ids).union(() if self.ignore_eos else tokenizer.eos_ids),
        )

    def stops_or_default(self, defaults: SamplingDefaults) -> list[str]:
        return _listed(defaults.stop_strings) if self.stop is None and not self.ignore_eos else self.stops

    def logits_processor_params(
        self, defaults: SamplingDefaults, default_min_tokens: int, bans: "BanEncoder"
    ) -> LogitsProcessorParams | None:
        """The logit bias, penalties, minimum length, custom logit processor and bans, or None if there are none."""
        has_minimum = self.min_new_tokens is not None or self.min_tokens is not None
        params = LogitsProcessorParams(
            bias=defaults.bias | self.logit_bias,
            repetition_penalty=self.repetition_penalty or defaults.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            processor=self.custom_logit_processor or None,
            processor_params=msgspec.json.encode(self.custom_params),
            min_new_tokens=self.requested_min_tokens if has_minimum else default_min_tokens,
        )
        if self.has_bans:
            mask, words = bans.mask(self.allowed_token_ids), bans.word_ids(self.bad_words)
            return msgspec.structs.replace(params, allowed_mask=mask, bad_words=words)
        return None if params == _NO_LOGITS_PROCESSING else params


class BanEncoder:
    """Encodes `allowed_token_ids` and `bad_words` for the nodes, once for all prompts of a request that share them.

    Long lists take milliseconds, so use it on a thread.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._masks: dict[int, bytes] = {}  # by the `id` of the list, which may have millions of entries
        self._word_ids: dict[tuple[str, ...], list[list[int]]] = {}

    def mask(self, allowed: list[int]) -> bytes:
        if allowed and id(allowed) not in self._masks:
            check_token_ids(allowed, "`allowed_token_ids`", self._tokenizer)
            self._masks[id(allowed)] = token_mask(allowed, self._tokenizer.vocab_size).tobytes()
        return self._masks.get(id(allowed), b"")

    def word_ids(self, words: list[str]) -> list[list[int]]:
        if (key := tuple(words)) not in self._word_ids:
            self._word_ids[key] = _bad_word_ids(words, self._tokenizer)
        return self._word_ids[key]


@dataclass(slots=True)
class GenerationInput:
    """One prompt and its options, independent of the API dialect. It becomes `options.n` choices."""

    prompt: Prompt | TextPair | EmbedsPrompt
    options: SamplingOptions
    max_new_tokens: int | None  # None means as many as fit
    grammar: Grammar | None = None
    outputs: OutputOptions | None = None  # a `states_from` of -1 stands for the prompt's last token
    history: list[int] = field(default_factory=list)  # a session's tokens, which come before the prompt
    visible_ids: frozenset[int] | None = None  # the tokens that decode to text; overrides `skip_special_tokens`
    stop_ids: frozenset[int] = frozenset()  # tokens that count as EOS tokens for this prompt
    salt: str = ""
    media: PromptMedia | None = None
    adapter: str = ""  # the LoRA adapter's digest
    clamps_new_tokens: bool = False  # a `max_new_tokens` that does not fit is lowered, and not refused
    tokenize_options: TokenizeOptions | None = None


def check_token_ids(ids: list[int], where: str, tokenizer: Tokenizer) -> None:
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < tokenizer.vocab_size:
            raise RequestError(
                f"{where} has token id {token}, which is outside the vocabulary, 0 to {tokenizer.vocab_size - 1}"
            )


def _bad_word_ids(words: list[str], tokenizer: Tokenizer) -> list[list[int]]:
    """The tokens of each word as it is spelled at the start of a text, and after a space."""
    spellings: dict[tuple[int, ...], None] = {}
    tokens = 0
    for word in words:
        tokenizer.require_text("`bad_words`")
        bare, spaced = (
            tokenizer.encode(space + word.lstrip(), MAX_BAD_WORD_TOKENS, add_special_tokens=False)
            for space in ("", " ")
        )
        if not bare:
            raise RequestError(f"`bad_words` has {word!r}, which has no tokens but for leading whitespace")
        check_token_ids(bare + spaced, "`bad_words`", tokenizer)
        spellings |= dict.fromkeys([tuple(bare), tuple(spaced or bare)])
        if (tokens := tokens + len(bare) + len(spaced)) > MAX_BAD_WORD_TOKENS:
            raise RequestError(f"`bad_words` have over {MAX_BAD_WORD_TOKENS} tokens, with and without a leading space")
    return [*map(list, spellings)]


def read_sampling_defaults(tokenizer: Tokenizer) -> SamplingDefaults:
    path = tokenizer.folder / "generation_config.json"
    saved = read_json(path, dict[str, Any]) if path.exists() and tokenizer.config.head == "tokens" else {}
    fields = {name: value for name, value in saved.items() if value is not None}
    if fields.get("do_sample") is False:
        fields["temperature"] = 0
    unsupported = _UNSUPPORTED_SETTINGS if tokenizer.has_text else _UNSUPPORTED_SETTINGS | {"stop_strings": []}
    try:
        if unused := [name for name, neutral in unsupported.items() if fields.get(name, neutral) != neutral]:
            raise ValueError(f"kvrelay cannot apply {', '.join(unused)}")
        bias = msgspec.convert(fields, _TokenSettings).bias(tokenizer)
        return msgspec.convert(fields | {"bias": bias}, SamplingDefaults, strict=False)
    except ValueError as error:
        raise StartupError(f"{path}: {error}; --sampling-defaults openai leaves it unread") from error


class _TokenSettings(Struct):
    """The settings that can be expressed as a logit bias, provided that each entry is a single token."""

    suppress_tokens: list[int] = []
    bad_words_ids: list[tuple[int]] = []
    sequence_bias: list[tuple[tuple[int], float]] = []

    def bias(self, tokenizer: Tokenizer) -> dict[int, float]:
        """The equivalent logit bias. As in `transformers`, an EOS token is never a bad word."""
        banned = [*self.suppress_tokens, *(token for (token,) in self.bad_words_ids if token not in tokenizer.eos_ids)]
        bias = {token: max(_BAN, value) for (token,), value in self.sequence_bias} | dict.fromkeys(banned, _BAN)
        return {token: value for token, value in bias.items() if 0 <= token < tokenizer.vocab_size}


def _listed(value: str | list[str] | None) -> list[str]:
    """The non-empty strings of an option that takes one or several. A blank form field sends an empty string."""
    return list(filter(None, [value] if isinstance(value, str) else value)) if value else []
