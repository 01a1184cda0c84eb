"""Turns what a request asks into sequences that can fit, with the cheap checks before the costly work."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from kvrelay import host
from kvrelay.protocol.errors import RequestError
from kvrelay.router.choice import Ask, Choice
from kvrelay.router.dispatch import Dispatcher
from kvrelay.router.generation import Generation
from kvrelay.router.options import check_ids
from kvrelay.router.text.tokenizer import Prompt, Tokenizer

_TINY_PROMPT = 2**9  # characters, which hold the event loop up for less than the rest of their request does
_LONG_PROMPT = 2**14  # characters, which take some milliseconds


class Service:
    """What the routes generate with."""

    def __init__(self, model: str, tokenizer: Tokenizer, dispatcher: Dispatcher) -> None:
        self.model, self._tokenizer, self._dispatcher = model, tokenizer, dispatcher
        # On the event loop a prompt would stall every stream, and on shared threads long ones would starve the short.
        threads = min(4, max(1, host.cores() // 2))
        self._for_short, self._for_long = ThreadPoolExecutor(threads), ThreadPoolExecutor(threads)

    async def prepare(self, asks: list[Ask], priority: int) -> Generation:
        """Prompts are tokenized one by one, so a batch takes turns with other requests and ends at a bad prompt."""
        for ask in asks:
            ask.options.check(self._tokenizer)
        nodes = self._dispatcher.pairing.decode_nodes()
        if len(asks) > (capacity := nodes.capacity):
            raise RequestError(f"the batch has {len(asks)} prompts; the decode nodes take {capacity} between them")
        limit = min(self._tokenizer.context_length, nodes.max_tokens)
        choices = [await self._choice(index, ask, limit) for index, ask in enumerate(asks)]
        return Generation(choices, priority, self._dispatcher)

    async def _choice(self, index: int, ask: Ask, limit: int) -> Choice:
        size, wanted = len(ask.prompt), 1 if ask.max_new_tokens is None else ask.max_new_tokens
        if index == 0 and size <= _TINY_PROMPT:
            ids = self._encode(ask.prompt, wanted, limit)
        else:
            threads = self._for_long if size > _LONG_PROMPT else self._for_short
            ids = await asyncio.get_running_loop().run_in_executor(threads, self._encode, ask.prompt, wanted, limit)
        new_tokens = limit - len(ids) if ask.max_new_tokens is None else wanted
        return Choice(index, ask, ids, ask.options.for_nodes(new_tokens, self._tokenizer), self._tokenizer)

    def _encode(self, prompt: Prompt, new_tokens: int, limit: int) -> list[int]:
        ids = self._tokenizer.encode(prompt, limit)
        if not ids:
            raise RequestError("the prompt is empty")
        context = self._tokenizer.context_length
        for most, what in ((context, "the model's context length"), (limit, "what a decode node can hold")):
            if len(ids) + new_tokens > most:
                raise RequestError(f"{len(ids)} prompt tokens and {new_tokens} new ones exceed {what}, {most} tokens")
        check_ids(ids, "the prompt", self._tokenizer)
        return ids
