"""Copies weights to the nodes that lack them and cannot load them, such as one that restarts after a tensor update.

Every router and worker does this. Their turns queue like any other commands, so the later ones find nothing to do.
"""

import asyncio
import logging
import random
from time import monotonic

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.liveness import PROBE_SECONDS
from kvrelay.router.commands.control import Control
from kvrelay.router.commands.pausing import hold
from kvrelay.router.commands.turns import Turn
from kvrelay.router.commands.weight_groups import copy_weights
from kvrelay.router.routing.roster import NodeView

log = logging.getLogger(__name__)

_RECOVERY_LOCK_SECONDS, _COPY_SECONDS = 10.0, 3600.0
_MAX_BACKOFF_SECONDS = 60.0


async def recover_weights(control: Control) -> None:
    """Copies weights to nodes that lack them and cannot load them, such as one that restarts after a tensor update.

    Runs until cancelled, in every router and worker. Their transactions queue, so the later ones find nothing to do.
    """
    backoff = 0.0
    while True:
        await asyncio.sleep(backoff + random.uniform(0, PROBE_SECONDS))
        nodes = control.roster.answering
        if not _possible_copies(nodes):
            backoff = 0.0
        elif not any(node.standing.claim for node in nodes):
            try:
                async with control.turn(_RECOVERY_LOCK_SECONDS) as turn:
                    has_failed = not await _copy_once(turn, to_one_node=bool(backoff))
            except RequestError:  # another command has come first
                continue
            except Exception:  # whatever it was, the router must go on serving
                log.exception("the copy of the weights has failed, and will be tried again")
                has_failed = True
            backoff = min(2 * backoff or 2.0, _MAX_BACKOFF_SECONDS) if has_failed else 0.0


async def _copy_once(turn: Turn, to_one_node: bool) -> bool:
    """Returns whether the copy succeeded. Retries go `to_one_node`, as one bad receiver fails its whole group."""
    participants = {participant.node: participant for participant in turn.present}
    if turn.has_failed or not (copies := _possible_copies([*participants])):
        return not turn.has_failed
    source, nodes = random.choice([*copies.items()])
    receivers = [participants[node] for node in ([random.choice(nodes)] if to_one_node else nodes)]
    names = ", ".join(repr(each.node.record.id) for each in receivers)
    log.info("copying the weights of %r to %s", source.record.id, names)
    turn.deadline = monotonic() + _COPY_SECONDS
    await hold(turn, receivers, aborts=False)
    await copy_weights(turn, participants[source], receivers)
    await turn.follow(receivers)
    if errors := "; ".join(f"{each.node.record.id}: {each.error}" for each in turn.members if each.error):
        log.warning("the copy of the weights to %s has failed, and will be tried again: %s", names, errors)
    return not errors


def _possible_copies(nodes: list[NodeView]) -> dict[NodeView, list[NodeView]]:
    """Maps each source to the receivers it could serve. Prefers equal TP sizes, at which FP8 quantizes alike."""
    copies: dict[NodeView, list[NodeView]] = {}
    holders = [each for each in nodes if not each.standing.lacks]
    for node in (each for each in nodes if each.standing.lacks and not _is_draining(each)):
        sources = [each for each in holders if _can_send(each, node)]
        for source in [each for each in sources if len(each.record.ranks) == len(node.record.ranks)] or sources:
            copies.setdefault(source, []).append(node)
    return copies


def _can_send(source: NodeView, receiver: NodeView) -> bool:
    """A node of another precision has rounded the weights differently."""
    is_alike = source.record.fingerprint.kv_dtype == receiver.record.fingerprint.kv_dtype
    is_able = source.standing.is_settled and "weights" not in source.standing.released and not _is_draining(source)
    return is_alike and is_able and source.computes_as(receiver.standing.lacks)


def _is_draining(node: NodeView) -> bool:
    return bool(node.report and node.report.draining)
