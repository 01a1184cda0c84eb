"""Cuts a batch into a request for each prompt. No limit on a request's size then applies to the batch."""

from dataclasses import dataclass
from typing import Any

from kvrelay.client.connection import Json
from kvrelay.protocol.errors import RequestError

_PROMPT_DEPTHS = {"text": 0, "input_ids": 1, "input_embeds": 2}  # list nesting of one prompt
_MEDIA = "image_data", "video_data", "audio_data"
_COMMON = {"input_ids", "rid", "lora_path", "cache_salt", "extra_key", "priority", "model", "modalities", *_MEDIA}
_FOR_ALL = {"modalities"}  # any other list in a batch has an entry for each prompt

ENCODE_FIELDS = _COMMON | {"dimensions"}
GENERATE_FIELDS = _COMMON | {
    *("input_embeds", "session_params", "custom_logit_processor", "return_hidden_states", "return_prompt_token_ids"),
    *("return_logprob", "logprob_start_len", "top_logprobs_num", "token_ids_logprob", "return_text_in_logprobs"),
    *("bootstrap_host", "bootstrap_port", "bootstrap_room"),  # SGLang's routers set these; ours pairs by itself
}


@dataclass(frozen=True, slots=True)
class Batch:
    """A batch of prompts as one request body each, so that no limit on a request's size applies to the batch."""

    bodies: list[Json]
    is_cut: bool  # if False, the only body is as the caller gave it

    def joined(self, replies: list[Any]) -> Any:
        """The replies in the form that the router would give for the whole batch."""
        if not self.is_cut:
            return replies[0]
        return [result for reply in replies for result in (reply if isinstance(reply, list) else [reply])]

    def placed(self, index: int, event: Json) -> Json:
        """An event of the request at `index`, numbered as in the stream of the whole batch."""
        if not self.is_cut:
            return event
        return event | {"index": index * _samples(self.bodies[index]) + event.get("index", 0)}


def known(options: Json, names: set[str], method: str) -> Json:
    """Refuses an option that is not among `names`, which the router would silently ignore."""
    for name in options:
        if name not in names and options[name] is not None:
            raise RequestError(f"`{method}` does not support `{name}`")
    return options


def cut(fields: Json) -> Batch:
    """Makes a body for each prompt. A session's batch stays whole: with `replace`, each would remove the others."""
    body = {name: listed(value) for name, value in fields.items() if value is not None}
    prompts = [name for name in _PROMPT_DEPTHS if name in body]
    if len(prompts) != 1:
        raise RequestError("exactly one of `prompt`, `input_ids` and `input_embeds` is needed")
    given = body[prompts[0]]
    if given == []:
        return Batch([], True)
    if _depth(given) <= _PROMPT_DEPTHS[prompts[0]] or "session_params" in body:
        return Batch([body], False)
    columns = {name: _column(name, value, len(given)) for name, value in body.items()}
    bodies = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if any(_depth(each[prompts[0]]) > _PROMPT_DEPTHS[prompts[0]] for each in bodies):
        raise RequestError("a batch is a list of prompts, and not of lists of them")
    if any(_samples(each) != _samples(bodies[0]) for each in bodies):
        raise RequestError("all prompts of a batch need the same `n`")
    return Batch(bodies, True)


def listed(value: Any) -> Any:
    """An array, a tensor or a tuple as a list."""
    return value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple) else value


def _depth(value: Any) -> int:
    value = listed(value)
    return 1 + _depth(value[0] if value else None) if isinstance(value, list) else 0


def _column(name: str, value: Any, prompts: int) -> list[Any]:
    if name == "rid" and isinstance(value, str):
        return [f"{value}_{index}" for index in range(prompts)]
    if not isinstance(value, list) or not value or name in _FOR_ALL:
        return [value] * prompts
    if name == "token_ids_logprob" and isinstance(listed(value[0]), int):
        return [value] * prompts
    if len(value) != prompts:
        raise RequestError(f"`{name}` has {len(value)} entries for {prompts} prompts")
    return value


def _samples(body: Json) -> int:
    params = body.get("sampling_params")
    return (params.get("n") or 1) if isinstance(params, dict) else 1
