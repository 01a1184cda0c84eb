"""How to sample where a request does not say."""

import logging
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from kvrelay.checkpoint.files import read_json
from kvrelay.protocol.errors import StartupError

log = logging.getLogger(__name__)

Temperature = Annotated[float, Meta(ge=0)]
TopP = Annotated[float, Meta(ge=0, le=1)]  # 0 is greedy
TopK = Annotated[int, Meta(ge=-1)]  # -1 and 0 are off
MinP = Annotated[float, Meta(ge=0, le=1)]
RepetitionPenalty = Annotated[float, Meta(gt=0, le=2)]

# What else `transformers` would act on, each with the value at which it does nothing.
_NOT_APPLIED: dict[str, object] = {
    **dict.fromkeys(["num_beams", "typical_p", "guidance_scale"], 1),
    **dict.fromkeys(["no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "top_h"], 0),
    **dict.fromkeys(["min_length", "min_new_tokens", "max_new_tokens"], 0),
    **dict.fromkeys(["bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings"], []),  # noqa: RUF024
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"]),
}


class Defaults(Struct, frozen=True):
    """These values are OpenAI's. A model's `generation_config.json` can replace them."""

    temperature: Temperature = 1.0
    top_p: TopP = 1.0
    top_k: TopK = -1
    min_p: MinP = 0.0
    repetition_penalty: RepetitionPenalty = 1.0


def read_defaults(folder: Path) -> Defaults:
    path = folder / "generation_config.json"
    saved = read_json(path, dict[str, Any]) if path.exists() else {}
    fields = {name: value for name, value in saved.items() if value is not None}
    if unused := [name for name, neutral in _NOT_APPLIED.items() if fields.get(name, neutral) != neutral]:
        log.warning("%s sets %s, which kvrelay does not apply", path, ", ".join(unused))
    if fields.get("do_sample") is False:
        fields["temperature"] = 0
    try:
        return msgspec.convert(fields, Defaults, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path}: {error}; --sampling-defaults openai leaves it unread") from error
