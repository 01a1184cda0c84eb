"""`/generate` and `/generate_from_file`: the request body, the results, and the routes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct
from numpy.typing import NDArray

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.messages import Priority
from kvrelay.protocol.sampling_params import MAX_CHOSEN_IDS, MAX_TOP_LOGPROBS, Count, OutputOptions
from kvrelay.protocol.stats import SpecStats
from kvrelay.router.generation.input_processor import InputProcessor
from kvrelay.router.generation.options import GenerationInput, SamplingOptions
from kvrelay.router.generation.output_processor import AuxOutputBuffer, Choice, LogprobRows
from kvrelay.router.generation.sessions import SessionManager, SessionParams
from kvrelay.router.http import bodies, shared_fields
from kvrelay.router.http.admission import Admission, PreparedRequest
from kvrelay.router.http.app import Route, RouteDoc
from kvrelay.router.http.bodies import Json
from kvrelay.router.http.responses import encode, native_error
from kvrelay.router.http.shared_fields import CacheSalt, LoraPath, Rid, cache_salts, resolve_adapters
from kvrelay.router.http.sse import CumulativePacer, SseFormat, data_events, with_stream_interval
from kvrelay.router.media.inputs import MODALITIES, MediaFields, media_field_types
from kvrelay.router.media.loader import PromptMedia, collect_media
from kvrelay.router.tokenizer import EmbedsPrompt, Prompt, TokenIdsPrompt, Tokenizer

_DEFAULT_NEW_TOKENS = 128

_LOGPROB_FIELDS = "token_logprobs", "top_logprobs", "token_ids_logprobs"
_ENCODE_BATCH = 16  # Positions per call of the JSON encoder, which holds the GIL.


MAX_REPEATED_LOGPROBS = 2**17  # some megabytes, which are copied on the event loop

_ABORTED = {"message": "aborted by /abort_request", "status_code": None, "err_type": None}


_FILE_PARAMS = {"temperature": 0, "max_new_tokens": 512}  # as SGLang fixes them


_LogprobStart = Annotated[int, Meta(ge=-1, lt=2**31 - 1)]
_TopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
_ChosenIds = Annotated[list[Count], Meta(max_length=MAX_CHOSEN_IDS)]
_HiddenStates = bool | Literal["last"]


class NativeSamplingParams(SamplingOptions, kw_only=True):
    max_new_tokens: int | None = _DEFAULT_NEW_TOKENS
    sampling_seed: int | None = None


class ReturnOptions(Struct, frozen=True):
    """What one prompt's results hold besides their text."""

    logprobs: bool = False
    start: int = -1  # the first position of the prompt that is listed, if any
    top: int = 0
    ids: list[int] = []
    states: _HiddenStates = False

    def output_options(self) -> OutputOptions | None:
        """SGLang lists the token at `start` without a logprob, so scoring begins one position later."""
        states_from = -1 if self.states == "last" else 0 if self.states else None
        if not self.logprobs:
            return OutputOptions(states_from=states_from) if self.states else None
        return OutputOptions(
            logprobs=True,
            prompt_from=self.start + 1 if self.start >= 0 else None,
            top=self.top,
            ids=self.ids,
            states_from=states_from,
        )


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
    cache_salt: CacheSalt = ""
    extra_key: CacheSalt = ""
    stream: bool = False
    return_logprob: bool | list[bool] = False
    logprob_start_len: _LogprobStart | list[_LogprobStart] = -1
    top_logprobs_num: _TopLogprobs | list[_TopLogprobs] = 0
    token_ids_logprob: Annotated[list[Count | _ChosenIds | None], Meta(max_length=bodies.MAX_PROMPTS)] = []
    return_text_in_logprobs: bool = False
    return_hidden_states: _HiddenStates | list[_HiddenStates] = False
    return_prompt_token_ids: bool = False
    custom_logit_processor: str | list[str | None] | None = None
    session_params: SessionParams | None = None

    def prompts(self) -> tuple[Sequence[Prompt | EmbedsPrompt], bool]:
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

    def params(self, prompts: int) -> list[NativeSamplingParams]:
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

    def return_options(self, prompts: int) -> list[ReturnOptions]:
        ids: list[Any] = self.token_ids_logprob
        if not (self.return_logprob or self.return_hidden_states or self.top_logprobs_num or ids):
            return [ReturnOptions()] * prompts
        lists = ids if ids and not isinstance(ids[0], int) else [ids] * prompts
        columns = (
            bodies.per_prompt(self.return_logprob, prompts, "return_logprob"),
            bodies.per_prompt(self.logprob_start_len, prompts, "logprob_start_len"),
            bodies.per_prompt(self.top_logprobs_num, prompts, "top_logprobs_num"),
            [_chosen_ids(each) for each in bodies.per_prompt(lists, prompts, "token_ids_logprob")],
            bodies.per_prompt(self.return_hidden_states, prompts, "return_hidden_states"),
        )
        return [ReturnOptions(*values) for values in zip(*columns, strict=True)]

    def rids(self, request_id: str, prompts: int, samples: int, is_list: bool) -> list[str]:
        """The `meta_info.id` of each choice."""
        if not isinstance(self.rid, list) or not self.rid:
            rid = self.rid or request_id
            return [f"{rid}_{index}" for index in range(prompts * samples)] if is_list else [str(rid)]
        rids = bodies.per_prompt(self.rid, prompts, "rid")
        return rids if samples == 1 else [f"{rid}_{sample}" for rid in rids for sample in range(samples)]


MAX_COPIED_OPTION_BYTES = bodies.MAX_BODY_BYTES  # as if the body had each copy
_TOP_LEVEL_OPTIONS = {
    name: name for name in set(NativeSamplingParams.__struct_fields__) - set(GenerateRequest.__struct_fields__)
}
_TOP_LEVEL_OPTIONS |= shared_fields.SAMPLING_ALIASES | {"max_tokens": "max_new_tokens"}


def _with_top_level_options(fields: Json) -> Json:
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
    if isinstance(given, list) and len(encode(options)) * len(given) > MAX_COPIED_OPTION_BYTES:
        cause = f"a copy for each of `sampling_params` makes over {MAX_COPIED_OPTION_BYTES >> 20} MiB"
        raise RequestError(f"the sampling options at the top level are too large: {cause}")
    return fields | {"sampling_params": [*map(merged, given)] if isinstance(given, list) else merged(given)}


def _parse_sampling_params(fields: Json) -> NativeSamplingParams:
    given = {name for name, value in fields.items() if value is not None}
    if unknown := given.difference(
        NativeSamplingParams.__struct_fields__, shared_fields.UNSUPPORTED_IN_SAMPLING, shared_fields.SAMPLING_ALIASES
    ):
        raise RequestError(f"`sampling_params` has no field {min(unknown)[:200]!r}")
    params = shared_fields.parse_with_aliases(
        fields, NativeSamplingParams, shared_fields.UNSUPPORTED_IN_SAMPLING, shared_fields.SAMPLING_ALIASES
    )
    bodies.token_limit(params.max_new_tokens, "max_new_tokens")
    if fields.get("max_new_tokens", 0) is None:  # here alone, null differs from absent: it means as many as fit
        params.max_new_tokens = None
    if params.sampling_seed is not None:
        params.seed = params.sampling_seed
    return params


def _chosen_ids(ids: object) -> list[int]:
    return bodies.convert([] if ids is None else ids, list[int], "token_ids_logprob")


_TextOf = Callable[[int], str | None]


class LogprobsEncoder:
    """Encodes one choice's logprobs as SGLang does: a (logprob, token id, text or null) triple for each position.

    Each position is encoded once, however often a cumulative stream sends it.
    """

    def __init__(self, options: ReturnOptions, text_of: _TextOf) -> None:
        self._options, self._text_of = options, text_of
        names = [name for name, is_on in zip(_LOGPROB_FIELDS, (True, options.top, options.ids), strict=True) if is_on]
        self._input: dict[str, bytearray] = {name: bytearray() for name in names}  # elements, each after a comma
        self._output: dict[str, bytearray] = {name: bytearray() for name in names}
        self._has_prompt, self._tokens = False, 0

    def read(self, choice: Choice, aux: AuxOutputBuffer) -> dict[str, object]:
        """Returns the lists for `meta_info`, with every position since the last `clear`."""
        if not self._has_prompt and 0 <= (start := self._options.start) < len(choice.prompt):
            first = choice.prompt[start]
            for name, column in self._input.items():
                column += b"," + encode((None, first, self._text_of(first)) if name == "token_logprobs" else None)
            self._add(self._input, choice.prompt[start + 1 :], aux.prompt_logprobs())
        self._add(self._output, choice.tokens[self._tokens :], aux.output_logprobs(self._tokens, len(choice.tokens)))
        self._has_prompt, self._tokens = True, len(choice.tokens)
        sides = ("input", self._input), ("output", self._output)
        lists = {f"{side}_{name}": _json_list([column]) for side, columns in sides for name, column in columns.items()}
        return {**lists, "output_token_logprobs_length": self._tokens}

    def clear(self) -> None:
        for column in (*self._input.values(), *self._output.values()):
            column.clear()

    def _add(self, columns: dict[str, bytearray], tokens: list[int], rows: LogprobRows) -> None:
        for at in range(0, len(rows), _ENCODE_BATCH):
            for name, column in columns.items():
                column += _json_elements(
                    self._entries(name, tokens[at : at + _ENCODE_BATCH], rows[at : at + _ENCODE_BATCH])
                )

    def _entries(self, name: str, tokens: list[int], rows: LogprobRows) -> object:
        if name == "token_logprobs":
            return self._triples(rows["own"].tolist(), tokens)
        if name == "top_logprobs":
            return [*map(self._triples, rows["top"].tolist(), rows["top_ids"].tolist())]
        return [self._triples(logprobs, self._options.ids) for logprobs in rows["chosen"].tolist()]

    def _triples(self, logprobs: list[float], ids: list[int]) -> list[tuple[float, int, str | None]]:
        return list(zip(logprobs, ids, map(self._text_of, ids), strict=True))


def _hidden_states(choice: Choice, states: NDArray[np.float32], only_last: bool) -> object:
    """Returns the prompt's rows as one entry, then a row for each later token. A stop string may leave rows over."""
    steps = max(0, len(choice.tokens) - 1)
    if only_last:
        return states[steps].tolist()
    prompt = len(choice.prompt)
    return _json_list(
        [b",", _json_list(_encoded_rows(states[:prompt])), *_encoded_rows(states[prompt : prompt + steps])]
    )


def _encoded_rows(states: NDArray[np.float32]) -> Iterator[bytes]:
    return (_json_elements(states[at : at + _ENCODE_BATCH].tolist()) for at in range(0, len(states), _ENCODE_BATCH))


def _json_elements(values: object) -> bytes:
    return b"," + encode(values)[1:-1]


def _json_list(elements: Iterable[bytes | bytearray | Raw]) -> Raw:
    return Raw(b"".join([b"[", memoryview(b"".join(elements))[1:], b"]"]))


@dataclass(slots=True)
class GenerateResults:
    """Formats the choices of `/generate`: in full, as cumulative events, or as deltas."""

    tokenizer: Tokenizer
    choices: list[Choice]
    rids: list[str]  # by choice
    return_options: list[ReturnOptions]  # by prompt
    is_list: bool
    with_token_texts: bool
    with_prompt_ids: bool
    _logprobs: dict[Choice, LogprobsEncoder] = field(default_factory=dict)
    _sent: dict[Choice, int] = field(default_factory=dict)  # tokens, in a stream of deltas

    def check_repeated(self) -> None:
        """Rejects a cumulative stream in which every event would repeat too many prompt logprobs."""
        for choice in self.choices:
            if choice.aux_outputs and (wanted := choice.aux_outputs.options).prompt_from:
                count = (len(choice.prompt) - wanted.prompt_from) * (1 + wanted.top + len(wanted.ids))
                if count > MAX_REPEATED_LOGPROBS:
                    cause = f"with `stream`, every event would repeat {count} logprobs of the prompt"
                    raise RequestError(f"{cause}; the limit is {MAX_REPEATED_LOGPROBS}")

    def full(self) -> Json | list[Json]:
        results = [self._result(choice, choice.text, choice.tokens) for choice in self.choices]
        return results if self.is_list else results[0]

    def cumulative(self, choice: Choice) -> bytes:
        return self._event(choice, self._result(choice, choice.text, choice.tokens))

    def delta(self, choice: Choice, text: str) -> bytes:
        result = self._result(choice, text, choice.tokens[self._sent.get(choice, 0) :])
        if choice in self._sent:
            result.pop("prompt_token_ids", None)
        self._sent[choice] = len(choice.tokens)
        if logprobs := self._logprobs.get(choice):
            logprobs.clear()
        return self._event(choice, result)

    def _event(self, choice: Choice, result: Json) -> bytes:
        return encode(result | {"index": choice.index} if self.is_list else result)

    def _result(self, choice: Choice, text: str, tokens: list[int]) -> Json:
        meta: Json = {
            "id": self.rids[choice.index],
            "finish_reason": None,
            "prompt_tokens": len(choice.prompt),
            "completion_tokens": len(choice.tokens),
            "cached_tokens": choice.cached_tokens,
            "weight_version": choice.weights and choice.weights.name,
        }
        if choice.finish:
            timings = choice.timeline.breakdown()
            meta |= {"finish_reason": _finish_reason(choice), "e2e_latency": timings.total, "timings": timings}
            meta |= _speculation(choice.spec_stats) if choice.spec_stats.steps else {}
        if aux := choice.aux_outputs:
            options = self._options_of(choice)
            if options.logprobs:
                meta |= self._logprobs_of(choice, options).read(choice, aux)
            if options.states and choice.finish:
                states = aux.hidden_states(self.tokenizer.config.hidden_size)
                meta["hidden_states"] = _hidden_states(choice, states, only_last=options.states == "last")
        result: Json = {"text": text, "output_ids": tokens, "meta_info": meta}
        if not self.tokenizer.has_text:
            del result["text"]
        if self.with_prompt_ids:
            result["prompt_token_ids"] = choice.prompt
        return result

    def _options_of(self, choice: Choice) -> ReturnOptions:
        return self.return_options[choice.index // choice.num_samples]

    def _logprobs_of(self, choice: Choice, options: ReturnOptions) -> LogprobsEncoder:
        if choice not in self._logprobs:
            text_of = self.tokenizer.token_text if self.with_token_texts else lambda _token: None
            self._logprobs[choice] = LogprobsEncoder(options, text_of)
        return self._logprobs[choice]


def _speculation(stats: SpecStats) -> Json:
    return {
        "spec_verify_ct": stats.steps,
        "spec_draft_token_num": stats.made,
        "spec_accept_token_num": stats.accepted,
        "spec_accept_rate": stats.accept_rate,
        "spec_accept_length": stats.accept_length,
    }


def _finish_reason(choice: Choice) -> Json:
    if choice.finish == "stop":
        return {"type": "stop", "matched": choice.matched}
    return (
        {"type": "length", "length": len(choice.tokens)} if choice.finish == "length" else {"type": "abort", **_ABORTED}
    )


def routes(processor: InputProcessor, admission: Admission, sessions: SessionManager) -> list[Route]:
    generate = partial(_generate, processor, sessions)

    async def from_file(fields: Json, request_id: str) -> PreparedRequest:
        return await generate(fields | {"sampling_params": _FILE_PARAMS}, request_id)

    doc = RouteDoc(
        "Continue or score texts, token ids or embeddings",
        [GenerateRequest],
        response=Json | list[Json],
        field_types={
            "input_ids": bodies.TOKEN_IDS_TYPES,
            "input_embeds": (list[list[float]], list[list[list[float]]]),
            "sampling_params": (NativeSamplingParams, list[NativeSamplingParams]),
            **{f"{modality}_data": media_field_types(modality) for modality in MODALITIES},
        },
        nested_body=NativeSamplingParams,
    )
    file_doc = RouteDoc("Continue the embeddings in a JSON file", response=Json | list[Json], takes_file=True)
    return [
        admission.route("POST PUT", "/generate", generate, doc, errors=native_error),
        admission.route(
            "POST", "/generate_from_file", from_file, file_doc, errors=native_error, file_as="input_embeds"
        ),
    ]


async def _generate(
    processor: InputProcessor, sessions: SessionManager, fields: Json, request_id: str
) -> PreparedRequest:
    body, tokenizer = (
        bodies.parse(_with_top_level_options(fields), GenerateRequest, shared_fields.UNSUPPORTED_IN_GENERATE),
        processor.tokenizer,
    )
    prompts, is_batch = body.prompts()
    params, returns = body.params(len(prompts)), body.return_options(len(prompts))
    if body.return_text_in_logprobs:
        tokenizer.require_text("`return_text_in_logprobs`")
    media = [*map(collect_media, body.media(len(prompts), is_batch))]
    if (given := next(filter(None, media), None)) and body.input_embeds is not None:
        raise RequestError(f"{given.field} cannot go with `input_embeds`")
    is_list = is_batch or params[0].n > 1
    rids = body.rids(request_id, len(prompts), params[0].n, is_list)
    branch = await sessions.branch(body.session_params, rids) if body.session_params else None
    history = branch.history if branch else []
    if history:
        continued = zip(prompts, media, strict=True)
        prompts = [await processor.run_in_thread(len(p), _continuation, p, each, tokenizer) for p, each in continued]
    if branch and (branch.media or any(media)):
        media = [each or PromptMedia([]) for each in media]
        for each_media in filter(None, media):
            each_media.follow(len(history), branch.media)
    grammars, salts = await processor.build_grammars(params), cache_salts(body, len(prompts))
    inputs = [
        GenerationInput(prompt, options, options.max_new_tokens, grammar, each.output_options(), history, salt=salt)
        for prompt, options, grammar, each, salt in zip(prompts, params, grammars, returns, salts, strict=True)
    ]
    for each_input, prompt_media in zip(inputs, media, strict=True):
        each_input.media = prompt_media
    resolve_adapters(processor, body, inputs)
    generation = await processor.prepare(inputs, body.priority)

    choices = generation.choices
    results = GenerateResults(
        tokenizer=tokenizer,
        choices=choices,
        rids=rids,
        return_options=returns,
        is_list=is_list,
        with_token_texts=body.return_text_in_logprobs,
        with_prompt_ids=body.return_prompt_token_ids,
    )
    events = _sse_format(results, processor.settings.incremental_streaming_output) if body.stream else None
    return PreparedRequest(
        generation, events, results.full, rids, sessions.prepare_commit(branch, choices, rids) if branch else None
    )


def _sse_format(results: GenerateResults, in_deltas: bool) -> SseFormat:
    if in_deltas:
        return data_events(with_stream_interval(results.delta, results.choices), native_error)
    results.check_repeated()
    pacer = CumulativePacer(results.cumulative)
    return data_events(pacer.event, native_error, pacer=pacer)


def _continuation(prompt: Prompt | EmbedsPrompt, media: PromptMedia | None, tokenizer: Tokenizer) -> Prompt:
    """A session's next turn as token ids. A text with media is tokenized later, once its tags are expanded."""
    assert not isinstance(prompt, EmbedsPrompt)
    if media and isinstance(prompt, str):
        return prompt
    return TokenIdsPrompt(Raw(encode(tokenizer.encode_continuation(prompt, tokenizer.context_length))), "input_ids")
