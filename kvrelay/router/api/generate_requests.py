"""The body of `/generate`, most of whose fields hold one value for all prompts or a list with one for each."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.extras import MAX_CHOSEN_IDS, MAX_TOP_LOGPROBS, Count, Wanted
from kvrelay.protocol.messages import Priority
from kvrelay.router.api import bodies, other_servers
from kvrelay.router.api.bodies import Json
from kvrelay.router.api.model_names import LoraPath
from kvrelay.router.api.salts import Salt
from kvrelay.router.media.items import MediaFields
from kvrelay.router.requests.options import Options
from kvrelay.router.requests.sessions import SessionParams
from kvrelay.router.text.embeds import Embeds
from kvrelay.router.text.tokenizer import Prompt

Rid = Annotated[str, Meta(max_length=256)]  # every event repeats it
Start = Annotated[int, Meta(ge=-1, lt=2**31 - 1)]
Top = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
ChosenIds = Annotated[list[Count], Meta(max_length=MAX_CHOSEN_IDS)]
States = bool | Literal["last"]

_DEFAULT_NEW_TOKENS = 128
UNSUPPORTED = other_servers.GENERATE
_OTHER_NAMES = other_servers.SAMPLING_NAMES


class SamplingParams(Options, kw_only=True):
    max_new_tokens: int | None = _DEFAULT_NEW_TOKENS
    sampling_seed: int | None = None


class Shown(Struct, frozen=True):
    """What one prompt's results hold besides their text."""

    logprobs: bool = False
    start: int = -1  # the first position of the prompt that is listed, if any
    top: int = 0
    ids: list[int] = []
    states: States = False

    def wanted(self) -> Wanted | None:
        """SGLang lists the token at `start` without a logprob, so scoring begins one position later."""
        states_from = -1 if self.states == "last" else 0 if self.states else None
        if not self.logprobs:
            return Wanted(states_from=states_from) if self.states else None
        return Wanted(True, self.start + 1 if self.start >= 0 else None, self.top, self.ids, states_from)


class GenerateRequest(MediaFields):
    """The body of `/generate`. Most fields hold one value for all prompts, or a list with one for each."""

    text: str | Annotated[list[str], Meta(min_length=1)] | None = None
    input_ids: Any = None  # see `bodies.as_id_batch`
    input_embeds: Any = None  # see `bodies.as_embeds`
    sampling_params: Json | list[Json] = {}  # see `NativeSamplingParams`
    model: str | None = None
    lora_path: LoraPath = ""
    rid: Rid | list[Rid] | None = None
    priority: Priority = 0
    cache_salt: Salt = ""
    extra_key: Salt = ""
    stream: bool = False
    return_logprob: bool | list[bool] = False
    logprob_start_len: Start | list[Start] = -1
    top_logprobs_num: Top | list[Top] = 0
    token_ids_logprob: Annotated[list[Count | ChosenIds | None], Meta(max_length=bodies.MAX_PROMPTS)] = []
    return_text_in_logprobs: bool = False
    return_hidden_states: States | list[States] = False
    return_prompt_token_ids: bool = False
    custom_logit_processor: str | list[str | None] | None = None
    session_params: SessionParams | None = None

    def prompts(self) -> tuple[Sequence[Prompt | Embeds], bool]:
        """The prompts, and whether they came as a batch."""
        if (self.text is not None) + (self.input_ids is not None) + (self.input_embeds is not None) != 1:
            raise RequestError("exactly one of `text`, `input_ids` and `input_embeds` is needed")
        if self.text is not None:
            return bodies.as_batch(self.text, "text")
        if self.input_embeds is not None:
            if self.return_prompt_token_ids or self.session_params:
                raise RequestError("`input_embeds` have no token ids for `return_prompt_token_ids` or `session_params`")
            return bodies.as_embeds(self.input_embeds, "input_embeds")
        return bodies.as_id_batch(self.input_ids, "input_ids")

    def params(self, prompts: int) -> list[SamplingParams]:
        given = self.sampling_params or {}
        if isinstance(given, list):
            params = [*map(_parse_sampling_params, bodies.per_prompt(given, prompts, "sampling_params"))]
        else:
            params = [_parse_sampling_params(given)] * prompts
        if not self.custom_logit_processor:
            return params
        names: list[str | None] = bodies.per_prompt(self.custom_logit_processor, prompts, "custom_logit_processor")
        return [
            msgspec.structs.replace(each, custom_logit_processor=name) if name else each
            for each, name in zip(params, names, strict=True)
        ]

    def shown(self, prompts: int) -> list[Shown]:
        ids: list[Any] = self.token_ids_logprob
        if not (self.return_logprob or self.return_hidden_states or self.top_logprobs_num or ids):
            return [Shown()] * prompts
        lists = ids if ids and not isinstance(ids[0], int) else [ids] * prompts
        columns = (
            bodies.per_prompt(self.return_logprob, prompts, "return_logprob"),
            bodies.per_prompt(self.logprob_start_len, prompts, "logprob_start_len"),
            bodies.per_prompt(self.top_logprobs_num, prompts, "top_logprobs_num"),
            [_chosen_ids(each) for each in bodies.per_prompt(lists, prompts, "token_ids_logprob")],
            bodies.per_prompt(self.return_hidden_states, prompts, "return_hidden_states"),
        )
        return [Shown(*values) for values in zip(*columns, strict=True)]

    def rids(self, request_id: str, prompts: int, samples: int, is_list: bool) -> list[str]:
        """The `meta_info.id` of each choice."""
        if not isinstance(self.rid, list) or not self.rid:
            rid = self.rid or request_id
            return [f"{rid}_{index}" for index in range(prompts * samples)] if is_list else [str(rid)]
        rids = bodies.per_prompt(self.rid, prompts, "rid")
        return rids if samples == 1 else [f"{rid}_{sample}" for rid in rids for sample in range(samples)]


_TOP_LEVEL_OPTIONS = {
    name: name for name in set(SamplingParams.__struct_fields__) - set(GenerateRequest.__struct_fields__)
}
_TOP_LEVEL_OPTIONS |= _OTHER_NAMES | {"max_tokens": "max_new_tokens"}


def with_top_level_options(fields: Json) -> Json:
    """Accepts sampling options at the top level, as vLLM's `/generate` does. `sampling_params` overrides them."""
    options = {
        _TOP_LEVEL_OPTIONS[name]: value
        for name, value in fields.items()
        if name in _TOP_LEVEL_OPTIONS and value is not None
    }
    if not options:
        return fields

    def merged(params: object) -> object:
        return options | params if isinstance(params, dict) else params

    given = fields.get("sampling_params") or {}
    return fields | {"sampling_params": [*map(merged, given)] if isinstance(given, list) else merged(given)}


def _parse_sampling_params(fields: Json) -> SamplingParams:
    given = {name for name, value in fields.items() if value is not None}
    if unknown := given.difference(SamplingParams.__struct_fields__, other_servers.SAMPLING, _OTHER_NAMES):
        raise RequestError(f"`sampling_params` has no field {min(unknown)[:200]!r}")
    params = other_servers.parse(fields, SamplingParams, other_servers.SAMPLING, _OTHER_NAMES)
    bodies.token_limit(params.max_new_tokens, "max_new_tokens")
    if fields.get("max_new_tokens", 0) is None:  # here alone, null differs from absent: it means as many as fit
        params.max_new_tokens = None
    if params.sampling_seed is not None:
        params.seed = params.sampling_seed
    return params


def _chosen_ids(ids: object) -> list[int]:
    return bodies.convert([] if ids is None else ids, list[int], "token_ids_logprob")
