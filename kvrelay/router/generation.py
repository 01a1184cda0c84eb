"""Runs one request's sequences, from the checks that they can fit to their last token."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.messages import Refused, Update
from kvrelay.router.choice import Ask, Choice
from kvrelay.router.dispatch import Dispatcher, News
from kvrelay.router.options import check_ids
from kvrelay.router.retries import Course
from kvrelay.router.text.tokenizer import Tokenizer

Delta = tuple[Choice, str]  # a choice, and the text that it has just gained


class Generation:
    def __init__(self, choices: list[Choice], dispatcher: Dispatcher) -> None:
        self.choices = choices
        self._dispatcher = dispatcher
        self._unfinished = len(choices)
        self._courses = [Course(choice.prompt, choice.sampling) for choice in choices]
        self._news: asyncio.Queue[tuple[Choice, News]] = asyncio.Queue()  # bounded by the tokens that were asked for

    def start(self) -> None:
        for choice in self.choices:
            if choice.sampling.max_new_tokens:
                self._dispatcher.submit(self._courses[choice.index], partial(self._note, choice))
            else:
                self._note(choice, Update(0, [], 0, "length"))

    def cancel(self) -> None:
        for course in self._courses:
            self._dispatcher.abort(course)

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> Delta:
        while self._unfinished:
            choice, news = await self._news.get()
            if choice.finish:
                continue  # tokens that were on their way when a stop string ended it
            if isinstance(news, Refused):
                raise RequestError(news.reason, news.status)
            text = choice.accept(news)
            if choice.finish:
                self._unfinished -= 1
                self._dispatcher.abort(self._courses[choice.index])  # only a stop string leaves anything to abort
            return choice, text
        raise StopAsyncIteration

    async def finish(self) -> None:
        async for _ in self:
            pass

    def _note(self, choice: Choice, news: News) -> None:
        self._news.put_nowait((choice, news))


@dataclass(frozen=True, slots=True)
class Service:
    """What the routes generate with."""

    model: str
    tokenizer: Tokenizer
    dispatcher: Dispatcher

    @contextmanager
    def generate(self, asks: list[Ask]) -> Iterator[Generation]:
        """Nothing starts unless every ask is valid, and nothing goes on after the block, however that ends."""
        generation = Generation([self._choice(index, ask) for index, ask in enumerate(asks)], self.dispatcher)
        try:
            generation.start()
            yield generation
        finally:
            generation.cancel()

    async def encode(self, prompts: list[str] | list[list[int]]) -> list[list[int]]:
        """On a thread, as a long text would stall every stream."""
        return await asyncio.to_thread(lambda: [self.tokenizer.encode(p) if isinstance(p, str) else p for p in prompts])

    def _choice(self, index: int, ask: Ask) -> Choice:
        ask.options.check(self.tokenizer)
        if not ask.prompt:
            raise RequestError("the prompt is empty")
        check_ids(ask.prompt, "the prompt", self.tokenizer)
        _room_after(ask, self.tokenizer.context_length, "the model's context length")
        room = _room_after(ask, self.dispatcher.pairing.max_tokens(), "what a decode node can hold")
        new_tokens = room if ask.max_new_tokens is None else ask.max_new_tokens
        return Choice(index, ask, ask.options.for_nodes(new_tokens, self.tokenizer), self.tokenizer)


def _room_after(ask: Ask, limit: int, what: str) -> int:
    wanted = 1 if ask.max_new_tokens is None else ask.max_new_tokens
    if len(ask.prompt) + wanted > limit:
        raise RequestError(f"{len(ask.prompt)} prompt tokens and {wanted} new ones exceed {what}, {limit} tokens")
    return limit - len(ask.prompt)
