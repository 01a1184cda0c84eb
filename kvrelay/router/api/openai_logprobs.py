"""Logprobs in OpenAI's two shapes."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from kvrelay.router.api.bodies import Json
from kvrelay.router.requests.choice import Choice
from kvrelay.router.requests.readings import Rows
from kvrelay.router.text.tokenizer import Tokenizer

_MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def chat_logprobs(choice: Choice, start: int, end: int, tokenizer: Tokenizer) -> Json:
    """Returns the chat API's `logprobs` object for `choice.tokens[start:end]`."""
    assert choice.readings

    def entry(token: int, logprob: float) -> Json:
        return {"token": tokenizer.token_text(token), "logprob": logprob, "bytes": tuple(tokenizer.token_bytes(token))}

    tokens = choice.tokens[start:end]
    rows = zip(tokens, _unpacked(choice.readings.output(start, start + len(tokens))), strict=True)
    content = [entry(token, own) | {"top_logprobs": [entry(*each) for each in top]} for token, (own, top) in rows]
    return {"content": content, "refusal": None}


def completion_logprobs(tokens: list[int], rows: Rows, offsets: list[int], tokenizer: Tokenizer) -> Json:
    """Returns the completions API's `logprobs` object, in which a token is always among its own top logprobs.

    `rows` belong to the last tokens, as a prompt's first token has no logprob.
    """
    names = [_token_key(token, tokenizer) for token in tokens]
    unscored = len(tokens) - len(rows)
    logprobs: list[float | None] = [None] * unscored
    tops: list[dict[str, float] | None] = [None] * unscored
    for name, (own, top) in zip(names[unscored:], _unpacked(rows), strict=True):
        likeliest: dict[str, float] = {}
        for token, logprob in top:
            likeliest.setdefault(_token_key(token, tokenizer), logprob)  # two tokens can be spelt alike
        likeliest.setdefault(name, own)
        logprobs.append(own)
        tops.append(likeliest)
    return {"tokens": names, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets}


def _unpacked(rows: Rows) -> Iterator[tuple[float, Iterator[tuple[int, float]]]]:
    owns, tops = np.fmax(rows["own"], _MIN_LOGPROB), np.fmax(rows["top"], _MIN_LOGPROB)
    for own, ids, logprobs in zip(owns.tolist(), rows["top_ids"], tops, strict=True):
        yield own, zip(ids.tolist(), logprobs.tolist(), strict=True)


@lru_cache(2**16)
def _token_key(token: int, tokenizer: Tokenizer) -> str:
    """Returns a token's key in `top_logprobs`. Tokens without text of their own must not all get the same key."""
    spelling = tokenizer.token_bytes(token)
    try:
        return spelling.decode() or f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
