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

_TINY_PROMPT = 2**9  # characters, which hold the event loop up for less than the rest of their request does
_LONG_PROMPT = 2**14  # characters, which take some milliseconds
_SEED_STRIDE = 0x9E3779B97F4A7C15  # so that the choices of neighbouring seeds differ


@dataclass(slots=True)
class _Batch:
    """What one request's prompts share."""

    size: int  # in choices
    limit: int  # of a sequence's tokens
    allowance: Allowance
    pattern_time: TimeBudget = field(default_factory=TimeBudget)
    choices: list[Choice] = field(default_factory=list)


class Service:
    """What the routes generate with."""

    def __init__(self, model: str, tokenizer: Tokenizer, dispatcher: Dispatcher, settings: RouterSettings) -> None:
        self.model, self.tokenizer, self.dispatcher, self.settings = model, tokenizer, dispatcher, settings
        self.defaults = read_defaults(tokenizer) if settings.sampling_defaults == "model" else Defaults()
        self.media = Loader(tokenizer, settings.media_hosts)
        # On the event loop a prompt would stall every stream, and on shared threads long ones would starve the short.
        threads = min(4, max(1, host.cores() // 2))
        self._for_short, self._for_long = ThreadPoolExecutor(threads), ThreadPoolExecutor(threads)

    async def prepare(self, asks: list[Ask], priority: int) -> Generation:
        """Prompts are tokenized one by one, so a batch takes turns with other requests and ends at a bad prompt."""
        n = asks[0].options.n
        for index, ask in enumerate(asks):
            if not index or ask.options is not asks[index - 1].options:
                ask.options.check(self.tokenizer)
            if ask.options.n != n:
                raise RequestError("all prompts of a batch need the same `n`")
            self._check(ask)
        if (size := len(asks) * n) > MAX_SEQUENCES:
            raise RequestError(f"{len(asks)} prompts times `n` make {size} choices; the limit is {MAX_SEQUENCES}")
        nodes = self.dispatcher.pairing.decode_nodes()
        if size > nodes.capacity:
            what = f"{size} prompts" if n == 1 else f"{size} choices, with `n`"
            raise RequestError(f"the batch has {what}; the decode nodes take {nodes.capacity} between them")
        limit = min(self.tokenizer.context_length, nodes.max_tokens)
        batch = _Batch(size, limit, Allowance(self.tokenizer.config.hidden_size))
        if with_media := [(ask.media, ask.salt) for ask in asks if ask.media]:
            await self.media.load(with_media)
        for ask in asks:
            characters, is_slow = len(ask.prompt), ask.options.stop_regex or ask.context or ask.media
            if not batch.choices and characters <= _TINY_PROMPT and not is_slow:
                self._add(ask, batch)
            else:
                await self.off_loop(characters, self._add, ask, batch)
        return Generation(batch.choices, priority, self.dispatcher)

    async def grammar_of(self, options: Options) -> Grammar | None:
        markers = self.tokenizer.template.markers
        if not options.constraint():
            return None
        return await self.off_loop(options.constraint_size(), options.grammar, markers)

    async def off_loop(self, characters: int, work: Callable[..., T], *arguments: object) -> T:
        """Does work on a text of this size."""
        threads = self._for_long if characters > _LONG_PROMPT else self._for_short
        return await asyncio.get_running_loop().run_in_executor(threads, work, *arguments)

    def _check(self, ask: Ask) -> None:
        wanted, options = ask.wanted, ask.options
        scores = wanted is not None and wanted.prompt_from is not None
        if self.tokenizer.config.head != "tokens" and (ask.max_new_tokens != 0 or scores or not wanted):
            raise RequestError(f"{self.model!r} has no head for tokens, so it cannot generate or score; it can embed")
        if wanted:
            check_wanted(wanted, self.tokenizer)
        if ask.grammar:
            self.tokenizer.require_text(f"`{ask.grammar.field}`")
            if options.ignore_eos or options.fewest_tokens:
                name = "`ignore_eos`" if options.ignore_eos else "`min_new_tokens` or `min_tokens`"
                raise RequestError(f"{name} cannot go with `{ask.grammar.field}`, whose end must end the answer")
        if isinstance(ask.prompt, Embeds) and (scores or ask.context):
            why = "cannot be scored (`logprob_start_len`)" if scores else "cannot continue a session (`session_params`)"
            raise RequestError(f"`{ask.prompt.field}` has no token ids, so it {why}")

    def _add(self, ask: Ask, batch: _Batch) -> None:
        options, first = ask.options, len(batch.choices)
        patterns = Patterns(options.stop_patterns, batch.pattern_time) if options.stop_regex else None
        ids, embeds = self._encode(ask, batch.limit)
        new_tokens = batch.limit - len(ids) if ask.max_new_tokens is None else ask.max_new_tokens
        if wanted := ask.wanted and placed(ask.wanted, len(ids)):
            if wanted.states == "classified":
                wanted = msgspec.structs.replace(wanted, states_from=self.tokenizer.config.classified_position(ids))
            if ask.max_new_tokens is None:
                new_tokens = batch.allowance.most_new_tokens(wanted, len(ids), batch.size - first, new_tokens)
            batch.allowance.spend(wanted, len(ids), new_tokens, options.n)
        if options.fewest_tokens > new_tokens:
            raise RequestError(f"`min_new_tokens` or `min_tokens` is above the limit of {new_tokens} new tokens")
        fewest = 0 if ask.grammar else min(new_tokens, self.defaults.fewest_tokens(len(ids)))
        shaping, grammar = (options.shaping(self.defaults, fewest), ask.grammar) if new_tokens else (None, None)
        asked = shaping, grammar, wanted, embeds, ask.salt, ask.media.pieces if ask.media else [], ask.adapter
        extras = Extras(len(ids), *asked) if any(asked) else None
        sampling = options.sampling(new_tokens, self.defaults, self.tokenizer)
        stops = options.stops_or_default(self.defaults)
        for index in range(first, first + options.n):
            if index > first:
                sampling = msgspec.structs.replace(sampling, seed=(sampling.seed + _SEED_STRIDE) % 2**64)
            batch.choices.append(Choice(index, ask, ids, sampling, extras, self.tokenizer, patterns, stops))

    def _encode(self, ask: Ask, limit: int) -> tuple[list[int], bytes]:
        """The prompt's ids, and any embeddings that they stand for."""
        if isinstance(ask.prompt, Embeds):
            ids, embeds = ask.prompt.decode(limit, self.tokenizer.config)
        else:
            encode = partial(ask.media.encode, self.tokenizer) if ask.media else self.tokenizer.encode
            ids, embeds = ask.context + encode(ask.prompt, limit), b""
            check_ids(ids, "the prompt", self.tokenizer)
        if not ids:
            raise RequestError("the prompt is empty")
        context, new_tokens = self.tokenizer.context_length, 1 if ask.max_new_tokens is None else ask.max_new_tokens
        for most, what in ((context, "the model's context length"), (limit, "what a decode node can hold")):
            if len(ids) + new_tokens > most:
                raise PromptTooLong(f"{len(ids)} prompt tokens and {new_tokens} new ones exceed {what}, {most} tokens")
        return ids, embeds
