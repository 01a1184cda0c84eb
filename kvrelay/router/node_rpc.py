"""RPCs from a router to the nodes: admin commands, session operations, and aborts by request id.

Routers and their workers have nothing in common but the nodes, so any state that they share goes through here.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from itertools import count
from typing import TypeVar

from kvrelay.protocol.commands import Command, CommandResult, RankCommand
from kvrelay.protocol.events import Disconnected, Received
from kvrelay.protocol.rpc import AbortByRid, ReplicaList, RpcMessage, SyncSessionReply
from kvrelay.router.membership import ReadMembers, SessionMembership
from kvrelay.router.routing.roster import NodeRegistry, NodeView

_Response = TypeVar("_Response", SyncSessionReply, ReplicaList, CommandResult)
RpcBuilder = Callable[[int], RpcMessage | Command]

RPC_TIMEOUT_SECONDS = 5.0
MAX_CONCURRENT_RPCS = 32  # A response may hold megabytes.


class NodeRpcClient:
    def __init__(
        self,
        registry: NodeRegistry,
        tokenizer: str,
        on_abort: Callable[[str | None], None],
        read_members: ReadMembers | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.membership, self.clock = SessionMembership(registry, tokenizer, read_members, clock), clock
        self._registry, self._tokenizer, self._on_abort = registry, tokenizer, on_abort
        self._call_ids, self._concurrency = count(), asyncio.Semaphore(MAX_CONCURRENT_RPCS)
        self._calls: dict[
            tuple[str, int], asyncio.Future[SyncSessionReply | ReplicaList | CommandResult | None]
        ] = {}  # by node and call id

    @property
    def decode_nodes(self) -> list[NodeView]:
        """The decode nodes with our tokenizer. A lost node counts, unless its process is back with its sessions."""
        nodes = [node for node in self._registry.members if node.record.role == "decode"]
        back = {node.process for node in nodes if not node.lost}
        nodes = [node for node in nodes if not (node.lost and node.process in back)]
        return [node for node in nodes if node.record.fingerprint.tokenizer == self._tokenizer]

    def abort_everywhere(self, rid: str | None) -> None:
        """Aborts a request (with None, all requests) here and in the other routers, to which the nodes forward it."""
        self._on_abort(rid)
        for node in self.decode_nodes:
            self.notify(node, AbortByRid(rid))

    def notify(self, node: NodeView, rpc: RpcMessage) -> None:
        """Sends an RPC that has no response."""
        if self._is_reachable(node):
            self._registry.wire.send(node.name, rpc)

    async def broadcast_command(
        self, rank_command: RankCommand, seconds: float = RPC_TIMEOUT_SECONDS
    ) -> dict[NodeView, CommandResult]:
        """Runs a command on the nodes of both roles. A node that does not answer gets a result with an error."""
        nodes = [node for node in self._registry.members if node.listed or not node.lost]
        answers = await self.ask(nodes, lambda call: Command(call, rank_command), CommandResult, seconds)
        return {node: answers.get(node) or CommandResult(0, "it did not answer") for node in nodes}

    def start_command(self, node: NodeView, rank_command: RankCommand) -> asyncio.Future[CommandResult | None]:
        """Sends one node a command. The result is None if the connection breaks; cancel the future to stop waiting."""
        key, call = (node.name, next(self._call_ids)), asyncio.get_running_loop().create_future()
        if not node.lost:
            self._calls[key] = call
            call.add_done_callback(lambda _: self._calls.pop(key, None))
            self._registry.wire.send(node.name, Command(key[1], rank_command))
        return call

    async def ask(
        self,
        nodes: Iterable[NodeView],
        question: RpcBuilder,
        kind: type[_Response],
        seconds: float = RPC_TIMEOUT_SECONDS,
    ) -> dict[NodeView, _Response]:
        """Sends each node an RPC, which is built from the call id. Lost nodes and late responses are left out."""
        return await self.ask_each(dict.fromkeys(nodes, question), kind, seconds)

    async def ask_each(
        self, questions: Mapping[NodeView, RpcBuilder], kind: type[_Response], seconds: float = RPC_TIMEOUT_SECONDS
    ) -> dict[NodeView, _Response]:
        """Like `ask`, with a different RPC for each node."""
        async with self._concurrency:
            answers = await self._ask(questions, seconds)
        return {node: answer for node, answer in answers.items() if isinstance(answer, kind)}

    def _is_reachable(self, node: NodeView) -> bool:
        return not node.lost and self._registry.nodes.get(node.name) is node

    async def _ask(self, questions: Mapping[NodeView, RpcBuilder], seconds: float) -> dict[NodeView, object]:
        call_id, loop = next(self._call_ids), asyncio.get_running_loop()
        calls = {node: loop.create_future() for node in questions if self._is_reachable(node)}
        try:
            for node, call in calls.items():
                self._calls[node.name, call_id] = call
                self._registry.wire.send(node.name, questions[node](call_id))
            if calls:
                await asyncio.wait(calls.values(), timeout=seconds)
        finally:
            for node in calls:
                self._calls.pop((node.name, call_id), None)
        return {node: call.result() for node, call in calls.items() if call.done()}

    def handle(self, event: Received | Disconnected) -> None:
        if isinstance(event, Disconnected):
            for key in [key for key in self._calls if key[0] == event.peer]:
                self._resolve(key, None)
        elif isinstance(message := event.message, AbortByRid):
            self._on_abort(message.rid)
        elif isinstance(message, (SyncSessionReply, ReplicaList, CommandResult)):
            self._resolve((event.sender, message.call), message)

    def _resolve(self, key: tuple[str, int], answer: SyncSessionReply | ReplicaList | CommandResult | None) -> None:
        if (call := self._calls.pop(key, None)) and not call.done():
            call.set_result(answer)
