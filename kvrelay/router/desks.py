"""Sends nodes what is not about one sequence (commands, sessions, aborts by id), and awaits their answers.

The nodes are all that routers and their workers have in common, so whatever those share goes through here.
"""

import asyncio
from collections.abc import Callable, Iterable
from itertools import count
from typing import TypeVar

from kvrelay.protocol.commands import Command, Deed, Done
from kvrelay.protocol.errands import Errand, Held, Recall, Shared
from kvrelay.protocol.events import Disconnected, Received
from kvrelay.router.routing.roster import NodeView, Roster

Answer = TypeVar("Answer", Shared, Held, Done)
Question = Callable[[int], Errand | Command]

ANSWER_SECONDS = 5.0
MAX_QUESTIONS = 32  # under way at once, as an answer may hold megabytes


class Desks:
    def __init__(self, roster: Roster, tokenizer: str, on_recall: Callable[[str | None], None]) -> None:
        self._roster, self._tokenizer, self._on_recall = roster, tokenizer, on_recall
        self._numbers, self._places = count(), asyncio.Semaphore(MAX_QUESTIONS)
        self._calls: dict[tuple[str, int], asyncio.Future[Shared | Held | Done | None]] = {}  # by node and number

    @property
    def nodes(self) -> list[NodeView]:
        """The decode nodes with our tokenizer. A lost one counts, unless its process is back with its sessions."""
        nodes = [node for node in self._roster.members if node.record.role == "decode"]
        back = {node.process for node in nodes if not node.lost}
        nodes = [node for node in nodes if not (node.lost and node.process in back)]
        return [node for node in nodes if node.record.fingerprint.tokenizer == self._tokenizer]

    def recall(self, rid: str | None) -> None:
        """Aborts a request, or with None all, here and in the other routers, to which the nodes pass it on."""
        self._on_recall(rid)
        for node in self.nodes:
            if not node.lost:
                self._roster.wire.send(node.name, Recall(rid))

    async def command(self, deed: Deed, seconds: float = ANSWER_SECONDS) -> dict[NodeView, Done]:
        """To the nodes of both roles."""
        nodes = [node for node in self._roster.members if node.listed or not node.lost]
        answers = await self.ask(nodes, lambda call: Command(call, deed), Done, seconds)
        return {node: answers.get(node) or Done(0, "it did not answer") for node in nodes}

    def call(self, node: NodeView, deed: Deed) -> asyncio.Future[Done | None]:
        """None if the connection breaks. The caller cancels it when it waits no longer."""
        key, call = (node.name, next(self._numbers)), asyncio.get_running_loop().create_future()
        if not node.lost:
            self._calls[key] = call
            call.add_done_callback(lambda _: self._calls.pop(key, None))
            self._roster.wire.send(node.name, Command(key[1], deed))
        return call

    async def ask(
        self, nodes: Iterable[NodeView], question: Question, kind: type[Answer], seconds: float = ANSWER_SECONDS
    ) -> dict[NodeView, Answer]:
        """Those that are lost, or do not answer in time, are left out. `question` is given the call's number."""
        async with self._places:
            known = self._roster.nodes
            answers = await self._ask(
                [node for node in nodes if not node.lost and node.name in known], question, seconds
            )
        return {node: answer for node, answer in answers.items() if isinstance(answer, kind)}

    async def _ask(self, nodes: list[NodeView], question: Question, seconds: float) -> dict[NodeView, object]:
        number, loop = next(self._numbers), asyncio.get_running_loop()
        calls = {node: loop.create_future() for node in nodes}
        try:
            for node, call in calls.items():
                self._calls[node.name, number] = call
                self._roster.wire.send(node.name, question(number))
            if calls:
                await asyncio.wait(calls.values(), timeout=seconds)
        finally:
            for node in calls:
                self._calls.pop((node.name, number), None)
        return {node: call.result() for node, call in calls.items() if call.done()}

    def handle(self, event: Received | Disconnected) -> None:
        if isinstance(event, Disconnected):
            for key in [key for key in self._calls if key[0] == event.peer]:
                self._answer(key, None)
        elif isinstance(message := event.message, Recall):
            self._on_recall(message.rid)
        elif isinstance(message, (Shared, Held, Done)):
            self._answer((event.sender, message.call), message)

    def _answer(self, key: tuple[str, int], answer: Shared | Held | Done | None) -> None:
        if (call := self._calls.pop(key, None)) and not call.done():
            call.set_result(answer)
