"""`/v1/completions`: the request body, and the formatting of its choices."""

from typing import Annotated, Any

import numpy as np
from aiohttp import web
from msgspec import Meta, Raw

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.extras import MAX_TOP_LOGPROBS, Wanted
from kvrelay.router.api import bodies, openai_requests, other_servers
from kvrelay.router.api.bodies import Json
from kvrelay.router.api.errors import openai_error
from kvrelay.router.api.intake import Intake, Job
from kvrelay.router.api.model_names import choose_adapters, model_named
from kvrelay.router.api.openai import Form, head_of, job_of
from kvrelay.router.api.openai_logprobs import completion_logprobs
from kvrelay.router.api.replies import encode
from kvrelay.router.api.salts import salts_of
from kvrelay.router.requests.choice import Ask, Choice
from kvrelay.router.requests.service import Service
from kvrelay.router.text.ids import Ids
from kvrelay.router.text.infill import Infill
from kvrelay.router.text.offsets import Echo, Offsets, echo_of
from kvrelay.router.text.tokenizer import Tokenizer

UNSUPPORTED: bodies.Unsupported = {**openai_requests.UNSUPPORTED, **other_servers.COMPLETIONS}


class CompletionRequest(openai_requests.Request, kw_only=True):
    prompt: Any  # see `bodies.as_batch`
    suffix: str = ""
    echo: bool = False
    logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] | bool = False  # true is as 0
    best_of: int | None = None

    def wanted(self) -> Wanted | None:
        states_from = -1 if self.return_hidden_states else None
        if self.logprobs is False:
            return Wanted(states_from=states_from) if self.return_hidden_states else None
        top = 0 if self.logprobs is True else self.logprobs
        return Wanted(logprobs=True, prompt_from=1 if self.echo else None, top=top, states_from=states_from)


def routes(service: Service, intake: Intake) -> list[web.RouteDef]:
    tokenizer = service.tokenizer
    infill = Infill(service.settings.completion_template, tokenizer.vocabulary)

    async def complete(fields: Json, request_id: str) -> Job:
        body = other_servers.parse(fields, CompletionRequest, UNSUPPORTED, other_servers.OPENAI_NAMES)
        head = head_of(model_named(service, body.model), f"cmpl-{request_id}", "text_completion")
        tokenizer.require_text("the text of a completion (/generate answers in ids)")
        if body.best_of not in (None, 1, body.n):
            raise RequestError("`best_of` is not supported, unless it equals `n`")
        prompts, _ = bodies.as_batch(body.prompt, "prompt")
        if body.suffix and body.echo:
            raise RequestError("`echo` cannot go with `suffix`")
        if body.suffix:
            prompts = await service.off_loop(len(body.suffix), infill.around, prompts, body.suffix)
        limit, grammar, wanted = body.token_limit(default=16), await service.grammar_of(body), body.wanted()
        salted = zip(prompts, salts_of(body, len(prompts)), strict=True)
        inputs = [Ask(each, body, limit, grammar, wanted, salt=salt) for each, salt in salted]
        choose_adapters(service, body, inputs)
        generation = await service.prepare(inputs, body.priority)
        if not (body.echo or wanted):
            return job_of(generation, body, head, _TextFormatter())
        firsts = zip(prompts, generation.choices[:: body.n], strict=True)
        echoes = [await echo(prompt, choice, body) for prompt, choice in firsts] if body.echo else []
        return job_of(generation, body, head, _DetailedFormatter(tokenizer, echoes, body.skip_special_tokens))

    async def echo(prompt: str | Ids, choice: Choice, body: CompletionRequest) -> Echo:
        text = prompt if isinstance(prompt, str) else None
        return await service.off_loop(len(prompt), echo_of, choice.prompt, text, tokenizer, body.skip_special_tokens)

    return [web.post("/v1/completions", intake.handler(complete, openai_error))]


class _TextFormatter(Form):
    def whole(self, choice: Choice) -> Json:
        return {"text": choice.text}

    def step(self, choice: Choice, text: str) -> Json:
        return {"text": text}


class _DetailedFormatter(Form):
    """Formats choices that echo the prompt, or that have logprobs or a hidden state."""

    is_plain = False

    def __init__(self, tokenizer: Tokenizer, echoes: list[Echo], skip_special_tokens: bool) -> None:
        self._tokenizer, self._echoes, self._skip_special_tokens = tokenizer, echoes, skip_special_tokens
        self._offsets: dict[Choice, Offsets] = {}  # for the choices that have been sent

    def whole(self, choice: Choice) -> Json:
        return self.step(choice, choice.text) or {}

    def step(self, choice: Choice, text: str) -> Json | None:
        echo = Echo("", [])
        if choice not in self._offsets:
            echo = self._echoes[choice.index // choice.samples] if self._echoes else echo
            self._offsets[choice] = Offsets(self._tokenizer, self._skip_special_tokens, choice.prompt, len(echo.text))
        content: Json = {"text": echo.text + text}
        if aux := choice.readings:
            if aux.wanted.logprobs:
                content["logprobs"] = Raw(encode(self._logprobs(choice, echo)))
            if choice.finish and aux.wanted.states_from is not None:
                content["hidden_states"] = aux.states(self._tokenizer.config.hidden_size)[-1:].ravel().tolist()
        return content if content["text"] or choice.finish or "logprobs" in content else None

    def _logprobs(self, choice: Choice, echo: Echo) -> Json:
        assert choice.readings
        offsets = self._offsets[choice]
        tokens = choice.tokens[offsets.count :]
        rows = choice.readings.output(offsets.count, len(choice.tokens))
        starts = offsets.of(tokens, choice.characters if choice.finish else None)
        if echo.offsets:
            tokens, starts = choice.prompt + tokens, echo.offsets + starts
            rows = np.concatenate([choice.readings.prompt(), rows])
        return completion_logprobs(tokens, rows, starts, self._tokenizer)
