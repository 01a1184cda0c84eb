"""What `/generate` answers: a result for each choice, whole, or as events that hold all so far or only what is new."""

from dataclasses import dataclass, field

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.figures import Guesses
from kvrelay.router.api.bodies import Json
from kvrelay.router.api.generate_logprobs import Logprobs, hidden_states
from kvrelay.router.api.generate_requests import Shown
from kvrelay.router.api.replies import encode
from kvrelay.router.requests.choice import Choice
from kvrelay.router.text.tokenizer import Tokenizer

MAX_REPEATED_LOGPROBS = 2**17  # some megabytes, which are copied on the event loop

_ABORTED = {"message": "aborted by /abort_request", "status_code": None, "err_type": None}


@dataclass(slots=True)
class Results:
    """Formats the choices of `/generate`: in full, as cumulative events, or as deltas."""

    tokenizer: Tokenizer
    choices: list[Choice]
    rids: list[str]  # by choice
    shown: list[Shown]  # by prompt
    is_list: bool
    with_token_texts: bool
    with_prompt_ids: bool
    _logprobs: dict[Choice, Logprobs] = field(default_factory=dict)
    _sent: dict[Choice, int] = field(default_factory=dict)  # tokens, in a stream of deltas

    def check_repeated(self) -> None:
        """Rejects a cumulative stream in which every event would repeat too many prompt logprobs."""
        for choice in self.choices:
            if choice.readings and (wanted := choice.readings.wanted).prompt_from:
                count = (len(choice.prompt) - wanted.prompt_from) * (1 + wanted.top + len(wanted.ids))
                if count > MAX_REPEATED_LOGPROBS:
                    cause = f"with `stream`, every event would repeat {count} logprobs of the prompt"
                    raise RequestError(f"{cause}; the limit is {MAX_REPEATED_LOGPROBS}")

    def whole(self) -> Json | list[Json]:
        results = [self._result(choice, choice.text, choice.tokens) for choice in self.choices]
        return results if self.is_list else results[0]

    def so_far(self, choice: Choice) -> bytes:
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
            meta |= _speculation(choice.guesses) if choice.guesses.steps else {}
        if aux := choice.readings:
            options = self._options_of(choice)
            if options.logprobs:
                meta |= self._logprobs_of(choice, options).read(choice, aux)
            if options.states and choice.finish:
                states = aux.states(self.tokenizer.config.hidden_size)
                meta["hidden_states"] = hidden_states(choice, states, only_last=options.states == "last")
        result: Json = {"text": text, "output_ids": tokens, "meta_info": meta}
        if not self.tokenizer.has_text:
            del result["text"]
        if self.with_prompt_ids:
            result["prompt_token_ids"] = choice.prompt
        return result

    def _options_of(self, choice: Choice) -> Shown:
        return self.shown[choice.index // choice.samples]

    def _logprobs_of(self, choice: Choice, options: Shown) -> Logprobs:
        if choice not in self._logprobs:
            text_of = self.tokenizer.token_text if self.with_token_texts else lambda _token: None
            self._logprobs[choice] = Logprobs(options, text_of)
        return self._logprobs[choice]


def _speculation(stats: Guesses) -> Json:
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
