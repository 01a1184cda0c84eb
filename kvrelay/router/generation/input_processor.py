"""Input processing: validates and tokenizes a request's prompts, with the cheap checks before the costly work."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace
from typing import TypeVar

import msgspec

from kvrelay import host
from kvrelay.protocol.errors import PromptTooLong, RequestError
from kvrelay.protocol.sampling_params import (
    MAX_CHOSEN_IDS,
    MAX_TOP_LOGPROBS,
    Grammar,
    OutputOptions,
    SequenceOptions,
)
from kvrelay.router.chat.template import ChatPrompt
from kvrelay.router.generation.options import (
    BanEncoder,
    GenerationInput,
    SamplingDefaults,
    SamplingOptions,
    check_token_ids,
    grammars_of,
    read_sampling_defaults,
)
from kvrelay.router.generation.output_processor import Choice, Generation
from kvrelay.router.generation.stop_strings import RegexTimeBudget, StopPatterns
from kvrelay.router.media.loader import MediaLoader, PromptMedia
from kvrelay.router.request_batching import yield_to_batch
from kvrelay.router.routing.dispatcher import Dispatcher
from kvrelay.router.tenants.tenant import Tenant, current_tenant
from kvrelay.router.tokenizer import (
    NO_LIMIT,
    EmbedsPrompt,
    Prompt,
    TextPair,
    TokenIdsPrompt,
    TokenizeOptions,
    Tokenizer,
)
from kvrelay.settings import RouterSettings

T = TypeVar("T")

MAX_SEQUENCES = 4096  # in one request: its prompts times `n`
MAX_LOGPROBS = 2**20
MAX_STATE_VALUES = 2**22  # of `return_hidden_states`

_TINY_PROMPT = 2**9  # characters; tokenizing so few on the event loop costs less than the rest of the request
_LONG_PROMPT = 2**14  # characters; tokenizing so many takes milliseconds
_GRAMMAR_THREADS = 8  # they share the GIL, but a quick translation need not wait for the end of a slow one
_SEED_STRIDE = 0x9E3779B97F4A7C15  # between a prompt's choices, so that requests with adjacent seeds share none
_TOP_LOGPROBS_FIELDS = "`top_logprobs` (`logprobs` in a completion, `top_logprobs_num` on /generate)"


class LogprobBudget:
    """The logprobs and hidden-state values that one request may still ask for. The router holds them all in memory."""

    def __init__(self, hidden_size: int) -> None:
        self._logprobs, self._states, self._hidden_size = MAX_LOGPROBS, MAX_STATE_VALUES, hidden_size

    def affordable_new_tokens(self, outputs: OutputOptions, prompt_tokens: int, choices: int, limit: int) -> int:
        """The new tokens that each of `choices` can afford, up to `limit`. For a request that sets no `max_tokens`."""
        costs = self._costs(outputs, prompt_tokens)
        for left, (fixed, per_token) in zip((self._logprobs, self._states), costs, strict=True):
            if per_token:
                limit = min(limit, max(1, (left // choices - fixed) // per_token))
        return limit

    def spend(self, outputs: OutputOptions, prompt_tokens: int, new_tokens: int, choices: int) -> None:
        costs = self._costs(outputs, prompt_tokens)
        logprobs, states = (choices * (fixed + per_token * new_tokens) for fixed, per_token in costs)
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

    def _costs(self, outputs: OutputOptions, prompt_tokens: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """One choice's cost in logprobs and in hidden-state values, each as (for the prompt, per new token).

        Embeddings and classifications are free: they are one vector per prompt, and are serialized one at a time.
        """
        row, width = 1 + outputs.top + len(outputs.ids), self._hidden_size
        logprobs = row * (prompt_tokens - (outputs.prompt_from or prompt_tokens)), row * outputs.logprobs
        if outputs.states_from is None or outputs.states != "each":
            return logprobs, (0, 0)
        return logprobs, (width * (prompt_tokens - outputs.states_from), width)


class _Batch(msgspec.Struct):
    """The state that the prompts of one request share while they are processed."""

    size: int  # prompts times `n`
    limit: int  # the most tokens in a sequence, prompt and output together
    logprob_budget: LogprobBudget
    bans: BanEncoder
    regex_budget: RegexTimeBudget = msgspec.field(default_factory=RegexTimeBudget)
    choices: list[Choice] = []


class InputProcessor:
    """Validates and tokenizes a request's inputs. Every route that generates or embeds goes through `prepare`."""

    def __init__(self, model: str, tokenizer: Tokenizer, dispatcher: Dispatcher, settings: RouterSettings) -> None:
        self.model, self.tokenizer, self.dispatcher, self.settings = model, tokenizer, dispatcher, settings
        uses_model_defaults = settings.sampling_defaults == "model"
        self.defaults = read_sampling_defaults(tokenizer) if uses_model_defaults else SamplingDefaults()
        self.media = MediaLoader(tokenizer, settings.media_hosts)
        # Tokenizing on the event loop would stall every stream, and in one pool long prompts would starve short ones.
        threads = min(4, max(1, host.cores() // 2))
        self._short_prompt_pool, self._long_prompt_pool = ThreadPoolExecutor(threads), ThreadPoolExecutor(threads)
        self._grammar_pool = ThreadPoolExecutor(_GRAMMAR_THREADS)

    async def prepare(self, inputs: list[GenerationInput], priority: int) -> Generation:
        """Builds the `Generation` for one request's prompts, without starting it.

        Prompts are tokenized one at a time, so a large batch interleaves with other requests and stops at a bad prompt.
        """
        n = inputs[0].options.n
        for index, item in enumerate(inputs):
            if not index or item.options is not inputs[index - 1].options:
                item.options.check(self.tokenizer)
            if item.options.n != n:
                raise RequestError("all prompts of a batch need the same `n`")
            self._check(item)
        if (size := len(inputs) * n) > MAX_SEQUENCES:
            raise RequestError(f"{len(inputs)} prompts times `n` make {size} choices; the limit is {MAX_SEQUENCES}")
        nodes = self.dispatcher.pairing.decode_nodes()
        if size > nodes.capacity:
            what = f"{size} prompts" if n == 1 else f"{size} choices, with `n`"
            raise RequestError(f"the batch has {what}; the decode nodes take {nodes.capacity} between them")
        limit = min(self.tokenizer.context_length, nodes.max_tokens)
        batch = _Batch(size, limit, LogprobBudget(self.tokenizer.config.hidden_size), BanEncoder(self.tokenizer))
        if with_media := [(item.media, item.salt) for item in inputs if item.media]:
            await self.media.load(with_media)
        await yield_to_batch()
        for item in inputs:
            options = item.options
            characters = len(item.prompt) + len(options.allowed_token_ids)
            is_slow = options.stop_regex or options.has_bans or item.history or item.media
            if not batch.choices and characters <= _TINY_PROMPT and not is_slow:
                if isinstance(item.prompt, ChatPrompt) and self.tokenizer.has_text:
                    self.tokenizer.render(item.prompt, NO_LIMIT)  # the chat keeps the text
                    await yield_to_batch()
                self._add_choices(item, batch)
            else:
                await self.run_in_thread(characters, self._add_choices, item, batch)
        await yield_to_batch()
        if tenant := current_tenant.get():
            priority = min(priority, tenant.max_priority)
        return Generation(batch.choices, priority, self.dispatcher, self.model)

    async def build_grammars(self, batch: Sequence[SamplingOptions]) -> list[Grammar | None]:
        """The grammar for each of a request's prompts."""
        if not any(options.constraint() for options in batch):
            return [None] * len(batch)
        return await self.run_in_grammar_thread(grammars_of, batch, self.tokenizer.template.markers)

    async def run_in_grammar_thread(self, work: Callable[..., T], *arguments: object) -> T:
        """Runs work that builds a grammar. Even a short schema can take a second, so prompts have other threads."""
        return await _run_in(self._grammar_pool, work, *arguments)

    async def run_in_thread(self, characters: int, work: Callable[..., T], *arguments: object) -> T:
        """Runs CPU-bound work on a text of `characters` in the thread pool for texts of that size."""
        threads = self._long_prompt_pool if characters > _LONG_PROMPT else self._short_prompt_pool
        return await _run_in(threads, work, *arguments)

    def tokenize(
        self,
        prompt: Prompt | TextPair,
        media: PromptMedia | None,
        options: TokenizeOptions | None,
        limit: int,
        salt: str,
    ) -> list[int]:
        """A prompt's token ids, with those that stand for its loaded media. Call it on a thread, unless it is tiny."""
        if isinstance(prompt, TextPair) or (options and not media):
            return self.tokenizer.encode_with(prompt, limit, options or TokenizeOptions(), salt)
        if not media:
            return self.tokenizer.encode(prompt, limit, salt=salt)
        ids = media.encode(self.tokenizer, prompt, limit, salt)
        if options and options.add_special_tokens:
            raise RequestError("`add_special_tokens` is not supported in a chat with media")
        if options and options.truncate_to is not None and options.truncate_to < len(ids):
            cause = f"`truncate_prompt_tokens` cannot cut a prompt with media to {options.truncate_to} tokens"
            raise PromptTooLong(f"{cause}, and this one has {len(ids)}")
        return ids

    def _check(self, item: GenerationInput) -> None:
        outputs, options = item.outputs, item.options
        scores_prompt = outputs is not None and outputs.prompt_from is not None
        if self.tokenizer.config.head != "tokens" and (item.max_new_tokens != 0 or scores_prompt or not outputs):
            raise RequestError(f"{self.model!r} has no head for tokens, so it cannot generate or score; it can embed")
        if outputs:
            _check_output_options(outputs, self.tokenizer)
        if item.grammar:
            self.tokenizer.require_text(f"`{item.grammar.field}`")
            if options.ignore_eos or options.requested_min_tokens:
                name = "`ignore_eos`" if options.ignore_eos else "`min_new_tokens` or `min_tokens`"
                raise RequestError(f"{name} cannot go with `{item.grammar.field}`, whose end must end the answer")
        if isinstance(item.prompt, EmbedsPrompt):
            why = f"`{item.prompt.field}` has no token ids, so it"
            if scores_prompt:
                raise RequestError(f"{why} cannot be scored (`logprob_start_len`)")
            if item.history:
                raise RequestError(f"{why} cannot continue a session (`session_params`)")

    def _add_choices(self, item: GenerationInput, batch: _Batch) -> None:
        options, first, budget = item.options, len(batch.choices), batch.logprob_budget
        patterns = StopPatterns(options.stop_patterns, batch.regex_budget, item.salt) if options.stop_regex else None
        ids, embeds = self._encode(item, batch.limit)
        new_tokens = batch.limit - len(ids) if item.max_new_tokens is None else item.max_new_tokens
        if item.clamps_new_tokens:
            new_tokens = min(new_tokens, batch.limit - len(ids))
        if outputs := item.outputs and _resolve_positions(item.outputs, len(ids)):
            if outputs.states == "classified":
                outputs = msgspec.structs.replace(outputs, states_from=self.tokenizer.config.classified_position(ids))
            if item.max_new_tokens is None:
                new_tokens = budget.affordable_new_tokens(outputs, len(ids), batch.size - first, new_tokens)
            budget.spend(outputs, len(ids), new_tokens, options.n)
        if options.requested_min_tokens > new_tokens:
            raise RequestError(f"`min_new_tokens` or `min_tokens` is above the limit of {new_tokens} new tokens")
        logits_params = None
        if new_tokens:
            default_min_tokens = 0 if item.grammar else min(new_tokens, self.defaults.min_tokens_for(len(ids)))
            logits_params = options.logits_processor_params(self.defaults, default_min_tokens, batch.bans)
        sequence_options: SequenceOptions | None = SequenceOptions(
            output_start=len(ids),
            logits_params=logits_params,
            grammar=item.grammar if new_tokens else None,
            outputs=outputs,
            embeds=embeds,
            salt=item.salt,
            media=item.media.pieces if item.media else [],
            adapter=item.adapter,
        )
        if sequence_options and (tenant := current_tenant.get()):
            sequence_options = _for_tenant(sequence_options, tenant)
        elif sequence_options == SequenceOptions(output_start=len(ids)):
            sequence_options = None  # plain sampling, which is the nodes' fast path
        sampling = options.sampling_params(new_tokens, self.defaults, self.tokenizer)
        if item.stop_ids and not options.ignore_eos:
            sampling = msgspec.structs.replace(sampling, stop_ids=sampling.stop_ids | item.stop_ids)
        stops = options.stops_or_default(self.defaults)
        for index in range(first, first + options.n):
            if index > first:
                sampling = msgspec.structs.replace(sampling, seed=(sampling.seed + _SEED_STRIDE) % 2**64)
            batch.choices.append(Choice(index, item, ids, sampling, sequence_options, self.tokenizer, patterns, stops))

    def _encode(self, item: GenerationInput, limit: int) -> tuple[list[int], bytes]:
        """The prompt's token ids, and the input embeddings that they stand for, if any."""
        new_tokens = 1 if item.max_new_tokens is None or item.clamps_new_tokens else item.max_new_tokens
        if isinstance(item.prompt, EmbedsPrompt):
            ids, embeds = item.prompt.decode(limit, self.tokenizer.config)
        else:
            options = item.tokenize_options
            if options and options.truncate_to == -1:
                options = replace(options, truncate_to=max(1, limit - new_tokens))
            ids, embeds = self.tokenize(item.prompt, item.media, options, limit, item.salt), b""
            ids[:0] = item.history
            is_only_text = not (isinstance(item.prompt, TokenIdsPrompt) or item.history or item.media)
            if not is_only_text or self.tokenizer.has_ids_beyond_the_model:  # a long prompt's check takes milliseconds
                check_token_ids(ids, "the prompt", self.tokenizer)
        if not ids:
            raise RequestError("the prompt is empty")
        if len(ids) + new_tokens > limit:
            what = "the model's context" if limit == self.tokenizer.context_length else "what a decode node can hold"
            cause = f"{len(ids)} prompt tokens and {new_tokens} new ones exceed {what}"
            raise PromptTooLong(cause, tokens=len(ids) + new_tokens, limit=limit)
        return ids, embeds


def _run_in(threads: ThreadPoolExecutor, work: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
    """The work gets the request's context, and with it the tenant."""
    return asyncio.get_running_loop().run_in_executor(threads, copy_context().run, work, *arguments)


def _for_tenant(options: SequenceOptions, tenant: Tenant) -> SequenceOptions:
    grammar = options.grammar and msgspec.structs.replace(options.grammar, salt=tenant.cache_scope)
    return msgspec.structs.replace(options, tenant=tenant.name, weight=tenant.weight, grammar=grammar)


def _check_output_options(outputs: OutputOptions, tokenizer: Tokenizer) -> None:
    """Validates a request's logprob options, as far as that is possible without its prompt."""
    if not 0 <= outputs.top <= (limit := min(MAX_TOP_LOGPROBS, tokenizer.vocab_size)):
        raise RequestError(f"{_TOP_LOGPROBS_FIELDS} must be from 0 to {limit}, not {outputs.top}")
    if len(outputs.ids) > MAX_CHOSEN_IDS:
        raise RequestError(f"`token_ids_logprob` has {len(outputs.ids)} ids; the limit is {MAX_CHOSEN_IDS}")
    check_token_ids(outputs.ids, "`token_ids_logprob`", tokenizer)


def _resolve_positions(outputs: OutputOptions, prompt_tokens: int) -> OutputOptions:
    """Validates the options' positions against the prompt, and resolves a `states_from` of -1 to its last token."""
    if outputs.prompt_from is not None and not 1 <= outputs.prompt_from <= prompt_tokens:
        raise RequestError(f"`logprob_start_len` is outside the prompt's {prompt_tokens} tokens")
    return msgspec.structs.replace(outputs, states_from=prompt_tokens - 1) if outputs.states_from == -1 else outputs
