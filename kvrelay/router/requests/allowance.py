"""Bounds the logprobs and hidden states that one request may ask for, as the router holds them all."""

import msgspec

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.extras import MAX_CHOSEN_IDS, MAX_TOP_LOGPROBS, Wanted
from kvrelay.router.requests.options import check_ids
from kvrelay.router.text.tokenizer import Tokenizer

MAX_LOGPROBS = 2**20
MAX_STATE_VALUES = 2**22  # of `return_hidden_states`

_TOP_LOGPROBS_FIELDS = "`top_logprobs` (`logprobs` in a completion, `top_logprobs_num` on /generate)"


def check_wanted(wanted: Wanted, tokenizer: Tokenizer) -> None:
    """Validates a request's logprob options, as far as that is possible without its prompt."""
    if not 0 <= wanted.top <= (limit := min(MAX_TOP_LOGPROBS, tokenizer.vocab_size)):
        raise RequestError(f"{_TOP_LOGPROBS_FIELDS} must be from 0 to {limit}, not {wanted.top}")
    if len(wanted.ids) > MAX_CHOSEN_IDS:
        raise RequestError(f"`token_ids_logprob` has {len(wanted.ids)} ids; the limit is {MAX_CHOSEN_IDS}")
    check_ids(wanted.ids, "`token_ids_logprob`", tokenizer)


def placed(wanted: Wanted, prompt_tokens: int) -> Wanted:
    """Validates the options' positions against the prompt, and resolves a `states_from` of -1 to its last token."""
    if wanted.prompt_from is not None and not 1 <= wanted.prompt_from <= prompt_tokens:
        raise RequestError(f"`logprob_start_len` is outside the prompt's {prompt_tokens} tokens")
    return msgspec.structs.replace(wanted, states_from=prompt_tokens - 1) if wanted.states_from == -1 else wanted


class Allowance:
    """The logprobs and hidden-state values that one request may still ask for. The router holds them all in memory."""

    def __init__(self, hidden_size: int) -> None:
        self._logprobs, self._states, self._hidden_size = MAX_LOGPROBS, MAX_STATE_VALUES, hidden_size

    def most_new_tokens(self, wanted: Wanted, prompt_tokens: int, choices: int, limit: int) -> int:
        """The new tokens that each of `choices` can afford, up to `limit`. For a request that sets no `max_tokens`."""
        for left, (fixed, per_token) in zip(
            (self._logprobs, self._states), self._costs(wanted, prompt_tokens), strict=True
        ):
            if per_token:
                limit = min(limit, max(1, (left // choices - fixed) // per_token))
        return limit

    def spend(self, wanted: Wanted, prompt_tokens: int, new_tokens: int, choices: int) -> None:
        logprobs, states = (
            choices * (fixed + per_token * new_tokens) for fixed, per_token in self._costs(wanted, prompt_tokens)
        )
        self._logprobs -= logprobs
        self._states -= states
        if self._logprobs < 0:
            raise RequestError(
                f"the request may need over {MAX_LOGPROBS} logprobs; "
                f"ask for fewer tokens or choices, or lower {_TOP_LOGPROBS_FIELDS}"
            )
        if self._states < 0:
            raise RequestError(
                f"the request may need over {MAX_STATE_VALUES} values of `return_hidden_states`; "
                "ask for fewer prompts, tokens or choices"
            )

    def _costs(self, wanted: Wanted, prompt_tokens: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """One choice's cost in logprobs and in hidden-state values, each as (for the prompt, per new token).

        Embeddings and classifications are free: they are one vector per prompt, and are serialized one at a time.
        """
        row, width = 1 + wanted.top + len(wanted.ids), self._hidden_size
        logprobs = row * (prompt_tokens - (wanted.prompt_from or prompt_tokens)), row * wanted.logprobs
        if wanted.states_from is None or wanted.states != "each":
            return logprobs, (0, 0)
        return logprobs, (width * (prompt_tokens - wanted.states_from), width)
