"""Stored responses as a router sees them: their ids, and their two replicas on the decode nodes.

A response is written once, with its whole conversation, and never changes. So a replica is either whole or missing,
replicas need no merging, and the loss of an earlier response does not affect a later one.
"""

import hmac
import logging
import re
import secrets
from functools import partial
from http import HTTPStatus

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.stored_responses import MAX_PARTS, MAX_RESPONSE_BYTES, GetResponse, PutResponse, ResponseReply
from kvrelay.router.generation.session_replicas import REPLICATION_FACTOR, rendezvous_hash
from kvrelay.router.links import NodeRpcClient, RpcBuilder
from kvrelay.router.routing.roster import NodeView

log = logging.getLogger(__name__)

# A stored response's parts are JSON: its result, its settings, and then each item of its input.
RESULT_ONLY, WITHOUT_INPUT, WHOLE = 1, 2, MAX_PARTS

WRITE_SECONDS = 2.0  # for which a node that does not answer may delay the end of a response

_RESPONSE_ID = re.compile(r"resp_[0-9a-f]{40}")
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{40})_\d{1,6}", re.ASCII)


def new_response_id() -> str:
    """Whoever has the id and the API key can read the conversation, so nothing that a client sends goes into it."""
    return f"resp_{secrets.token_hex(20)}"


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


class ResponseReplicas:
    """Writes, reads and deletes stored responses. It keeps nothing itself, so every router and worker sees the same."""

    def __init__(self, node_rpc: NodeRpcClient, seconds: float, api_key: str | None) -> None:
        """`seconds` is how long a response is kept, and `api_key` is the router's."""
        self._node_rpc, self.seconds = node_rpc, seconds
        self._api_key = (api_key or "").strip().encode(errors="surrogateescape")
        self._is_failing = False

    def scoped_id(self, response_id: str) -> str:
        """The id within the cluster. A router with another API key derives another, and so finds nothing."""
        return hmac.new(self._api_key, response_id.encode(), "sha256").hexdigest()

    async def write(self, response_id: str, parts: list[bytes]) -> bool:
        """Returns whether a node has stored the response. The first of a run of failures is logged."""
        if sum(map(len, parts)) > MAX_RESPONSE_BYTES:
            return False
        put = partial(PutResponse, id=self.scoped_id(response_id), seconds=self.seconds, parts=parts)
        nodes = self._nodes(response_id)
        is_stored = False
        for group in (nodes[:REPLICATION_FACTOR], nodes[REPLICATION_FACTOR : 2 * REPLICATION_FACTOR]):
            answers = await self._node_rpc.ask(group, put, ResponseReply, WRITE_SECONDS)
            if is_stored := any(answer.is_stored for answer in answers.values()):
                break
        if not (is_stored or self._is_failing):
            log.warning("responses are not being stored: no decode node that can store them answers")
        self._is_failing = not is_stored
        return is_stored

    async def read(self, response_id: str, count: int, what: str) -> list[bytes]:
        """A response's first `count` parts. `what` names it in an error."""
        if not (found := await self._find(response_id, count, what)).is_stored:
            raise NotStored(what)
        return found.parts

    async def delete(self, response_id: str, what: str) -> None:
        """Tells every node, so that any of them can outvote a holder that was out of the directory and comes back.

        Deleting again repeats that, for a client that has been told that a node did not answer.
        """
        found = await self._find(response_id, RESULT_ONLY, what)
        nodes, deletion = self._nodes(response_id), self._deletion(response_id, found)
        if len(await self._node_rpc.ask(nodes, deletion, ResponseReply)) < len(nodes):
            raise _no_answer(f"whether every copy of {what} has been deleted")
        if found.is_deleted:
            raise NotStored(what)

    async def _find(self, response_id: str, count: int, what: str) -> ResponseReply:
        """The response or its deletion. Asks the nodes that would get it now, and the others if those know neither."""
        if not is_response_id(response_id):
            raise NotStored(what)
        nodes, get = self._nodes(response_id), partial(GetResponse, id=self.scoped_id(response_id), count=count)
        silent = set(nodes)
        for group in (nodes[:REPLICATION_FACTOR], nodes[REPLICATION_FACTOR:]):
            answers = await self._node_rpc.ask(group, get, ResponseReply)
            holders = [node for node, answer in answers.items() if answer.is_stored]
            if deleted := next((answer for answer in answers.values() if answer.is_deleted), None):
                await self._node_rpc.ask(holders, self._deletion(response_id, deleted), ResponseReply)
                return deleted
            if holders:
                return answers[holders[0]]
            silent -= answers.keys()
        known = self._node_rpc.decode_nodes
        if silent or not known or any(node.report is None for node in known):
            raise _no_answer(f"whether {what} is stored")
        raise NotStored(what)

    def _nodes(self, response_id: str) -> list[NodeView]:
        """The nodes that can store responses, by preference: those that answer first, and then by a hash of the id."""
        nodes = [node for node in self._node_rpc.decode_nodes if node.report and node.report.stores_responses]
        return sorted(nodes, key=lambda node: (not node.available or node.is_late, rendezvous_hash(response_id, node)))

    def _deletion(self, response_id: str, found: ResponseReply) -> RpcBuilder:
        return partial(PutResponse, id=self.scoped_id(response_id), seconds=found.seconds, parts=[])


def _no_answer(question: str) -> RequestError:
    return RequestError(f"it is not known {question}: a decode node does not answer", HTTPStatus.SERVICE_UNAVAILABLE)
