"""How to sample where a request does not say."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from kvrelay.checkpoint.files import read_json
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.extras import Count
from kvrelay.router.text.tokenizer import Tokenizer

Temperature = Annotated[float, Meta(ge=0)]
TopP = Annotated[float, Meta(ge=0, le=1)]  # 0 is greedy
TopK = Annotated[int, Meta(ge=-1)]  # -1 and 0 are off
MinP = Annotated[float, Meta(ge=0, le=1)]
RepetitionPenalty = Annotated[float, Meta(gt=0, le=2)]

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


class Defaults(Struct, frozen=True):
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

    def fewest_tokens(self, prompt_tokens: int) -> int:
        return self.min_new_tokens or max(0, self.min_length - prompt_tokens)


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


def read_defaults(tokenizer: Tokenizer) -> Defaults:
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
        return msgspec.convert(fields | {"bias": bias}, Defaults, strict=False)
    except ValueError as error:
        raise StartupError(f"{path}: {error}; --sampling-defaults openai leaves it unread") from error
