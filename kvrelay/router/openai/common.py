"""What the OpenAI routes share: the response envelope and logprobs."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import lru_cache, partial

import numpy as np
from msgspec import Raw, Struct

from kvrelay.protocol.sampling_params import MAX_TOP_LOGPROBS
from kvrelay.router.generation.output_processor import Choice, Generation, LogprobRows
from kvrelay.router.http.admission import PreparedRequest
from kvrelay.router.http.bodies import Json
from kvrelay.router.http.responses import encode, openai_error
from kvrelay.router.http.shared_fields import (
    OpenAIRequest,
    StreamOptions,
)
from kvrelay.router.http.sse import SseFormat, data_events, with_stream_interval
from kvrelay.router.tokenizer import Tokenizer

_PLACEHOLDER = "\0"  # placeholder for the text in a chunk template


_MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class ResponseFormatter(ABC):
    """Formats one request's choices for a route. A result may set `logprobs` and `finish_reason`."""

    is_plain = True  # The chunks between the first and the last differ only in their text, which is never empty.

    @abstractmethod
    def full(self, choice: Choice) -> Json: ...

    @abstractmethod
    def delta(self, choice: Choice, text: str) -> Json | None:
        """Formats the text that the choice has just gained. Returns None if there is nothing to send yet."""

    def prompt_fields(self, choice: Choice) -> Json:
        """The fields beside `choices` that describe the prompt. A stream has them in its first chunk."""
        return {}


class TokenFields:
    """The fields that vLLM's `return_token_ids` and `prompt_logprobs` add to a response."""

    def __init__(self, body: OpenAIRequest, tokenizer: Tokenizer) -> None:
        self._has_ids, self._top, self._tokenizer = body.return_token_ids, body.prompt_logprobs, tokenizer
        self._sent: dict[Choice, int] = {}  # tokens

    def of_prompt(self, choice: Choice) -> Json:
        fields: Json = {"prompt_token_ids": choice.prompt} if self._has_ids else {}
        if self._top is not None:
            assert choice.aux_outputs
            fields["prompt_logprobs"] = self._prompt_logprobs(choice.prompt, choice.aux_outputs.prompt_logprobs())
        return fields

    def of_new_tokens(self, choice: Choice) -> Json:
        """The ids of the tokens that the choice has gained since the last call."""
        if not self._has_ids:
            return {}
        start, self._sent[choice] = self._sent.get(choice, 0), len(choice.tokens)
        return {"token_ids": choice.tokens[start:]}

    def _prompt_logprobs(self, prompt: list[int], rows: LogprobRows) -> Raw:
        """For each position but the first, its own token and then the likeliest ones, by id.

        The positions are encoded one by one, as the encoder holds the GIL.
        """
        positions, text_of = [b"null"], self._tokenizer.token_text
        for own_token, own_rank, (own, top) in zip(
            prompt[1:], rows["rank"].tolist(), _unpacked(rows, self._top or 0), strict=True
        ):
            ranked = [(own_rank, (own_token, own)), *enumerate(top, 1)]
            entries = {
                token: {"logprob": logprob, "rank": rank, "decoded_token": text_of(token)}
                for rank, (token, logprob) in ranked
            }
            positions.append(encode(entries))
        return Raw(b"[%b]" % b",".join(positions))


def response_head(model: str, response_id: str, kind: str) -> Json:
    return {"id": response_id, "object": kind, "created": int(time.time()), "model": model}


def prepared_request(
    generation: Generation, body: OpenAIRequest, head: Json, formatter: ResponseFormatter, held_bytes: int = 0
) -> PreparedRequest:
    options = body.stream_options or StreamOptions()
    chunks = _ChunkEncoder(generation.choices, options, head, formatter).sse_format() if body.stream else None
    respond = partial(_full_response, generation.choices, head, formatter)
    return PreparedRequest(generation, chunks, respond, is_plain=formatter.is_plain, held_bytes=held_bytes)


def _choice_json(choice: Choice, content: Json) -> Json:
    fields = {"index": choice.index, "logprobs": None, "finish_reason": choice.finish, **content}
    return fields | {"matched_stop": choice.matched, "stop_reason": choice.stop_reason} if choice.finish else fields


def _timings(choices: list[Choice]) -> Json:
    """Timings stand outside `choices`, so that equal outputs still have equal choices."""
    return {"choice_timings": [choice.timeline.breakdown() for choice in choices]}


def _full_response(choices: list[Choice], head: Json, formatter: ResponseFormatter) -> Json:
    answers = [_choice_json(each, formatter.full(each)) for each in choices]
    return {
        **head,
        "choices": answers,
        "usage": _usage(choices),
        **formatter.prompt_fields(choices[0]),
        **_timings(choices),
    }


class _ChunkEncoder(Struct):
    """Encodes the chunks of one stream."""

    choices: list[Choice]
    options: StreamOptions
    head: Json
    formatter: ResponseFormatter
    is_first: bool = True
    templates: dict[Choice, tuple[bytes, bytes]] = {}  # the JSON around the text, which most of a choice's chunks share

    def sse_format(self) -> SseFormat:
        encode_step = with_stream_interval(self._plain_chunk if self.formatter.is_plain else self._chunk, self.choices)
        return data_events(encode_step, openai_error, final_events=self._final_events)

    def _chunk(self, choice: Choice, text: str) -> bytes | None:
        if (content := self.formatter.delta(choice, text)) is None:
            return None
        usage = _usage([choice]) if self.options.continuous_usage_stats else None
        fields = {**self.head, "choices": [_choice_json(choice, content)], "usage": usage}
        if self.is_first:
            fields |= self.formatter.prompt_fields(choice)
            self.is_first = False
        if choice.finish:
            fields |= _timings([choice])
        return encode(fields)

    def _plain_chunk(self, choice: Choice, text: str) -> bytes | None:
        if not (text or choice.finish):
            return None
        if choice.finish or self.options.continuous_usage_stats or len(text) == choice.text_length:
            return self._chunk(choice, text)
        if choice not in self.templates:
            before, _, after = (self._chunk(choice, _PLACEHOLDER) or b"").rpartition(encode(_PLACEHOLDER))
            self.templates[choice] = before, after
        return encode(text).join(self.templates[choice])

    def _final_events(self) -> list[bytes]:
        if not self.options.include_usage:
            return []
        return [encode({**self.head, "choices": [], "usage": _usage(self.choices)})]


def _usage(choices: list[Choice]) -> Json:
    """Counts a prompt once, however many choices it has."""
    firsts = choices[:: choices[0].num_samples]
    prompt, completion = sum(len(c.prompt) for c in firsts), sum(len(c.tokens) for c in choices)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in firsts)},
    }


def chat_logprobs(
    choice: Choice,
    start: int,
    end: int,
    tokenizer: Tokenizer,
    top_logprobs: int = MAX_TOP_LOGPROBS,
    by_id: bool = False,
) -> Json:
    """Returns the chat API's `logprobs` object for `choice.tokens[start:end]`, with at most `top_logprobs` each."""
    assert choice.aux_outputs
    name_of = _id_name if by_id else tokenizer.token_text

    def entry(token: int, logprob: float) -> Json:
        return {"token": name_of(token), "logprob": logprob, "bytes": tuple(tokenizer.token_bytes(token))}

    tokens = choice.tokens[start:end]
    rows = zip(
        tokens, _unpacked(choice.aux_outputs.output_logprobs(start, start + len(tokens)), top_logprobs), strict=True
    )
    content = [entry(token, own) | {"top_logprobs": [entry(*each) for each in top]} for token, (own, top) in rows]
    return {"content": content, "refusal": None}


def completion_logprobs(
    tokens: list[int], rows: LogprobRows, offsets: list[int], top_logprobs: int, tokenizer: Tokenizer, by_id: bool
) -> Json:
    """Returns the completions API's `logprobs` object, in which a token is always among its own top logprobs.

    `rows` belong to the last tokens, as a prompt's first token has no logprob.
    """
    name_of: Callable[[int], str] = _id_name if by_id else partial(_token_key, tokenizer)
    names = [*map(name_of, tokens)]
    unscored = len(tokens) - len(rows)
    logprobs: list[float | None] = [None] * unscored
    tops: list[dict[str, float] | None] = [None] * unscored
    for name, (own, top) in zip(names[unscored:], _unpacked(rows, top_logprobs), strict=True):
        likeliest: dict[str, float] = {}
        for token, logprob in top:
            likeliest.setdefault(name_of(token), logprob)  # two tokens can be spelt alike
        likeliest.setdefault(name, own)
        logprobs.append(own)
        tops.append(likeliest)
    return {"tokens": names, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets}


def _unpacked(rows: LogprobRows, top: int) -> Iterator[tuple[float, Iterator[tuple[int, float]]]]:
    owns, tops = np.fmax(rows["own"], _MIN_LOGPROB), np.fmax(rows["top"][:, :top], _MIN_LOGPROB)
    for own, ids, logprobs in zip(owns.tolist(), rows["top_ids"][:, :top], tops, strict=True):
        yield own, zip(ids.tolist(), logprobs.tolist(), strict=True)


def _id_name(token: int) -> str:
    return f"token_id:{token}"


@lru_cache(2**16)
def _token_key(tokenizer: Tokenizer, token: int) -> str:
    """Returns a token's key in `top_logprobs`. Tokens without text of their own must not all get the same key."""
    spelling = tokenizer.token_bytes(token)
    try:
        return spelling.decode() or _id_name(token)
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
