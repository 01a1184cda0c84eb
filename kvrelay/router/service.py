"""Turns what a request asks into sequences that can fit, with the cheap checks before the costly work."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import msgspec

from kvrelay import host
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.extras import Extras
from kvrelay.router.choice import Ask, Choice
from kvrelay.router.dispatch import Dispatcher
from kvrelay.router.generation import Generation
from kvrelay.router.options import check_ids
from kvrelay.router.text.tokenizer import Tokenizer
from kvrelay.settings import RouterSettings

_TINY_PROMPT = 2**9  # characters, which hold the event loop up for less than the rest of their request does
_LONG_PROMPT = 2**14  # characters, which take some milliseconds


class Service:
    """What the routes generate with."""

    def __init__(self, model: str, tokenizer: Tokenizer, dispatcher: Dispatcher, settings: RouterSettings) -> None:
        self.model, self.tokenizer, self.dispatcher, self.settings = model, tokenizer, dispatcher, settings
        # On the event loop a prompt would stall every stream, and on shared threads long ones would starve the short.
        threads = min(4, max(1, host.cores() // 2))
        self._for_short, self._for_long = ThreadPoolExecutor(threads), ThreadPoolExecutor(threads)

    async def prepare(self, asks: list[Ask], priority: int) -> Generation:
        """Prompts are tokenized one by one, so a batch takes turns with other requests and ends at a bad prompt."""
        for ask in asks:
            ask.options.check(self.tokenizer)
        nodes = self.dispatcher.pairing.decode_nodes()
        if len(asks) > (capacity := nodes.capacity):
            raise RequestError(f"the batch has {len(asks)} prompts; the decode nodes take {capacity} between them")
        limit = min(self.tokenizer.context_length, nodes.max_tokens)
        choices: list[Choice] = []
        for ask in asks:
            choices += await self._choices(len(choices), ask, limit)
        return Generation(choices, priority, self.dispatcher)

    async def _choices(self, index: int, ask: Ask, limit: int) -> list[Choice]:
        size, wanted = len(ask.prompt), 1 if ask.max_new_tokens is None else ask.max_new_tokens
        if index == 0 and size <= _TINY_PROMPT:
            ids = self._encode(ask, wanted, limit)
        else:
            threads = self._for_long if size > _LONG_PROMPT else self._for_short
            ids = await asyncio.get_running_loop().run_in_executor(threads, self._encode, ask, wanted, limit)
        new_tokens = limit - len(ids) if ask.max_new_tokens is None else wanted
        sampling, report = ask.options.for_nodes(new_tokens, self.tokenizer), ask.wanted
        if report and report.states_from == -1:
            report = msgspec.structs.replace(report, states_from=len(ids) - 1)
        extras = Extras(len(ids), None, ask.grammar, report) if ask.grammar or report else None
        seeds = ((sampling.seed + sample * 0x9E3779B97F4A7C15) % 2**64 for sample in range(1, ask.options.n))
        samplings = [sampling, *(msgspec.structs.replace(sampling, seed=seed) for seed in seeds)]
        return [Choice(at, ask, ids, each, extras, self.tokenizer) for at, each in enumerate(samplings, index)]

    def _encode(self, ask: Ask, new_tokens: int, limit: int) -> list[int]:
        ids = ask.context + self.tokenizer.encode(ask.prompt, limit)
        if not ids:
            raise RequestError("the prompt is empty")
        context = self.tokenizer.context_length
        for most, what in ((context, "the model's context length"), (limit, "what a decode node can hold")):
            if len(ids) + new_tokens > most:
                raise RequestError(f"{len(ids)} prompt tokens and {new_tokens} new ones exceed {what}, {most} tokens")
        check_ids(ids, "the prompt", self.tokenizer)
        return ids
