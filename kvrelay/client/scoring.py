"""Scores items after a query: by the probabilities of label tokens, or with a classifier by its logits."""

import math
from dataclasses import dataclass
from typing import Any

from kvrelay.client.batching import PromptBatch, as_list, split_batch
from kvrelay.client.connection import JsonDict
from kvrelay.protocol.errors import RequestError


@dataclass(frozen=True, slots=True)
class ScoreResult:
    scores: list[list[float]]  # [item, label]
    prompt_tokens: int
    token_logprobs: list[list[float]] | None = None  # the same shape, over the whole vocabulary


@dataclass(frozen=True, slots=True)
class ScoreQuery:
    """The arguments of `Engine.score`. Turns them into requests, and the replies into scores."""

    query: Any
    items: Any
    label_token_ids: Any = None
    apply_softmax: bool = False
    item_first: bool = False
    temperature: float = 1.0
    return_token_logprobs: bool = False
    rid: str | None = None

    def __post_init__(self) -> None:
        if not 0 < self.temperature < math.inf or (self.temperature != 1 and not self.apply_softmax):
            raise RequestError("`temperature` must be above 0, and needs `apply_softmax`")

    def requests(self, is_generation: bool) -> tuple[str, PromptBatch]:
        fields, labels = self._prompts() | {"rid": self.rid}, as_list(self.label_token_ids)
        if not is_generation:
            if self.return_token_logprobs:
                raise RequestError("`return_token_logprobs` needs a model with a head for tokens")
            return "/classify", split_batch(fields)
        if not isinstance(labels, list) or not labels or any(as_list(each) in ([], None) for each in labels):
            raise RequestError("a model that generates needs `label_token_ids` to score")
        wanted = {"return_logprob": True, "token_ids_logprob": labels}
        return "/generate", split_batch(fields | wanted | {"sampling_params": {"max_new_tokens": 1, "temperature": 0}})

    def result(self, replies: list[JsonDict]) -> ScoreResult:
        rows = [reply.get("embedding") or _logprobs(reply) for reply in replies]
        if self.apply_softmax:
            scores = [_softmax(row, self.temperature) for row in rows]
        else:
            scores = [reply.get("embedding") or [*map(math.exp, _logprobs(reply))] for reply in replies]
        tokens = sum(reply["meta_info"]["prompt_tokens"] for reply in replies)
        return ScoreResult(scores, tokens, rows if self.return_token_logprobs else None)

    def _prompts(self) -> JsonDict:
        query = as_list(self.query)
        items = [self.items] if isinstance(self.items, str) else [*map(as_list, self.items)]
        kind = str if isinstance(query, str) else list
        if not all(isinstance(each, kind) for each in (query, *items)):
            raise RequestError("`query` and each of `items` must all be texts, or all be lists of token ids")
        prompts = [item + query if self.item_first else query + item for item in items]
        return {"text" if kind is str else "input_ids": prompts}


def _logprobs(reply: JsonDict) -> list[float]:
    if not (positions := reply["meta_info"].get("output_token_ids_logprobs")):
        raise RequestError("the request was aborted before its prompt was scored", 409)
    return [-math.inf if logprob is None else logprob for logprob, *_ in positions[0]]


def _softmax(row: list[float], temperature: float) -> list[float]:
    most = max(row)
    weights = [math.exp((value - most) / temperature) for value in row]
    total = sum(weights)
    return [weight / total for weight in weights]
