"""Stored responses as a router sees them: their ids, and their two replicas on the decode nodes.

A response is written once, with its whole conversation, and never changes. So a replica is either whole or missing,
replicas need no merging, and the loss of an earlier response does not affect a later one.
"""

import asyncio
import logging
import re
import secrets
from dataclasses import dataclass
from functools import lru_cache, partial
from hashlib import blake2b
from http import HTTPStatus
from itertools import islice

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.stored_responses import (
    MAX_PARTS,
    MAX_RESPONSE_BYTES,
    GetResponse,
    PutResponses,
    ResponseReply,
    ResponseWrite,
)
from kvrelay.router.generation.session_replicas import REPLICATION_FACTOR, preferred_order
from kvrelay.router.http.bodies import PIECE_BYTES, Reserve
from kvrelay.router.links import NodeRpcClient, RpcBuilder
from kvrelay.router.routing.roster import NodeView
from kvrelay.router.tenants.tenant import current_tenant_name, scoped

log = logging.getLogger(__name__)

# A stored response's parts are JSON: its result, its settings, and then each item of its input.
RESULT_ONLY, WITHOUT_INPUT, WHOLE = 1, 2, MAX_PARTS

WRITE_SECONDS = 2.0  # for which a node that does not answer may delay the end of a response

_BATCH_BYTES = 2**20  # a batch of writes is closed at this size

_RESPONSE_ID = re.compile(r"resp_[0-9a-f]{40}")
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{40})_\d{1,6}", re.ASCII)


@lru_cache(1024)
def id_prefix(model: str) -> str:
    """How the ids of a named model's responses begin."""
    return f"resp_{blake2b(model.encode(), digest_size=4).hexdigest()}"


def is_response_id(name: str) -> bool:
    return bool(_RESPONSE_ID.fullmatch(name))


def item_id(prefix: str, response_id: str, index: int) -> str:
    """The id of an output item says where the item is stored."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def response_of(item: str) -> str:
    """The id of the response that has the item with this id, or "" if the item's id is not ours."""
    found = _ITEM_ID.fullmatch(item)
    return f"resp_{found[1]}" if found else ""


def response_json(result: bytes, settings: bytes, is_stored: bool) -> bytes:
    """Joins two JSON objects into the response that a client sees."""
    return b'%b,"store":%b,%b' % (result[:-1], b"true" if is_stored else b"false", settings[1:])


class NotStored(RequestError):
    def __init__(self, what: str) -> None:
        causes = "it was not stored, has not ended, has been deleted, has expired, or was lost with its nodes"
        super().__init__(f"{what} is not found: {causes}", HTTPStatus.NOT_FOUND)


@dataclass(slots=True)
class _WriteBatch:
    """The writes for one node that came up in one iteration of the event loop, and go in one message."""

    is_stored: asyncio.Task[bool]
    writes: list[ResponseWrite]
    size: int = 0


class ResponseReplicas:
    """Writes, reads and deletes stored responses. It keeps nothing itself, so every router and worker sees the same."""

    def __init__(self, node_rpc: NodeRpcClient, seconds: float, api_key: str | None, prefix: str = "") -> None:
        """`seconds` is how long a response is kept, `api_key` is the router's, and `prefix` is a named model's."""
        self._node_rpc, self.seconds, self._prefix = node_rpc, seconds, prefix
        self._scope = blake2b((api_key or "").strip().encode(errors="surrogateescape")).digest()
        self._open_batches: dict[NodeView, _WriteBatch] = {}
        self._is_failing = False

    def new_id(self) -> str:
        """Whoever has the id and the key can read the conversation, so no text that a client sends goes into it."""
        return self._prefix + f"resp_{secrets.token_hex(20)}"[len(self._prefix) :]

    def scoped_id(self, response_id: str) -> str:
        """The id within the cluster. Another tenant, or a router with another API key, derives another one."""
        return blake2b(scoped(response_id).encode(), key=self._scope, digest_size=32).hexdigest()

    def cancel(self, response_id: str) -> None:
        """Aborts a response that is in progress, on whichever router runs it."""
        self._node_rpc.abort_everywhere(scoped(self.scoped_id(response_id)))

    async def write(self, response_id: str, parts: list[bytes]) -> bool:
        """Returns whether a node has stored the response. The first of a run of failures is logged."""
        if (size := sum(map(len, parts))) > MAX_RESPONSE_BYTES:
            return False
        write = ResponseWrite(self.scoped_id(response_id), self.seconds, parts, current_tenant_name())
        nodes, is_stored = self._preferred_nodes(response_id, 2 * REPLICATION_FACTOR), False
        while nodes and not is_stored:
            group, nodes = nodes[:REPLICATION_FACTOR], nodes[REPLICATION_FACTOR:]
            ended, _ = await asyncio.wait([self._add_to_batch(node, write, size) for node in group])
            is_stored = any(each.result() for each in ended)
        if not (is_stored or self._is_failing):
            log.warning("responses are not being stored: no decode node that can store them answers")
        self._is_failing = not is_stored
        return is_stored

    async def read(self, response_id: str, count: int, what: str, reserve: Reserve) -> list[bytes]:
        """A response's first `count` parts. `what` names it in an error.

        `reserve` gets their size, and may raise. Large parts are fetched only after that, and from only one node.
        """
        found, holders = await self._find(response_id, count, what)
        if not holders:
            raise NotStored(what)
        reserve(found.size)
        if found.parts:
            return found.parts
        get = partial(GetResponse, id=self.scoped_id(response_id), count=count, max_bytes=found.size)
        is_unanswered = False
        for holder in holders:
            answer = (await self._node_rpc.ask([holder], get, ResponseReply)).get(holder)
            if answer and answer.parts:
                return answer.parts
            is_unanswered |= answer is None
        raise _no_answer(f"whether {what} is stored") if is_unanswered else NotStored(what)

    async def delete(self, response_id: str, what: str) -> None:
        """Tells every node, so that any of them can outvote a holder that was out of the directory and comes back.

        Deleting again repeats that, for a client that has been told that a node did not answer.
        """
        found, _ = await self._find(response_id, RESULT_ONLY, what)
        nodes, deletion = self._all_nodes(), self._deletion(response_id, found)
        if len(await self._node_rpc.ask(nodes, deletion, ResponseReply)) < len(nodes):
            raise _no_answer(f"whether every copy of {what} has been deleted")
        if found.is_deleted:
            raise NotStored(what)

    def _add_to_batch(self, node: NodeView, write: ResponseWrite, size: int) -> asyncio.Task[bool]:
        """A message costs a busy router several times what one more write in it does."""
        batch = self._open_batches.get(node)
        if batch is None or batch.size >= _BATCH_BYTES:
            writes: list[ResponseWrite] = []
            batch = self._open_batches[node] = _WriteBatch(asyncio.create_task(self._send_batch(node, writes)), writes)
        batch.writes.append(write)
        batch.size += size
        return batch.is_stored

    async def _send_batch(self, node: NodeView, writes: list[ResponseWrite]) -> bool:
        self._open_batches.pop(node, None)
        return await self._node_rpc.is_acknowledged(node, partial(PutResponses, writes=writes), WRITE_SECONDS)

    async def _find(self, response_id: str, count: int, what: str) -> tuple[ResponseReply, list[NodeView]]:
        """The response and the nodes that hold it, or its deletion and no nodes. Only small parts come with it.

        Asks the nodes that would get the response now, and the others if those know nothing of it.
        """
        if not is_response_id(response_id):
            raise NotStored(what)
        get = partial(GetResponse, id=self.scoped_id(response_id), count=count, max_bytes=PIECE_BYTES)
        preferred = self._preferred_nodes(response_id, REPLICATION_FACTOR)
        answers = await self._node_rpc.ask(preferred, get, ResponseReply)
        if not any(answer.is_stored or answer.is_deleted for answer in answers.values()):
            others = [node for node in self._all_nodes() if node not in preferred]
            answers |= await self._node_rpc.ask(others, get, ResponseReply)
        holders = [node for node, answer in answers.items() if answer.is_stored]
        if deleted := next((answer for answer in answers.values() if answer.is_deleted), None):
            await self._node_rpc.ask(holders, self._deletion(response_id, deleted), ResponseReply)
            return deleted, []
        if holders:
            return answers[holders[0]], holders
        known = self._node_rpc.decode_nodes
        if not known or any(not node.report or (_can_store(node) and node not in answers) for node in known):
            raise _no_answer(f"whether {what} is stored")
        raise NotStored(what)

    def _preferred_nodes(self, response_id: str, count: int) -> list[NodeView]:
        """The nodes that a response is written to: healthy ones, picked by rendezvous hashing as for a session."""
        nodes = preferred_order(response_id, self._node_rpc.serving_decode_nodes)
        return [*islice((node for node in nodes if _can_store(node) and not (node.lost or node.is_late)), count)]

    def _all_nodes(self) -> list[NodeView]:
        return [*filter(_can_store, self._node_rpc.decode_nodes)]

    def _deletion(self, response_id: str, found: ResponseReply) -> RpcBuilder:
        write = ResponseWrite(self.scoped_id(response_id), found.seconds, [], current_tenant_name())
        return partial(PutResponses, writes=[write])


def _can_store(node: NodeView) -> bool:
    return bool(node.report and node.report.stores_responses)


def _no_answer(question: str) -> RequestError:
    return RequestError(f"it is not known {question}: a decode node does not answer", HTTPStatus.SERVICE_UNAVAILABLE)
