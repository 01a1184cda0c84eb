"""`/v1/completions`: the request body, and the formatting of its choices."""

from collections.abc import Container, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta, Raw

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.sampling_params import MAX_TOP_LOGPROBS, OutputOptions
from kvrelay.router.generation.input_processor import InputProcessor
from kvrelay.router.generation.options import GenerationInput
from kvrelay.router.generation.output_processor import Choice
from kvrelay.router.http import bodies, shared_fields
from kvrelay.router.http.admission import Admission, PreparedRequest
from kvrelay.router.http.app import Route, RouteDoc
from kvrelay.router.http.bodies import Json
from kvrelay.router.http.responses import encode, openai_error
from kvrelay.router.http.shared_fields import cache_salts, resolve_adapters, resolve_model_name
from kvrelay.router.openai.common import (
    ResponseFormatter,
    TokenFields,
    completion_logprobs,
    prepared_request,
    response_head,
)
from kvrelay.router.tokenizer import TokenIdsPrompt, Tokenizer

MAX_SUFFIX_CHARACTERS = 2**24  # of all copies of the suffix in a batch

# The tokens before the prefix, before the suffix, and before the middle.
_FIM_TOKENS = {
    "qwen_coder": ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    "star_coder": ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    "deepseek_coder": tuple(f"<\uff5cfim\u2581{name}\uff5c>" for name in ("begin", "hole", "end")),
}


UNSUPPORTED: bodies.Unsupported = {**shared_fields.UNSUPPORTED_IN_OPENAI, **shared_fields.UNSUPPORTED_IN_COMPLETIONS}


class FimTemplate:
    """Fill-in-the-middle (FIM) prompts, which ask a code model for the text between a prefix and a `suffix`."""

    def __init__(self, template: str, vocabulary: Container[str]) -> None:
        candidates = (markers for name, markers in _FIM_TOKENS.items() if template in (name, "auto"))
        self._template = template
        self._markers = next((each for each in candidates if all(token in vocabulary for token in each)), None)

    def build_prompts(self, prefixes: Sequence[str | TokenIdsPrompt], suffix: str) -> list[str]:
        if not self._markers:
            raise RequestError(
                f"`suffix` needs the tokens of --completion-template {self._template}, which this model lacks"
            )
        texts = [prefix for prefix in prefixes if isinstance(prefix, str)]
        if len(texts) < len(prefixes):
            raise RequestError("`suffix` needs a `prompt` of text, not of ids")
        if len(texts) * len(suffix) > MAX_SUFFIX_CHARACTERS:
            raise RequestError(f"a copy of `suffix` for each prompt makes over {MAX_SUFFIX_CHARACTERS} characters")
        for marker in self._markers:
            if any(marker in text for text in (*texts, suffix)):
                raise RequestError(f"`prompt` and `suffix` may not hold {marker}: the model would fill another gap")
        before, between, after = self._markers
        return [f"{before}{text}{between}{suffix}{after}" for text in texts]


class EchoedPrompt(NamedTuple):
    """A prompt as it is echoed before its completion, with the offset of each token."""

    text: str
    offsets: list[int]


def echo_prompt(ids: list[int], text: str | None, tokenizer: Tokenizer, skip_special_tokens: bool) -> EchoedPrompt:
    """The echo of a prompt. One that came as `text` is echoed verbatim, without tokens that the tokenizer added."""
    detokenizer = tokenizer.detokenizer([], skip_special_tokens and text is None)
    pieces = [detokenizer.push(token) for token in ids]
    shown = "".join(pieces) + detokenizer.flush() if text is None else text
    offsets, at = [], 0
    for token, piece in zip(ids, pieces, strict=True):
        offsets.append(min(at, len(shown)))
        if shown.startswith(piece, at):
            at += len(piece)
        elif token in tokenizer.ordinary_ids:  # it has the space that SentencePiece adds, or the text was normalized
            at += len(piece.removeprefix(" "))
    return EchoedPrompt(shown, offsets)


class TextOffsets:
    """The offsets of a completion's tokens, computed incrementally. All tokens of one character share its offset."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool, prompt: list[int], start: int) -> None:
        self.count = 0  # of the tokens so far
        self._detokenizer = tokenizer.detokenizer(prompt, skip_special_tokens)
        self._start, self._characters = start, 0

    def advance(self, tokens: list[int], length: int | None) -> list[int]:
        """The offsets of the next tokens. `length` is that of the final text, once known: a stop may have cut it."""
        offsets = []
        for token in tokens:
            offsets.append(self._start + (self._characters if length is None else min(self._characters, length)))
            self._characters += len(self._detokenizer.push(token))
        self.count += len(tokens)
        return offsets


class CompletionRequest(shared_fields.OpenAIRequest, kw_only=True):
    prompt: Any  # see `bodies.as_batch`
    suffix: str = ""
    logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] | bool = False  # true is as 0
    best_of: int | None = None

    @property
    def top_logprobs(self) -> int | None:
        return {False: None, True: 0}[self.logprobs] if isinstance(self.logprobs, bool) else self.logprobs

    def output_options(self) -> OutputOptions | None:
        return self.outputs_with(self.top_logprobs, scores_prompt=self.echo and self.top_logprobs is not None)


def routes(processor: InputProcessor, admission: Admission) -> list[Route]:
    tokenizer = processor.tokenizer
    infill = FimTemplate(processor.settings.completion_template, tokenizer.vocabulary)

    async def complete(fields: Json, request_id: str) -> PreparedRequest:
        body = shared_fields.parse_with_aliases(fields, CompletionRequest, UNSUPPORTED, shared_fields.OPENAI_ALIASES)
        head = response_head(resolve_model_name(processor, body.model), f"cmpl-{request_id}", "text_completion")
        tokenizer.require_text("the text of a completion (/generate answers in ids)")
        if body.best_of not in (None, 1, body.n):
            raise RequestError("`best_of` is not supported, unless it equals `n`")
        prompts, _ = bodies.as_batch(body.prompt, "prompt")
        if body.suffix and body.echo:
            raise RequestError("`echo` cannot go with `suffix`")
        if body.suffix and body.truncate_prompt_tokens is not None:
            raise RequestError("`truncate_prompt_tokens` cannot go with `suffix`, as it would cut off a marker")
        if body.suffix:
            prompts = await processor.run_in_thread(len(body.suffix), infill.build_prompts, prompts, body.suffix)
        if body.echo and body.return_token_ids:  # As in vLLM, the prompt then comes back only in fields of its own.
            body.echo = False
            body.prompt_logprobs = body.top_logprobs if body.prompt_logprobs is None else body.prompt_logprobs
        limit, tokenize = body.token_limit(default=16), body.tokenize_options()
        [grammar], wanted = await processor.build_grammars([body]), body.output_options()
        salted = zip(prompts, cache_salts(body, len(prompts)), strict=True)
        inputs = [
            GenerationInput(each, body, limit, grammar, wanted, salt=salt, tokenize_options=tokenize)
            for each, salt in salted
        ]
        resolve_adapters(processor, body, inputs)
        generation = await processor.prepare(inputs, body.priority)
        if not (body.echo or wanted or body.return_token_ids):
            return prepared_request(generation, body, head, _TextFormatter())
        firsts = zip(prompts, generation.choices[:: body.n], strict=True)
        echoes = [await echo(prompt, choice, body) for prompt, choice in firsts] if body.echo else []
        return prepared_request(generation, body, head, _DetailedFormatter(tokenizer, echoes, body))

    async def echo(prompt: str | TokenIdsPrompt, choice: Choice, body: CompletionRequest) -> EchoedPrompt:
        text = prompt if isinstance(prompt, str) else None
        if body.truncate_prompt_tokens is not None:  # the echo is what is left of the text
            text = None
        return await processor.run_in_thread(
            len(prompt), echo_prompt, choice.prompt, text, tokenizer, body.skip_special_tokens
        )

    doc = RouteDoc("Continue, fill in or score texts", [CompletionRequest], field_types={"prompt": bodies.PROMPT_TYPES})
    return [admission.route("POST", "/v1/completions", complete, doc, errors=openai_error)]


class _TextFormatter(ResponseFormatter):
    def full(self, choice: Choice) -> Json:
        return {"text": choice.text}

    def delta(self, choice: Choice, text: str) -> Json:
        return {"text": text}


class _DetailedFormatter(ResponseFormatter):
    """Formats choices that echo the prompt, or that have token ids, logprobs or a hidden state."""

    is_plain = False

    def __init__(self, tokenizer: Tokenizer, echoes: list[EchoedPrompt], body: CompletionRequest) -> None:
        self._tokenizer, self._echoes, self._skip_special_tokens = tokenizer, echoes, body.skip_special_tokens
        self._top_logprobs, self._token_fields = body.top_logprobs or 0, TokenFields(body, tokenizer)
        self._by_id = body.return_tokens_as_token_ids
        self._offsets: dict[Choice, TextOffsets] = {}  # for the choices that have been sent

    def full(self, choice: Choice) -> Json:
        return self.delta(choice, choice.text) or {}

    def delta(self, choice: Choice, text: str) -> Json | None:
        echo, token_fields = EchoedPrompt("", []), self._token_fields.of_new_tokens(choice)
        if choice not in self._offsets:
            token_fields |= self._token_fields.of_prompt(choice)
            echo = self._echoes[choice.index // choice.num_samples] if self._echoes else echo
            self._offsets[choice] = TextOffsets(
                self._tokenizer, self._skip_special_tokens, choice.prompt, len(echo.text)
            )
        content: Json = {"text": echo.text + text, **token_fields}
        if aux := choice.aux_outputs:
            if aux.options.logprobs:
                content["logprobs"] = Raw(encode(self._logprobs(choice, echo)))
            if choice.finish and aux.options.states_from is not None:
                content["hidden_states"] = aux.hidden_states(self._tokenizer.config.hidden_size)[-1:].ravel().tolist()
        return content if content["text"] or choice.finish or len(content) > 1 else None

    def _logprobs(self, choice: Choice, echo: EchoedPrompt) -> Json:
        assert choice.aux_outputs
        offsets = self._offsets[choice]
        tokens = choice.tokens[offsets.count :]
        rows = choice.aux_outputs.output_logprobs(offsets.count, len(choice.tokens))
        starts = offsets.advance(tokens, choice.text_length if choice.finish else None)
        if echo.offsets:
            tokens, starts = choice.prompt + tokens, echo.offsets + starts
            without_ranks = choice.aux_outputs.prompt_logprobs()[list(rows.dtype.names or ())]
            rows = np.concatenate([without_ranks, rows])
        return completion_logprobs(tokens, rows, starts, self._top_logprobs, self._tokenizer, self._by_id)
