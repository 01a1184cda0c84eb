"""Turns what a request asks into sequences that can fit, with the cheap checks before the costly work."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import msgspec

from kvrelay import host
from kvrelay.protocol.errors import PromptTooLong, RequestError
from kvrelay.protocol.extras import Extras, Grammar
from kvrelay.router.media.loading import Loader
from kvrelay.router.requests.allowance import Allowance, check_wanted, placed
from kvrelay.router.requests.choice import Ask, Choice
from kvrelay.router.requests.defaults import Defaults, read_defaults
from kvrelay.router.requests.generation import Generation
from kvrelay.router.requests.options import Options, check_ids
from kvrelay.router.routing.dispatch import Dispatcher
from kvrelay.router.text.embeds import Embeds
from kvrelay.router.text.patterns import Patterns, TimeBudget
from kvrelay.router.text.tokenizer import Tokenizer
from kvrelay.settings import RouterSettings

T = TypeVar("T")

MAX_SEQUENCES = 4096  # in one request: its prompts times `n`

_TINY_PROMPT = 2**9  # characters; tokenizing so few on the event loop costs less than the rest of the request
_LONG_PROMPT = 2**14  # characters; tokenizing so many takes milliseconds
_SEED_STRIDE = 0x9E3779B97F4A7C15  # between a prompt's choices, so that requests with adjacent seeds share none


@dataclass(slots=True)
class _Batch:
    """The state that the prompts of one request share while they are processed."""

    size: int  # prompts times `n`
    limit: int  # the most tokens in a sequence, prompt and output together
    allowance: Allowance
    pattern_time: TimeBudget = field(default_factory=TimeBudget)
    choices: list[Choice] = field(default_factory=list)


class Service:
    """Validates and tokenizes a request's inputs. Every route that generates or embeds goes through `prepare`."""

    def __init__(self, model: str, tokenizer: Tokenizer, dispatcher: Dispatcher, settings: RouterSettings) -> None:
        self.model, self.tokenizer, self.dispatcher, self.settings = model, tokenizer, dispatcher, settings
        self.defaults = read_defaults(tokenizer) if settings.sampling_defaults == "model" else Defaults()
        self.media = Loader(tokenizer, settings.media_hosts)
        # Tokenizing on the event loop would stall every stream, and in one pool long prompts would starve short ones.
        threads = min(4, max(1, host.cores() // 2))
        self._short_prompt_pool, self._long_prompt_pool = ThreadPoolExecutor(threads), ThreadPoolExecutor(threads)

    async def prepare(self, inputs: list[Ask], priority: int) -> Generation:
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
        batch = _Batch(size, limit, Allowance(self.tokenizer.config.hidden_size))
        if with_media := [(item.media, item.salt) for item in inputs if item.media]:
            await self.media.load(with_media)
        for item in inputs:
            characters, is_slow = len(item.prompt), item.options.stop_regex or item.context or item.media
            if not batch.choices and characters <= _TINY_PROMPT and not is_slow:
                self._add_choices(item, batch)
            else:
                await self.off_loop(characters, self._add_choices, item, batch)
        return Generation(batch.choices, priority, self.dispatcher)

    async def grammar_of(self, options: Options) -> Grammar | None:
        markers = self.tokenizer.template.markers
        if not options.constraint():
            return None
        return await self.off_loop(options.constraint_size(), options.grammar, markers)

    async def off_loop(self, characters: int, work: Callable[..., T], *arguments: object) -> T:
        """Runs CPU-bound work on a text of `characters` in the thread pool for texts of that size."""
        threads = self._long_prompt_pool if characters > _LONG_PROMPT else self._short_prompt_pool
        return await asyncio.get_running_loop().run_in_executor(threads, work, *arguments)

    def _check(self, item: Ask) -> None:
        wanted, options = item.wanted, item.options
        scores_prompt = wanted is not None and wanted.prompt_from is not None
        if self.tokenizer.config.head != "tokens" and (item.max_new_tokens != 0 or scores_prompt or not wanted):
            raise RequestError(f"{self.model!r} has no head for tokens, so it cannot generate or score; it can embed")
        if wanted:
            check_wanted(wanted, self.tokenizer)
        if item.grammar:
            self.tokenizer.require_text(f"`{item.grammar.field}`")
            if options.ignore_eos or options.fewest_tokens:
                name = "`ignore_eos`" if options.ignore_eos else "`min_new_tokens` or `min_tokens`"
                raise RequestError(f"{name} cannot go with `{item.grammar.field}`, whose end must end the answer")
        if isinstance(item.prompt, Embeds) and (scores_prompt or item.context):
            why = (
                "cannot be scored (`logprob_start_len`)"
                if scores_prompt
                else "cannot continue a session (`session_params`)"
            )
            raise RequestError(f"`{item.prompt.field}` has no token ids, so it {why}")

    def _add_choices(self, item: Ask, batch: _Batch) -> None:
        options, first = item.options, len(batch.choices)
        patterns = Patterns(options.stop_patterns, batch.pattern_time) if options.stop_regex else None
        ids, embeds = self._encode(item, batch.limit)
        new_tokens = batch.limit - len(ids) if item.max_new_tokens is None else item.max_new_tokens
        if wanted := item.wanted and placed(item.wanted, len(ids)):
            if wanted.states == "classified":
                wanted = msgspec.structs.replace(wanted, states_from=self.tokenizer.config.classified_position(ids))
            if item.max_new_tokens is None:
                new_tokens = batch.allowance.most_new_tokens(wanted, len(ids), batch.size - first, new_tokens)
            batch.allowance.spend(wanted, len(ids), new_tokens, options.n)
        if options.fewest_tokens > new_tokens:
            raise RequestError(f"`min_new_tokens` or `min_tokens` is above the limit of {new_tokens} new tokens")
        default_min_tokens = 0 if item.grammar else min(new_tokens, self.defaults.fewest_tokens(len(ids)))
        shaping, grammar = (
            (options.shaping(self.defaults, default_min_tokens), item.grammar) if new_tokens else (None, None)
        )
        asked = shaping, grammar, wanted, embeds, item.salt, item.media.pieces if item.media else [], item.adapter
        extras = Extras(len(ids), *asked) if any(asked) else None
        sampling = options.sampling(new_tokens, self.defaults, self.tokenizer)
        stops = options.stops_or_default(self.defaults)
        for index in range(first, first + options.n):
            if index > first:
                sampling = msgspec.structs.replace(sampling, seed=(sampling.seed + _SEED_STRIDE) % 2**64)
            batch.choices.append(Choice(index, item, ids, sampling, extras, self.tokenizer, patterns, stops))

    def _encode(self, item: Ask, limit: int) -> tuple[list[int], bytes]:
        """The prompt's token ids, and the input embeddings that they stand for, if any."""
        if isinstance(item.prompt, Embeds):
            ids, embeds = item.prompt.decode(limit, self.tokenizer.config)
        else:
            encode = partial(item.media.encode, self.tokenizer) if item.media else self.tokenizer.encode
            ids, embeds = item.context + encode(item.prompt, limit), b""
            check_ids(ids, "the prompt", self.tokenizer)
        if not ids:
            raise RequestError("the prompt is empty")
        context, new_tokens = self.tokenizer.context_length, 1 if item.max_new_tokens is None else item.max_new_tokens
        for bound, what in ((context, "the model's context length"), (limit, "what a decode node can hold")):
            if len(ids) + new_tokens > bound:
                raise PromptTooLong(f"{len(ids)} prompt tokens and {new_tokens} new ones exceed {what}, {bound} tokens")
        return ids, embeds
